"""Inside a worker: tells a fault of the surroundings, such as changed data, from a trial's own."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import Table
from gpurun.contract.errors import OutOfMemory, RunError
from gpurun.data.loading import LoadedData
from gpurun.process.context import RunContext
from gpurun.process.explain import explain
from gpurun.process.workers import Worker
from gpurun.runtime.runtime import Runtime, open_runtime
from gpurun.setup.loading import load_for_new_run
from gpurun.start_from.weights import source_digest
from gpurun.store.records import Witness
from gpurun.studies.sweep.jobs import Job
from gpurun.training.build import build

# By data key. A worker serves one sweep, whose many settings mostly share their data.
_randomness: dict[str, Table] = {}


class Unfit(RunError):
    """The surroundings are at fault, so the sweep stops and no trial has failed."""


class DataChanged(Unfit):
    def __init__(self) -> None:
        super().__init__(
            "the data has changed since the sweep began, and trials on different rows cannot be "
            "ranked. Put the old data back, or start a new sweep on the new data."
        )


def experiment_of(job: Job, settings: Table, context: RunContext) -> Experiment:
    source = job.plan.source_for(settings, job.folder).overridden(job.changes)
    return resolve(source, context.registry)


def seen(job: Job, seed: int, fingerprint: str | None) -> Witness:
    threads = torch.get_num_threads()
    return Witness(settings=job.settings, seed=seed, fingerprint=fingerprint, threads=threads)


def first_witness(job: Job, own: Witness, runtime: Runtime) -> Witness:
    """`own`, without its fingerprint if the data is random in a way that no seed decides."""
    if (key := job.plan.data_key(job.settings)) not in _randomness:
        again = _reloaded(job, own, runtime)
        # The third load tells such data from a file that has just been replaced.
        third = again if again.fingerprint == own.fingerprint else _reloaded(job, own, runtime)
        steady = again.steady_fingerprint
        _randomness[key] = (
            {}
            if again.fingerprint == third.fingerprint
            else {
                "fingerprint": None,
                "steady_fingerprint": steady if steady == third.steady_fingerprint else None,
            }
        )
    return own.model_copy(update=_randomness[key])


def require_same_data(job: Job, own: Witness, runtime: Runtime) -> None:
    """Call it after `own` is loaded: a change before that has then reached the witness too."""
    witness = job.witnesses.get(own.seed)
    if witness and witness.identity not in (None, own.identity):
        require_unchanged(job, witness, runtime)
        if witness.seed == own.seed:
            # The data may have been put back between the two loads.
            require_unchanged(job, own, runtime)


def require_same_start(job: Job, experiment: Experiment, context: RunContext) -> None:
    """The run that start_from names may have trained on since the sweep began."""
    witness = job.witnesses.get(experiment.seed)
    if not witness or witness.settings.get("start_from") != job.settings.get("start_from"):
        return
    if (then := witness.start_from_sha256) and then != source_digest(experiment, context.runs_dir):
        raise Unfit(
            "the weights that start_from names have changed since the sweep began, and trials "
            "from different starts cannot be ranked. Put them back, or start a new sweep."
        )


def require_unchanged(job: Job, witness: Witness, runtime: Runtime) -> None:
    # A tiny model leaves one thread to the loads of the rest of its stack.
    for threads in dict.fromkeys([witness.threads, 1]):
        try:
            now = _reloaded(job, witness.model_copy(update={"threads": threads}), runtime)
        except (Exception, SystemExit) as error:
            raise Unfit(str(explain(error))) from error
        if witness.identity in (None, now.fingerprint, now.steady_fingerprint):
            return
    raise DataChanged


def _reloaded(job: Job, witness: Witness, runtime: Runtime) -> LoadedData:
    """The data as it is now. This leaves the trials that are built as they are."""
    context, threads = replace(runtime.context, loaded_data={}), torch.get_num_threads()
    experiment = replace(experiment_of(job, witness.settings, context), seed=witness.seed)
    try:
        torch.set_num_threads(witness.threads or threads)
        with runtime.generators.preserved():
            return load_for_new_run(experiment, replace(runtime, context=context))
    finally:
        torch.set_num_threads(threads)


def to_blame(job: Job, seed: int, error: BaseException, context: RunContext) -> Unfit | None:
    """For an error before a trial's first step. None if the error is the trial's own.

    What was built before the sweep began is built again: if that fails, something else has changed.
    """
    explained = explain(error)
    if isinstance(explained, Unfit):
        return explained
    if isinstance(explained, OutOfMemory):
        return None
    causes = [cause for cause in _causes(explained) if isinstance(cause, OSError)]
    # A seed, or a search's choices together, can name a file that never existed.
    if causes and not isinstance(causes[0], FileNotFoundError):
        return Unfit(str(explained))
    try:
        for settings in job.plan.checked_like(job.settings):
            experiment = experiment_of(job, settings, context)
            with open_runtime(experiment, replace(context, loaded_data={})) as runtime:
                build(experiment, runtime, seeds=job.plan.seeds if job.stacks else 1)
                if witness := job.witnesses.get(seed):
                    require_unchanged(job, witness, runtime)
    except (Exception, SystemExit) as again:
        fault = explain(again)
        if not (isinstance(fault, OutOfMemory) or Worker.is_retiring):
            return Unfit(str(fault))
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
