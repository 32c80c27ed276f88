"""The interface of an executor, which runs a sweep's jobs.

Provisional: these types may change between releases.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MOST_ATTEMPTS = 3
"""How often in a row a job may be cut short with nothing gained."""


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A worker's share of its machine."""

    index: int = 0
    """Picks the worker's device among several that are equally free."""
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one job ended. With neither a value nor an error, the trials' folders tell."""

    job: Any
    value: Any = None
    error: str | None = None
    """Why there is no value: the worker died, or `work` raised."""
    may_retry: bool = False
    """The cluster may have cut the job short, so what it left undone is to be run again."""


class Executor(ABC):
    """Runs a sweep's jobs in other processes."""

    slots: int = 1
    """How many jobs run at once. Read only while `run` takes jobs."""
    shares_disk: bool = True
    """When False, jobs carry their code and values carry the run folders."""
    has_queue: bool = False
    """Each job waits in a queue and starts a new process, so none is made only to fill a slot."""

    @abstractmethod
    def run(self, work: Callable[[Any, Slot], Any], jobs: Iterable[Any]) -> Iterator[Outcome]:
        """Yield an Outcome of `work(job, slot)` for each job, as they end. All three pickle.

        Take a job from `jobs` only when a slot is free and the outcomes so far were yielded:
        a search chooses the next job from them. After an outcome, `jobs` may have more again.
        """

    def run_checks(
        self, work: Callable[[Any, Slot], Any], jobs: Iterable[Any]
    ) -> Iterator[Outcome]:
        """Like `run`, for the short jobs that check the settings. Their outcomes are final."""
        for attempt in range(1, MOST_ATTEMPTS + 1):
            lost = []
            for outcome in self.run(work, jobs):
                if outcome.error and outcome.may_retry and attempt < MOST_ATTEMPTS:
                    lost.append(outcome.job)
                else:
                    yield outcome
            jobs = lost

    def attach(self, folder: Path, announce: Callable[[str], None]) -> None:
        """Take a folder for files of your own, and a way to tell the user what is going on.

        It is first the runs folder, which may not exist, and then the sweep's once there is one.
        """
        return

    def adopt(self) -> list[str]:
        """Return the `str` of each job that has outlived the sweep's earlier process.

        When `run` is given such a job, it waits for that one in place of starting another.
        """
        return []

    def close(self) -> None:
        """Stop the running jobs and leave no worker behind."""
        return
