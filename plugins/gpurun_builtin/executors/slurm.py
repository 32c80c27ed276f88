"""The executor `slurm`: a sweep's trials as Slurm jobs, on a disk that the nodes share."""

import functools
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gpurun
from gpurun_builtin.executors import SlurmOptions, slurm_commands, slurm_node
from gpurun_builtin.executors.slurm_commands import QueueEntry, Refused
from gpurun_builtin.executors.slurm_node import Work

_OWN_FOLDER = "slurm"
_LABEL_FILE = "job.txt"
_SCRATCH_PREFIX = ".slurm-"
_ABANDONED_SECONDS = 24 * 60 * 60
_WARNING_SECONDS = 90
_SHORTEST_PAUSE_SECONDS = 2
# Slurm forgets a job that has ended after MinJobAge, which is 300 s by default.
_LONGEST_PAUSE_SECONDS = 30
# A network file system may take this long to show a file that another machine has written.
_FILE_DELAY_SECONDS = 60
_OUTAGE_SECONDS = 30 * 60
# Slurm kills a cancelled job after KillWait, which is 30 s by default.
_GRACE_SECONDS = 45
_LOG_TAIL_BYTES = 4096
_IN_WORDS = {
    "OUT_OF_MEMORY": "ran out of memory",
    "TIMEOUT": "ran out of time",
    "PREEMPTED": "was pre-empted",
    "NODE_FAIL": "lost its node",
    "CANCELLED": "was cancelled",
}
_PASSING_REASONS = ("None", "Resources", "Priority", "BeginTime")


@dataclass(kw_only=True)
class _Submission:
    """One Slurm job."""

    folder: Path
    """For its script and pickles. The job has the folder's name, which no other has."""
    log: Path
    id: str = ""
    """Empty until sbatch has answered."""
    job: Any = None
    """None for an adopted one that `run` has not been given yet."""
    is_adopted: bool = False
    has_result: bool = False
    completed_at: float | None = None

    @property
    def name(self) -> str:
        return self.folder.name


class SlurmExecutor(gpurun.Executor):
    """Submits each job with sbatch, and follows them all with one call of squeue."""

    has_queue = True

    def __init__(self, options: SlurmOptions) -> None:
        self.slots = options.jobs
        self._arguments = options.sbatch_arguments()
        self._folder = Path()
        self._announce: Callable[[str], None] = print
        self._submissions: dict[str, _Submission] = {}
        """By the `str` of their jobs."""
        self._told_reasons = set(_PASSING_REASONS)
        self._changed_at = time.monotonic()

    @functools.cached_property
    def _seal(self) -> slurm_node.Seal:
        return slurm_node.Seal()

    def attach(self, folder: Path, announce: Callable[[str], None]) -> None:
        self._folder = folder
        self._announce = announce

    def adopt(self) -> list[str]:
        _require_slurm()
        queue = slurm_commands.queue()
        for label_file in sorted((self._folder / _OWN_FOLDER).glob(f"*/{_LABEL_FILE}")):
            folder = label_file.parent
            entry = queue.get(folder.name)
            is_alive = entry is not None and not entry.has_ended
            if entry and is_alive and slurm_commands.is_runnable(folder, entry.id):
                label = label_file.read_text(encoding="utf-8")
                log = _log_of(label, folder.parent)
                adopted = _Submission(folder=folder, log=log, id=entry.id, is_adopted=True)
                self._submissions[label] = adopted
                continue
            shutil.rmtree(folder, ignore_errors=True)
            if entry and is_alive:
                slurm_commands.cancel([entry.id])
        if self._submissions:
            ids = ", ".join(each.id for each in self._submissions.values())
            self._announce(f"Taking over the Slurm jobs that are still queued or running: {ids}")
        return list(self._submissions)

    def run(self, work: Work, jobs: Iterable[Any]) -> Iterator[gpurun.Outcome]:
        waiting = iter(jobs)
        # The next to submit. One that sbatch has refused stays here.
        job = None
        while True:
            # A job is asked for only once there is a free slot for it.
            while len(self._followed()) < self.slots:
                if job is None:
                    job = next(waiting, None)
                if job is None or not self._start(work, job):
                    break
                job = None
            if not self._followed():
                return
            for submission, entry in self._wait():
                outcome = self._outcome(submission, entry)
                self._forget(submission)
                yield outcome

    def run_checks(self, work: Work, jobs: Iterable[Any]) -> Iterator[gpurun.Outcome]:
        """Makes the checks in one job, since this machine may have no GPU and each job queues."""
        checks = list(jobs)
        if not checks:
            return
        _require_slurm()
        _remove_abandoned_scratch(self._folder)
        with ExitStack() as cleanup:
            scratch = _scratch_folder(self._folder, cleanup)
            cleanup.callback(self.close)
            check_each = functools.partial(slurm_node.check_each, work)
            submission = self._submit(check_each, checks, "gpurun-checks", scratch)
            self._announce(f"The checks are Slurm job {submission.id}")
            ((_, entry),) = self._wait()
            outcomes = self._value(submission)
            if outcomes is None:
                # The log goes with the scratch folder.
                ending = _how_it_ended(submission, entry)
                raise gpurun.RunError(f"the checks' {ending}\n{_tail(submission.log)}".strip())
            self._forget(submission)
        for job, outcome in zip(checks, outcomes, strict=True):
            yield replace(outcome, job=job)

    def close(self) -> None:
        submissions = list(self._submissions.values())
        self._submissions.clear()
        if not submissions:
            return
        try:
            self._cancel(submissions)
        except gpurun.RunError as error:
            # Their folders stay, for a resume to adopt them.
            self._announce(f"The sweep's Slurm jobs may still be running: {error}")
            return
        for submission in submissions:
            shutil.rmtree(submission.folder, ignore_errors=True)

    def _cancel(self, submissions: list[_Submission]) -> None:
        """Cancels the jobs, and gives their trials time to save."""
        deadline = time.monotonic() + _GRACE_SECONDS
        # Not by their ids, since Ctrl-C may have come before sbatch's answer.
        names = [each.name for each in submissions]
        alive = _ids_of_living(names)
        if alive:
            slurm_commands.cancel(alive)
        while alive and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE_SECONDS)
            alive = _ids_of_living(names)

    # Submitting

    def _followed(self) -> list[_Submission]:
        return [each for each in self._submissions.values() if each.job is not None]

    def _start(self, work: Work, job: Any) -> bool:
        """Submits a job or takes over an adopted one. Returns False if it must wait for another."""
        label = str(job)
        if label in self._submissions:
            self._submissions[label].job = job
            return True
        try:
            self._submit(work, job, label, self._folder / _OWN_FOLDER)
        except Refused as refusal:
            # Many clusters limit the jobs that a user has in the queue.
            if not self._followed():
                raise
            self._tell_once(str(refusal), f"{refusal}\nIt is tried again when another job ends.")
            return False
        return True

    def _submit(self, work: Work, job: Any, label: str, parent: Path) -> _Submission:
        """Submits a job. Its folder comes first, so that there is no job that nobody can find."""
        log = _log_of(label, parent)
        submission = _Submission(folder=parent / f"{log.stem}-{secrets.token_hex(4)}", log=log)
        submission.folder.mkdir(parents=True)
        (submission.folder / _LABEL_FILE).write_text(label, encoding="utf-8")
        submission.job = job
        self._submissions[label] = submission
        call = functools.partial(slurm_node.perform, sys.path, self._seal.dumps((work, job)))
        arguments = [
            "--requeue",
            f"--signal=B:USR2@{_WARNING_SECONDS}",
            *self._arguments,
            "--export=ALL",
            f"--job-name={submission.name}",
            f"--output={str(log).replace('%', '%%')}",
        ]
        variables = {slurm_node.KEY_VARIABLE: self._seal.key}
        try:
            submission.id = slurm_commands.submit(call, submission.folder, arguments, variables)
        except Refused:
            self._forget(submission)
            raise
        self._changed_at = time.monotonic()
        return submission

    def _forget(self, submission: _Submission) -> None:
        """Drops a job. Without its folder it can do nothing, even if someone requeues it."""
        self._submissions = {
            label: each for label, each in self._submissions.items() if each is not submission
        }
        shutil.rmtree(submission.folder, ignore_errors=True)

    # Waiting

    def _wait(self) -> list[tuple[_Submission, QueueEntry | None]]:
        """Waits until some jobs have ended. Returns each with what Slurm still knows of it."""
        while True:
            self._pause()
            queue = self._queue_despite_outage()
            ended = []
            for submission in self._followed():
                entry = queue.get(submission.name)
                if _has_ended(submission, entry):
                    ended.append((submission, entry))
                elif entry and entry.state == "PENDING":
                    self._tell_once(entry.reason, f"Slurm job {entry.id} waits: {entry.reason}")
            if ended:
                return ended

    def _pause(self) -> None:
        """Sleeps the longer the less has happened lately, but only until a job leaves a result.

        A result alone does not show that the job has ended, since Slurm may be requeuing it.
        """
        began = time.monotonic()
        seconds = min((began - self._changed_at) / 4, _LONGEST_PAUSE_SECONDS)
        while True:
            time.sleep(_SHORTEST_PAUSE_SECONDS)
            if self._has_new_results() or time.monotonic() - began >= seconds:
                return

    def _has_new_results(self) -> bool:
        found = False
        for each in self._followed():
            if not each.has_result and slurm_commands.has_result(each.folder, each.id):
                each.has_result = True
                self._changed_at = time.monotonic()
                found = True
        return found

    def _queue_despite_outage(self) -> dict[str, QueueEntry]:
        """Asks squeue until it answers. Jobs run on while Slurm's controller is away."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return slurm_commands.queue()
            except gpurun.RunError as error:
                if time.monotonic() > deadline:
                    raise
                self._tell_once(str(error), f"{error}\nThe sweep keeps asking.")
            time.sleep(_LONGEST_PAUSE_SECONDS)

    def _tell_once(self, reason: str, text: str) -> None:
        if reason not in self._told_reasons:
            self._told_reasons.add(reason)
            self._announce(text)

    # Results

    def _value(self, submission: _Submission) -> Any:
        sealed = slurm_commands.result(submission.folder, submission.id)
        if sealed is None:
            return None
        return self._seal.loads(sealed)

    def _outcome(self, submission: _Submission, entry: QueueEntry | None) -> gpurun.Outcome:
        job = submission.job
        ending = _how_it_ended(submission, entry)
        if entry and entry.state == "CANCELLED":
            self._announce(f"{ending}, so {submission.log.stem} is left for a resume")
            return gpurun.Outcome(job=job)
        # After any other end, a result may be from before the job was requeued.
        if entry is None or entry.state == "COMPLETED":
            if submission.is_adopted:
                # The key to its result went with the process that submitted it.
                return gpurun.Outcome(job=job, may_retry=True)
            value = self._value(submission)
            if value is not None:
                return gpurun.Outcome(job=job, value=value, may_retry=True)
        if submission.log.exists():
            ending += f"; see {submission.log}"
        return gpurun.Outcome(job=job, error=ending, may_retry=True)


def _require_slurm() -> None:
    gpurun.require("submitit", "the slurm executor")
    gpurun.require("cryptography", "the slurm executor")
    for program in ("sbatch", "squeue", "scancel", "srun"):
        if not shutil.which(program):
            raise gpurun.InputError(
                f"the slurm executor needs Slurm's {program}, which is not on the PATH. "
                "Run the sweep on the cluster's login node."
            )


def _scratch_folder(parent: Path, cleanup: ExitStack) -> Path:
    """Makes a folder in `parent`, and has `cleanup` remove all that it had to make."""
    try:
        for folder in reversed([parent, *parent.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
        scratch = tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent)
    except OSError as error:
        raise gpurun.InputError(f"cannot make a folder in {parent}: {error.strerror}") from error
    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


def _remove_abandoned_scratch(parent: Path) -> None:
    """Removes the folders of sweeps that were killed during their checks.

    Another sweep may be about to submit its job, or to read the result, so a new folder stays.
    """
    for scratch in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError, gpurun.RunError):
            is_old = time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS
            if is_old and not _ids_of_living(path.name for path in scratch.iterdir()):
                shutil.rmtree(scratch)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _log_of(label: str, folder: Path) -> Path:
    """Returns the log that is named after a job's first trial. Each attempt adds to it."""
    first_trial, _, _ = label.partition("\n")
    return folder / f"{first_trial}.log"


def _tail(log: Path) -> str:
    if not log.exists():
        return ""
    return log.read_bytes()[-_LOG_TAIL_BYTES:].decode(errors="replace")


def _ids_of_living(names: Iterable[str]) -> list[str]:
    """Returns the ids of the jobs with these names that are queued or running."""
    queue = slurm_commands.queue()
    entries = [queue.get(name) for name in names]
    return [entry.id for entry in entries if entry and not entry.has_ended]


def _has_ended(submission: _Submission, entry: QueueEntry | None) -> bool:
    if entry is None:
        return True
    if entry.state != "COMPLETED" or slurm_commands.has_result(submission.folder, submission.id):
        return entry.has_ended
    submission.completed_at = submission.completed_at or time.monotonic()
    return time.monotonic() - submission.completed_at > _FILE_DELAY_SECONDS


def _how_it_ended(submission: _Submission, entry: QueueEntry | None) -> str:
    subject = f"Slurm job {submission.id}"
    if entry is None:
        return f"{subject} left the queue with no result"
    if entry.state in _IN_WORDS:
        return f"{subject} {_IN_WORDS[entry.state]}"
    ending = f"{subject} ended as {entry.state} ({entry.reason})"
    if not submission.log.exists():
        ending += f", and wrote no log. Check that the nodes see {submission.log.parent.parent}"
    return ending
