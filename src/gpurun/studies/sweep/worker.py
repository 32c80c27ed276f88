"""What an executor calls in a worker. Importing this imports no torch."""

import tempfile
from dataclasses import replace
from pathlib import Path

from gpurun.contract import spelling
from gpurun.contract.errors import Error, OutOfMemory, RanOutOfMemory, RunError
from gpurun.contract.executor import Slot
from gpurun.process.explain import explain
from gpurun.process.workers import Worker
from gpurun.store import catalog, locks
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.jobs import Job, JobResult, read_folders
from gpurun.studies.worker_context import worker_context


def work(job: Job, slot: Slot) -> JobResult:
    """Does a job, and returns any error as part of its result."""
    perform = _perform
    if job.files is not None and not _sees_sweeps_folder(job):
        perform = _perform_in_a_copy
    with spelling.for_python(job.is_for_python):
        try:
            result = perform(job, slot)
        except (Exception, SystemExit) as error:
            # Here, where the user's frames are known, so that no executor has to word an error.
            explained = explain(error)
            # A plugin's own class of error may not unpickle.
            kind = RanOutOfMemory if isinstance(explained, OutOfMemory) else RunError
            result = JobResult(error=explained.as_a(kind))
    return replace(result, has_worker_retired=Worker.is_retiring)


def _sees_sweeps_folder(job: Job) -> bool:
    """Whether this node shares the sweep's folder, and its locks. No process holds a copy's."""
    if job.folder is None:
        return False
    try:
        is_this_sweep = catalog.read_sweep(job.folder).created == job.sweep_created
        return is_this_sweep and locks.is_held(job.folder)
    except (Error, OSError):
        return False


def _perform(job: Job, slot: Slot) -> JobResult:
    context = worker_context(job.runs_dir, slot)
    context.registry = context.registry.with_short_names_for(job.plan.kept_namesakes)
    from gpurun.studies.sweep import setting_check, trials

    if job.trials:
        return trials.train(job, context)
    return JobResult(checked=setting_check.check(job, context))


def _perform_in_a_copy(job: Job, slot: Slot) -> JobResult:
    """Does a job without the sweep's disk: in a scratch folder, whose runs are sent back."""
    with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch:
        folder = Path(scratch).resolve()
        RunFolder(folder).write_files(job.files or {})
        result = _perform(replace(job, folder=folder), slot)
        trial_ids = [trial.id for trial in job.trials]
        for trial_id in trial_ids:
            run = RunFolder(folder / trial_id)
            if job.folder and run.exists():
                record = run.record()
                record.path = str(job.folder / record.id)
                run.write_record(record)
        return replace(result, files=read_folders(folder, trial_ids))
