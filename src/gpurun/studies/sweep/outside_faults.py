"""Inside a worker: tells a fault outside a trial, such as changed data, from the trial's own."""

from dataclasses import replace

import torch

from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table
from gpurun.config.resolve import resolve
from gpurun.contract.errors import OutOfMemory, RunError
from gpurun.data.loading import LoadedData
from gpurun.process.context import RunContext
from gpurun.process.explain import explain
from gpurun.process.workers import Worker
from gpurun.runtime.runtime import Runtime, open_runtime
from gpurun.setup.loading import load_for_new_run
from gpurun.start_from.weights import source_digest
from gpurun.store.records import DataSignature
from gpurun.studies.sweep.jobs import Job
from gpurun.training.build import build

# What `_random_fields` found, by data key. A worker serves one sweep, whose many settings mostly
# share their data.
_random_fields_by_key: dict[str, Table] = {}


class OutsideFault(RunError):
    """Something outside the trial is at fault, so the sweep stops and no trial has failed."""


class DataChanged(OutsideFault):
    def __init__(self) -> None:
        super().__init__(
            "the data has changed since the sweep began, and trials on different rows cannot be "
            "ranked. Put the old data back, or start a new sweep on the new data."
        )


def experiment_of(job: Job, settings: Table, context: RunContext) -> Experiment:
    """Returns the experiment of a setting, which need not be the job's own."""
    source = job.plan.source_for(settings, job.folder).overridden(job.overrides)
    return resolve(source, context.registry)


def signature_of(job: Job, seed: int, fingerprint: str | None) -> DataSignature:
    """Returns the signature of the job's data, loaded with the threads that torch has now."""
    threads = torch.get_num_threads()
    return DataSignature(settings=job.settings, seed=seed, fingerprint=fingerprint, threads=threads)


def without_randomness(job: Job, signature: DataSignature, runtime: Runtime) -> DataSignature:
    """Drops the fingerprint of data that is random in a way that no seed decides."""
    key = job.plan.data_key(job.settings)
    if key not in _random_fields_by_key:
        _random_fields_by_key[key] = _random_fields(job, signature, runtime)
    return signature.model_copy(update=_random_fields_by_key[key])


def _random_fields(job: Job, first: DataSignature, runtime: Runtime) -> Table:
    """Loads the data again, and returns the fields that its signature gets if it is random."""
    second = _reload(job, first, runtime)
    if second.fingerprint == first.fingerprint:
        return {}
    # The third load tells random data from a file that has just been replaced.
    third = _reload(job, first, runtime)
    if third.fingerprint == second.fingerprint:
        return {}
    if third.steady_fingerprint != second.steady_fingerprint:
        return {"fingerprint": None, "steady_fingerprint": None}
    return {"fingerprint": None, "steady_fingerprint": second.steady_fingerprint}


def require_same_data(job: Job, loaded: DataSignature, runtime: Runtime) -> None:
    """Raises if a trial has loaded other data than the sweep's.

    Data that depends on the seed differs anyway, so the expected data is then loaded again. This
    must come after the trial's own load: a change before that has then reached both.
    """
    expected = job.expected_data.get(loaded.seed)
    if expected and expected.identity not in (None, loaded.identity):
        require_unchanged(job, expected, runtime)
        if expected.seed == loaded.seed:
            # The data may have been put back between the two loads.
            require_unchanged(job, loaded, runtime)


def require_same_start(job: Job, experiment: Experiment, context: RunContext) -> None:
    """Raises if the run that start_from names has trained on since the sweep began."""
    expected = job.expected_data.get(experiment.seed)
    if not expected or expected.settings.get("start_from") != job.settings.get("start_from"):
        return
    digest = expected.start_from_sha256
    if digest and digest != source_digest(experiment, context.runs_dir):
        raise OutsideFault(
            "the weights that start_from names have changed since the sweep began, and trials "
            "from different starts cannot be ranked. Put them back, or start a new sweep."
        )


def require_unchanged(job: Job, signature: DataSignature, runtime: Runtime) -> None:
    """Loads a signature's data again, and raises unless it is the same."""
    # A tiny model leaves one thread to the loads of the rest of its stack.
    for threads in dict.fromkeys([signature.threads, 1]):
        try:
            now = _reload(job, signature.model_copy(update={"threads": threads}), runtime)
        except (Exception, SystemExit) as error:
            raise OutsideFault(str(explain(error))) from error
        if signature.identity in (None, now.fingerprint, now.steady_fingerprint):
            return
    raise DataChanged


def _reload(job: Job, signature: DataSignature, runtime: Runtime) -> LoadedData:
    """Loads a signature's data as it is now. This leaves the trials that are built as they are."""
    context = replace(runtime.context, loaded_data={})
    experiment = replace(experiment_of(job, signature.settings, context), seed=signature.seed)
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(signature.threads or threads_before)
        with runtime.generators.preserved():
            return load_for_new_run(experiment, replace(runtime, context=context))
    finally:
        torch.set_num_threads(threads_before)


def outside_cause(
    job: Job, seed: int, error: BaseException, context: RunContext
) -> OutsideFault | None:
    """Returns the fault behind an error before a trial's first step, or None if it is the trial's.

    What was built before the sweep began is built again: if that fails, something else has changed.
    """
    explained = explain(error)
    if isinstance(explained, OutsideFault):
        return explained
    if isinstance(explained, OutOfMemory):
        return None
    os_error = _first_os_error(explained)
    # A seed, or a search's choices together, can name a file that never existed.
    if os_error and not isinstance(os_error, FileNotFoundError):
        return OutsideFault(str(explained))
    try:
        _repeat_checks(job, seed, context)
    except (Exception, SystemExit) as second_error:
        fault = explain(second_error)
        if not (isinstance(fault, OutOfMemory) or Worker.is_retiring):
            return OutsideFault(str(fault))
    return None


def _repeat_checks(job: Job, seed: int, context: RunContext) -> None:
    expected = job.expected_data.get(seed)
    for settings in job.grid.checked_like(job.settings):
        experiment = experiment_of(job, settings, context)
        with open_runtime(experiment, replace(context, loaded_data={})) as runtime:
            build(experiment, runtime, seeds=job.stacked_seeds)
            if expected:
                require_unchanged(job, expected, runtime)


def _first_os_error(error: BaseException | None) -> OSError | None:
    """Returns the error itself or the nearest of its causes, whichever first is an OSError."""
    while error:
        if isinstance(error, OSError):
            return error
        error = error.__cause__
    return None
