"""One run, from its experiment or from its folder. Checks what it can before importing torch."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpurun import signals
from gpurun.contract.errors import InputError, Interrupted, RunError
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.resolve import resolve
from gpurun.experiment.source import Source, open_source
from gpurun.explain import explaining
from gpurun.host import Host
from gpurun.store import catalog, locks, provenance
from gpurun.store.folder import Record, RunFolder

if TYPE_CHECKING:
    from gpurun.runner.session import Session

# The data's options too, since its fingerprint guards the rows: the files may have moved.
_CHANGEABLE = (
    "train.epochs",
    "train.engine",
    "train.checkpoint_every_seconds",
    "trackers",
    "device",
    "dataset",
)


def check(source: Source, host: Host) -> Record:
    """Both phases of checking. Returns the record that the run would start with."""
    experiment = resolve(source, host.registry)
    host.import_torch(experiment)
    from gpurun.assembly.stage import staged
    from gpurun.runner import records, starting

    with staged(experiment, host) as stage:
        assembly = starting.assemble_from_start(experiment, stage)
        return records.new_record(assembly) | {
            "experiment": assembly.experiment.document(),
            "epochs": assembly.training.epochs,
            "steps": assembly.training.total_steps,
            "notes": [*assembly.notes, *assembly.warnings, *assembly.training.engine.notes],
        }


def run(source: Source, host: Host, profile: bool = False) -> Record:
    experiment = resolve(source, host.registry)
    if profile:
        if not experiment.trains:
            raise InputError(f"{source.label}: --profile times training steps, and needs [train]")
        experiment = resolve(source.overridden({"train.engine": "eager"}), host.registry)
    origin = provenance.origin(source.folder)
    host.import_torch(experiment)
    from gpurun.assembly.stage import staged
    from gpurun.runner import opening, profiling, starting
    from gpurun.training.ranks import Ranks

    with explaining(RunError), ExitStack() as cleanup:
        stage = cleanup.enter_context(staged(experiment, host, Ranks.from_environment()))
        assembly = starting.assemble_from_start(experiment, stage)
        stop = cleanup.enter_context(signals.deferred())
        cleanup.callback(host.observer.ended)
        session = opening.open_new(
            assembly,
            stage,
            lambda: catalog.create(host.runs_dir, experiment.name),
            origin,
            stage.placement.clock() - host.began,
            cleanup,
        )
        if profile:
            session.note("--profile uses the eager engine, whose step has separate parts.")
            cleanup.callback(profiling.Profiler(session).close)
        return _see_through(session, stop)


def resume(folder: RunFolder, overrides: Mapping[str, Any], host: Host) -> Record:
    with explaining(RunError), ExitStack() as cleanup:
        # An unreadable or newer record is refused before the folder is touched.
        record = folder.record()
        if os.environ.get("RANK", "0") == "0":
            cleanup.callback(locks.acquire(folder.path).release)
            record = folder.record()
        experiment = stored_experiment(folder, record, overrides, host)
        longer = experiment.train.epochs > record["epochs"] and experiment.trains
        if record["status"] == "finished":
            if "train.epochs" in overrides and record.get("stopped_by") == "early_stop":
                raise InputError(
                    f"{record['id']} stopped early, so more epochs would not run. "
                    f'To train on, begin a new run with start_from = "{record["id"]}".'
                )
            if "train.epochs" not in overrides or not longer:
                host.observer.note("It has finished. --set train.epochs=N, if higher, extends it.")
                return record
        host.import_torch(experiment)
        from gpurun.assembly.stage import staged
        from gpurun.runner import opening
        from gpurun.training.ranks import Ranks

        stage = cleanup.enter_context(
            staged(experiment, with_threads_of(record, host), Ranks.from_environment())
        )
        cleanup.callback(host.observer.ended)
        session = opening.open_again(experiment, stage, folder, record)
        return _see_through(session, cleanup.enter_context(signals.deferred()))


def with_threads_of(record: Record, host: Host) -> Host:
    """The last bits depend on the thread count, so a run keeps its own where the cores allow."""
    if record["threads"] > (os.cpu_count() or 1):
        return host
    return replace(host, slot=replace(host.slot, threads=record["threads"]))


def stored_experiment(
    folder: RunFolder, record: Record, overrides: Mapping[str, Any], host: Host
) -> Experiment:
    way_out = f'begin a new run from its weights, with start_from = "{record["id"]}"'
    for key in overrides:
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _CHANGEABLE):
            raise InputError(
                f"a run cannot change {key} midway; only {', '.join(_CHANGEABLE)}. "
                f"For that, {way_out}."
            )
    source = open_source(folder.experiment_file)
    experiment = resolve(source.overridden(overrides), host.registry)
    if experiment.trains != ("train" in source.document):
        raise InputError(f"{record['id']} only evaluated its model. To train it, {way_out}.")
    shape = experiment.scheduler.name if experiment.scheduler else None
    if shape in ("cosine", "one-cycle") and experiment.train.epochs != source.document["train"].get(
        "epochs"
    ):
        raise InputError(
            f"the {shape} schedule's shape depends on the run's length, so train.epochs cannot "
            f"change. Instead, {way_out}."
        )
    return experiment


def _see_through(session: "Session", stop: signals.Stop) -> Record:
    from gpurun.runner.driver import drive

    drive([session], stop)
    record = session.record
    if error := session.error:
        error.args = (f"{error}\nThe run so far is in {session.folder.path}",)
        raise error
    if record["status"] == "interrupted":
        message = f"Stopped and saved at step {record['steps']}. {how_to_resume(record)}"
        raise Interrupted(message, stop.signal_number)
    return record


def how_to_resume(record: Record) -> str:
    by_id = str(catalog.runs_dir() / record["id"]) == record["path"]
    run = record["id"] if by_id else record["path"]
    quoted = subprocess.list2cmdline([run]) if os.name == "nt" else shlex.quote(run)
    ranks = record.get("ranks", 1)
    program = f"torchrun --nproc-per-node {ranks} -m gpurun" if ranks > 1 else "gpurun"
    return f"To go on:\n  {program} resume {quoted}"
