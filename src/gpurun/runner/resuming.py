"""Rebuilds a stopped run from its folder, and checks that it is still the same run."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpurun.checks import same_model
from gpurun.config.experiment import Experiment
from gpurun.contract import secrets
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, note, send, warn
from gpurun.optim.building import schedule_maker
from gpurun.process.explain import explaining
from gpurun.runner import summaries
from gpurun.runner.recorder import Recorder
from gpurun.runtime.runtime import Runtime
from gpurun.setup.stored import ResumedRun, open_resumed
from gpurun.store import checkpoints, media, migrations
from gpurun.store.folder import RunFolder
from gpurun.store.hints import how_to_start_from
from gpurun.store.records import Json, RunRecord
from gpurun.training.build import rebuild
from gpurun.training.training import Training
from gpurun.usercode import copies
from gpurun.usercode.live import DEFINITIONS

_COMPARED_RATES = 1000


def reopen(
    experiment: Experiment,
    runtime: Runtime,
    folder: RunFolder,
    seeds: int = 1,
    callbacks: Sequence[Callback] = (),
) -> Recorder:
    """Rebuilds the run at its latest checkpoint. The caller holds the folder's lock."""
    began = time.perf_counter()
    record = folder.record()
    with Inbox() as inbox:
        state = checkpoints.load(folder)
    damage_warnings = inbox.take()
    if state is None and record.status == "finished":
        raise InputError(
            f"{record.id} has no checkpoint to train on from: it was removed, or is lost. "
            f"Instead, {how_to_start_from(record)}."
        )
    refusal = f"cannot resume {record.id}"
    with explaining(InputError, refusal):
        resumed = open_resumed(folder, record, has_checkpoint=bool(state))
        secrets.require(copies.read_kept(folder.path).get(DEFINITIONS))
    with Inbox() as inbox:
        same_model.warn_of_changes(record, experiment)
    # Shown now, since they may explain why the run cannot be rebuilt.
    for message in inbox.waiting:
        send(message)
    training = rebuild(experiment, runtime, resumed, seeds=seeds, callbacks=callbacks)
    with explaining(InputError, refusal), training.inbox:
        for message in damage_warnings:
            send(message)
        if state:
            training.load_state_dict(state)
            _check_length(training, record, state["progress"]["step"])
            _check_answers(training, record, state.get("check"))
            _warn_of_other_conditions(training, state["conditions"])
            _warn_of_other_draws(training, record, state["conditions"])
    record.notes += [text for text in inbox.texts("warning") if text not in record.notes]
    _mark_as_running(record, training)
    # Every rank has read the folder before the leader changes it.
    runtime.ranks.gather(None)
    if runtime.ranks.leads:
        _rewind_folder(resumed, training, is_latest_damaged=bool(damage_warnings))
    return Recorder(training, folder, record, began)


def check_same_run(experiment: Experiment, runtime: Runtime, folder: RunFolder) -> None:
    """Rebuilds a run only to compare its data, and its answers if it has a checkpoint."""
    record = folder.record()
    with Inbox():
        state = checkpoints.load(folder)
        training = rebuild(experiment, runtime, open_resumed(folder, record, bool(state)))
        if state:
            with explaining(InputError, f"cannot resume {record.id}"):
                training.load_state_dict(state)
                _check_answers(training, record, state.get("check"))


def _check_answers(training: Training, record: RunRecord, stored: Json | None) -> None:
    """Refuses a model or a loss that is not the checkpoint's."""
    finding = same_model.compare(training.probe, stored)
    if finding.difference and training.callbacks.may_change_the_model:
        # A callback may set the model up, as with a hook.
        training.start()
        finding = same_model.compare(training.probe, stored)
    same_model.report(finding, record, training.experiment, has_rows=stored is not None)


def _mark_as_running(record: RunRecord, training: Training) -> None:
    if record.status == "finished":
        training.progress.stopped_by = None
    record.status = "running"
    record.experiment = training.setup.document(training.experiment, training.origin.code.places)
    record.code_sha256 = copies.digest(copies.read_kept(Path(record.path)))
    record.weights_sha256 = None
    record.predictions = None
    record.error = None
    record.best_epoch = None
    record.best_step = None


def _rewind_folder(resumed: ResumedRun, training: Training, is_latest_damaged: bool) -> None:
    """Brings the folder back to the checkpoint, since what came after it will be logged again."""
    folder = resumed.folder
    last_step = training.progress.step if resumed.has_checkpoint else -1
    folder.cut_history(last_step)
    media.cut(folder, last_step)
    folder.write_record(resumed.record)
    folder.write_experiment(resumed.record.experiment)
    if training.setup.decoder != resumed.setup.decoder:
        # The migration of an old run has corrected it, and `predict` must agree with the metrics.
        folder.write_part("data", folder.data() | {"decoder": asdict(training.setup.decoder)})
    if is_latest_damaged:
        # Or the next save would keep it, in place of the good one before it.
        (folder.path / checkpoints.LATEST).unlink(missing_ok=True)


def _check_length(training: Training, record: RunRecord, step: int) -> None:
    """Allows another length only where the steps so far would have had the same rates."""
    experiment = training.experiment
    key = "steps" if experiment.train.steps else "epochs"
    if step and training.timetable.is_over(step - 1):
        raise InputError(f"it is already past train.{key} = {getattr(experiment.train, key)}")
    stored = record.experiment["train"]
    steps_per_epoch = training.batch_source.steps_per_epoch or 0
    old_length = stored.get("steps") or stored["epochs"] * steps_per_epoch
    if not experiment.scheduler or old_length == training.total_steps:
        return
    if _rates(training, old_length, step) != _rates(training, training.total_steps, step):
        raise InputError(
            f"the {experiment.scheduler.name} schedule's shape depends on the run's length, so "
            f"train.{key} cannot change. Instead, {how_to_start_from(record)}."
        )


def _rates(training: Training, length: int, steps_taken: int) -> list[float]:
    """Returns a sample of the learning rates so far, in a run of this length."""
    optimizer = training.learner.optimizer
    pairs = zip(optimizer.groups, optimizer.bases, strict=True)
    groups = [group | {"lr": base} for group, base in pairs]
    make_schedule = schedule_maker(training.experiment, training.batch_source, length)
    assert make_schedule
    schedule = make_schedule(groups)
    stride = 1 + steps_taken // _COMPARED_RATES
    steps = reversed(range(steps_taken - 1, -1, -stride))
    return [schedule.rate(step, optimizer.bases[0] or 1.0) for step in steps]


def _warn_of_other_conditions(training: Training, stored: Json) -> None:
    changes = []
    for key, value in summaries.conditions(training).items():
        if _kind_of(stored.get(key, value)) != _kind_of(value):
            changes.append(f"{key} {_shown(value)} in place of {_shown(stored[key])}")
    if changes:
        warn(
            f"Resumed at step {training.progress.step} with {', '.join(changes)}: the run is no "
            "longer bit-identical to one that never stopped."
        )
    for optimizer in training.learner.optimizers.by_name.values():
        if optimizer.unsaved_state:
            warn(f"The run may differ from one that never stopped: {optimizer.unsaved_state}.")
    unsaved = training.runtime.device.backend.unsaved_state(training.learner.model)
    if unsaved:
        note(f"The run is no longer bit-identical to one that never stopped: {unsaved}.")


def _kind_of(condition: Any) -> Any:
    """Returns a condition without a device's id: another GPU of its kind gives the same bits."""
    if isinstance(condition, dict):
        return {key: value for key, value in condition.items() if key != "id"}
    return condition


def _shown(condition: Any) -> str:
    if isinstance(condition, dict):
        return f"{condition['id']} ({condition['name']})"
    return str(condition)


def _warn_of_other_draws(training: Training, record: RunRecord, stored: Json) -> None:
    was_cached = record.experiment["train"].get("cache") is True
    if was_cached != (training.experiment.train.cache is True):
        cause = "train.cache has changed"
    elif migrations.SEEDS_EACH_BATCH not in stored:
        cause = "this version of gpurun seeds each batch apart"
    else:
        return
    if training.batch_source.split.draws_as_it_reads():
        warn(
            f"The Dataset draws at random, and {cause}. So its draws now differ from those that "
            "the run would have had."
        )
