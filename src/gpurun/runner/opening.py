"""Opens a Session on a new run folder, or on one that was stopped."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gpurun.assembly.assemble import Assembly, assemble
from gpurun.assembly.stage import Stage
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.explain import explaining
from gpurun.runner import records
from gpurun.runner.session import Session
from gpurun.runner.starting import assemble_from_start
from gpurun.store import locks, tensors
from gpurun.store.folder import Record, RunFolder
from gpurun.training import snapshots
from gpurun.training.preprocessing import Recipe


def open_new(
    assembly: Assembly,
    stage: Stage,
    make_folder: Callable[[], Path],
    origin: Mapping[str, Any],
    setup: float,
    cleanup: ExitStack,
) -> Session:
    leads = stage.ranks.leads
    folder = RunFolder(stage.ranks.gather(make_folder() if leads else Path())[0])
    record = records.new_record(assembly) | dict(origin)
    if leads:
        cleanup.callback(locks.acquire(folder.path).release)
        folder.write_files(assembly.code.files)
        folder.write_experiment(record["experiment"])
        with assembly.training.evaluate.generators.preserved():
            folder.write_part("data", records.data_part(assembly))
    session = Session(assembly, folder, record, stage.host, setup)
    session.start()
    if assembly.experiment.start_from and assembly.training.epochs:
        # From here on, resuming no longer needs the file that it started from.
        session.save()
    return session


def open_again(
    experiment: Experiment, stage: Stage, folder: RunFolder, record: Record, seeds: int = 1
) -> Session:
    """The caller holds the folder's lock."""
    began, warnings = time.perf_counter(), list[str]()
    checkpoint = tensors.load_checkpoint(folder, warnings.append)
    if checkpoint is None and record["status"] == "finished":
        raise InputError(f"{folder.path} has lost its checkpoint. start_from can use its weights.")
    refusal = f"cannot resume {folder.path.name}"
    with explaining(InputError, refusal):
        recipe = Recipe(**folder.data()["preprocess"])
    assembly = (
        assemble(experiment, stage, inherited=recipe, seeds=seeds)
        if checkpoint or not experiment.start_from
        else assemble_from_start(experiment, stage, seeds)
    )
    with explaining(InputError, refusal):
        _check_same_data(assembly, record, recipe)
        if checkpoint:
            snapshots.restore(assembly.training, checkpoint.tensors, checkpoint.values)
            _check_length(assembly, record)
    if checkpoint and (changes := _changes(assembly, checkpoint.values["conditions"])):
        warnings.append(
            f"Resumed at step {assembly.training.progress.step} with {changes}: the run is no "
            "longer bit-identical to one that never stopped."
        )
    if checkpoint and (
        lost := stage.placement.backend.unsaved_state(assembly.training.learner.model)
    ):
        assembly.notes.append(
            f"The run is no longer bit-identical to one that never stopped: {lost}."
        )
    assembly.warnings.extend(warnings)
    record = {
        k: v for k, v in record.items() if k not in ("predictions", "stopped_by", "best_epoch")
    }
    record |= {
        "experiment": assembly.experiment.document(assembly.code.folders),
        "weights_sha256": None,
    }
    session = Session(assembly, folder, record, stage.host, time.perf_counter() - began)
    # Every rank has read the folder before the leader changes it.
    stage.ranks.gather(None)
    if stage.ranks.leads:
        folder.cut_history(assembly.training.progress.step if checkpoint else -1)
    session.start()
    if stage.ranks.leads:
        folder.write_experiment(record["experiment"])
        if warnings and checkpoint:
            tensors.drop_damaged_checkpoint(folder)
    return session


def _check_same_data(assembly: Assembly, record: Record, recipe: Recipe) -> None:
    then, now = record["data"], records.data_identity(assembly)
    if then != now or recipe != assembly.training.feed.preprocessor.recipe:
        rows = f"its rows were {then['rows']} and are {now['rows']}"
        raise InputError(
            f"the data has changed since the run began: "
            f"{'the values differ' if then['rows'] == now['rows'] else rows}. "
            "Put the old data back, or begin a new run from these weights with start_from."
        )


def _check_length(assembly: Assembly, record: Record) -> None:
    training = assembly.training
    if training.progress.step > training.total_steps:
        raise InputError(f"it is already past train.epochs = {training.epochs}")
    if record["status"] == "finished" and training.progress.stopped_by == "pruning":
        training.progress.stopped_by = None


def _changes(assembly: Assembly, then: Mapping[str, Any]) -> str:
    now = records.conditions(assembly) | {"torch": torch.__version__}

    def shown(value: Any) -> str:
        return f"{value['id']} ({value['name']})" if isinstance(value, dict) else str(value)

    return ", ".join(
        f"{key} {shown(value)} in place of {shown(then[key])}"
        for key, value in now.items()
        if then[key] != value
    )
