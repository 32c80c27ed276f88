"""Rebuilds a stopped run from its folder, and checks that it is still the same run."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from gpurun.config.experiment import Experiment
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, announce, note, warn
from gpurun.data.splits import DatasetSplit
from gpurun.data.stream_batches import StreamBatches
from gpurun.data.streams import has_state
from gpurun.optim.building import schedule_maker
from gpurun.process.explain import explaining
from gpurun.runner import summaries
from gpurun.runner.recorder import Recorder
from gpurun.runtime.runtime import Runtime
from gpurun.start_from.weights import EarlierRun
from gpurun.store import checkpoints, media
from gpurun.store.catalog import how_to_start_from
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord
from gpurun.training.build import build
from gpurun.training.training import Training

_COMPARED_RATES = 1000


def reopen(
    experiment: Experiment,
    runtime: Runtime,
    folder: RunFolder,
    seeds: int = 1,
    callbacks: Sequence[Callback] = (),
) -> Recorder:
    """The caller holds the folder's lock."""
    began, record = time.perf_counter(), folder.record()
    with Inbox() as reading:
        state = checkpoints.load(folder)
    damage = reading.take()
    if state is None and record.status == "finished":
        raise InputError(
            f"{folder.path} has lost its checkpoint. Instead, {how_to_start_from(record)}."
        )
    refusal = f"cannot resume {record.id}"
    with explaining(InputError, refusal):
        stored = EarlierRun(folder, record, folder.data(), is_resumed=True, has_weights=bool(state))
    resumed = stored if state or not experiment.start_from else None
    training = build(experiment, runtime, resumed=resumed, seeds=seeds, callbacks=callbacks)
    training.inbox.waiting += damage
    with explaining(InputError, refusal), training.inbox:
        _check_same_data(training, stored)
        if state:
            training.load_state_dict(state)
            _check_length(training, record, state["progress"]["step"])
            _say_what_differs(training, state["conditions"])
            _say_if_draws_differ(training, record, state["conditions"])
    if (
        state
        and isinstance(source := training.batch_source, StreamBatches)
        and not source.keeps_state
    ):
        announce("The stream is first read again, up to where the run stopped.")
    if record.status == "finished":
        training.progress.stopped_by = None
    record.status = "running"
    record.experiment = training.experiment.document(training.code.folders)
    record.weights_sha256 = record.predictions = record.error = None
    record.best_epoch = record.best_step = None
    # Every rank has read the folder before the leader changes it.
    runtime.ranks.gather(None)
    if runtime.ranks.leads:
        last_step = training.progress.step if state else -1
        folder.cut_history(last_step)
        media.cut(folder, last_step)
        folder.write_record(record)
        folder.write_experiment(record.experiment)
        if (decoder := asdict(training.decoder)) != stored.data["decoder"]:
            folder.write_part("data", stored.data | {"decoder": decoder})
        if damage:
            # Or the next save would keep it, in place of the good one before it.
            (folder.path / checkpoints.LATEST).unlink(missing_ok=True)
    return Recorder(training, folder, record, began)


def _check_same_data(training: Training, stored: EarlierRun) -> None:
    then, now = stored.record.data, summaries.data_identity(training)
    is_random = training.loaded.is_like(stored.data)
    streams = {name: s.stream for name, s in training.loaded.splits.items() if s.stream}
    # A stream that draws its own way may also end elsewhere.
    free = [name for name, stream in streams.items() if not stream.is_steady]
    counts = [{n: rows for n, rows in each.rows.items() if n not in free} for each in (then, now)]
    same_rows = then == now or (is_random and counts[0] == counts[1])
    if then == now and free and all(n == "train" or has_state(streams[n].dataset) for n in free):
        # It is restored or read again, and its next batch is compared.
        is_random = False
    if not same_rows or stored.spec != training.batch_source.preprocessor.spec:
        rows = f"its rows were {then.rows} and are {now.rows}"
        raise InputError(
            f"the data has changed since the run began: "
            f"{'the values differ' if then.rows == now.rows else rows}. "
            f"Put the old data back, or {how_to_start_from(stored.record)}."
        )
    if is_random:
        warn(
            "The Dataset reads differently each time, as from a generator of its own. So the run "
            "is not bit-identical to one that never stopped, and other inputs would go unnoticed."
        )


def _check_length(training: Training, record: RunRecord, step: int) -> None:
    """Another length is allowed where the steps so far would have had the same rates."""
    experiment, source, train = (
        training.experiment,
        training.batch_source,
        training.experiment.train,
    )
    key, length = ("steps", train.steps) if train.steps else ("epochs", train.epochs)
    if step and training.timetable.is_over(step - 1):
        raise InputError(f"it is already past train.{key} = {length}")
    stored = record.experiment["train"]
    before = stored.get("steps") or stored["epochs"] * (source.steps_per_epoch or 0)
    if not experiment.scheduler or before == training.total_steps:
        return
    optimizer = training.learner.optimizer
    groups, base = (
        [g | {"lr": b} for g, b in zip(optimizer.groups, optimizer.bases, strict=True)],
        optimizer.bases[0] or 1.0,
    )
    makers = (schedule_maker(experiment, source, steps) for steps in (before, training.total_steps))
    then, now = (make(groups) for make in makers if make)
    taken = reversed(range(step - 1, -1, -1 - step // _COMPARED_RATES))
    if any(then.rate(earlier, base) != now.rate(earlier, base) for earlier in taken):
        raise InputError(
            f"the {experiment.scheduler.name} schedule's shape depends on the run's length, so "
            f"train.{key} cannot change. Instead, {how_to_start_from(record)}."
        )


def _say_what_differs(training: Training, then: Json) -> None:
    def shown(value: Any) -> str:
        return f"{value['id']} ({value['name']})" if isinstance(value, dict) else str(value)

    if changes := [
        f"{key} {shown(value)} in place of {shown(then[key])}"
        for key, value in summaries.conditions(training).items()
        if then.get(key, value) != value
    ]:
        warn(
            f"Resumed at step {training.progress.step} with {', '.join(changes)}: the run is no "
            "longer bit-identical to one that never stopped."
        )
    for optimizer in training.learner.optimizers.by_name.values():
        if lost := optimizer.unsaved_state:
            warn(f"The run may differ from one that never stopped: {lost}.")
    if lost := training.runtime.device.backend.unsaved_state(training.learner.model):
        note(f"The run is no longer bit-identical to one that never stopped: {lost}.")


def _say_if_draws_differ(training: Training, record: RunRecord, then: Json) -> None:
    was_kept = record.experiment["train"].get("cache") is True
    if was_kept != (training.experiment.train.cache is True):
        cause = "train.cache has changed"
    elif summaries.SEEDS_EACH_BATCH not in then:
        cause = "this version of gpurun seeds each batch apart"
    else:
        return
    split = getattr(training.batch_source.split, "origin", None) or training.batch_source.split
    if isinstance(split, DatasetSplit) and split.draws_as_it_reads():
        warn(
            f"The Dataset draws at random, and {cause}. So its draws now differ from those that "
            "the run would have had."
        )
