"""Slurm's commands: sbatch by way of submitit, squeue and scancel.

Nothing here asks sacct, as submitit's own waiting does, since a cluster may have no accounting.
"""

import io
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import gpurun

_ENDED_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
# If the sweep itself runs in a job, these would reach its own jobs and be taken for theirs.
_OF_AN_OUTER_JOB = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_CPUS_PER_TASK")


class Refused(gpurun.InputError):
    """sbatch has not taken a job."""


class QueueEntry(NamedTuple):
    """What squeue says of a job."""

    id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


def submit(
    call: Callable[[], Any], folder: Path, arguments: Sequence[str], variables: Mapping[str, str]
) -> str:
    """Submits a call, with these arguments of sbatch and more variables. Returns the job's id.

    The job can make the call only once `is_runnable`, which comes last. So one that was submitted
    by a process that was killed meanwhile does nothing.
    """
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    class WithArguments(submitit.SlurmExecutor):
        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            # As lines of the script, they would lose to variables such as SBATCH_PARTITION.
            return ["sbatch", *arguments, str(submission_file_path)]

    # exec lets Slurm's signals reach Python. -P keeps a user's file from hiding a library.
    python = f"exec {shlex.quote(sys.executable)} -P"
    executor = WithArguments(folder, max_pickle_size_gb=math.inf, python=python)
    # None leaves the cluster's default in place of submitit's.
    executor.update_parameters(time=None, wckey=None, use_srun=False, stderr_to_stdout=True)
    # Or it would log a success for every job that returns, whatever became of the trials.
    variables = {"SUBMITIT_LOG_LEVEL": "WARNING", **variables}
    try:
        # submitit prints sbatch's reason as well as raising it.
        with _environment_with(variables), redirect_stderr(io.StringIO()):
            return executor.submit(call).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise Refused(f"Slurm refused the job:\n{error}") from None


@contextmanager
def _environment_with(variables: Mapping[str, str]) -> Iterator[None]:
    names = (*_OF_AN_OUTER_JOB, *variables)
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(hidden)


def _submitit_job(folder: Path, job_id: str) -> Any:
    import submitit

    return submitit.SlurmJob(folder, job_id)


def is_runnable(folder: Path, job_id: str) -> bool:
    return bool(_submitit_job(folder, job_id).paths.submitted_pickle.exists())


def has_result(folder: Path, job_id: str) -> bool:
    return bool(_submitit_job(folder, job_id).paths.result_pickle.exists())


def result(folder: Path, job_id: str) -> Any:
    """Returns what a job's call has returned, or None if it has not."""
    from submitit.core.utils import FailedJobError

    if not has_result(folder, job_id):
        return None
    try:
        return _submitit_job(folder, job_id).result()
    except FailedJobError:
        return None


def queue() -> dict[str, QueueEntry]:
    """Returns the user's jobs by name, with those that have ended in the last minutes."""
    lines = _output_of(
        "squeue",
        f"--user={os.getuid()}",
        "--all",
        "--states=all",
        "--noheader",
        "--format=%i|%T|%r|%j",
    )
    entries = {}
    for line in lines.splitlines():
        if line.count("|") >= 3:
            job_id, state, reason, name = line.split("|", 3)
            entries[name] = QueueEntry(job_id, state, reason)
    return entries


def cancel(job_ids: Iterable[str]) -> None:
    _output_of("scancel", "--quiet", *job_ids)


def _output_of(program: str, *arguments: str) -> str:
    # The user's defaults, such as SQUEUE_PARTITION, would hide some jobs.
    prefix = f"{program.upper()}_"
    environment = {name: text for name, text in os.environ.items() if not name.startswith(prefix)}
    done = subprocess.run(
        [program, *arguments],
        capture_output=True,
        text=True,
        errors="replace",
        env=environment,
        check=False,
    )
    if done.returncode:
        raise gpurun.RunError(f"{program} failed: {done.stderr.strip()}")
    return done.stdout
