"""What an executor calls in a worker. Importing this imports no torch."""

import tempfile
from dataclasses import replace
from pathlib import Path

from gpurun.contract.errors import OutOfMemory, RanOutOfMemory, RunError
from gpurun.contract.executor import Slot
from gpurun.process.explain import explain
from gpurun.process.workers import Worker
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.jobs import Done, Job, pack
from gpurun.studies.worker_context import worker_context


def work(job: Job, slot: Slot) -> Done:
    try:
        done = _perform(job, slot) if job.files is None else _perform_in_a_copy(job, slot)
    except (Exception, SystemExit) as error:
        # Here, where the user's frames are known, so that no executor has to word an error.
        explained = explain(error)
        # A plugin's own class of error may not unpickle.
        kind = RanOutOfMemory if isinstance(explained, OutOfMemory) else RunError
        done = Done(error=explained.as_a(kind))
    return replace(done, retired=Worker.is_retiring)


def _perform(job: Job, slot: Slot) -> Done:
    context = worker_context(job.runs_dir, slot)
    from gpurun.studies.sweep import setting_check, trials

    if job.trials:
        return trials.train(job, context)
    return Done(checked=setting_check.check(job, context))


def _perform_in_a_copy(job: Job, slot: Slot) -> Done:
    with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch:
        folder = Path(scratch).resolve()
        RunFolder(folder).write_files(job.files or {})
        done = _perform(replace(job, folder=folder), slot)
        for run in (RunFolder(folder / trial.id) for trial in job.trials):
            if job.folder and run.exists():
                record = run.record()
                record.path = str(job.folder / record.id)
                run.write_record(record)
        return replace(done, files=pack(folder, (trial.id for trial in job.trials)))
