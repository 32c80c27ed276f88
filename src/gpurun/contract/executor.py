"""The interface of an executor, which runs a sweep's jobs.

Provisional: these types may change between releases.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A worker's share of its machine."""

    index: int = 0
    """Picks the worker's device among several that are equally free."""
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one job ended."""

    job: Any
    value: Any = None
    error: str | None = None
    """Why there is no value: the worker died, or `work` raised."""


class Executor(ABC):
    """Runs a sweep's jobs in other processes."""

    slots: int = 1
    """How many jobs run at once. Read only while `run` takes jobs."""
    shares_disk: bool = True
    """When False, jobs carry their code and values carry the run folders."""

    @abstractmethod
    def run(self, work: Callable[[Any, Slot], Any], jobs: Iterable[Any]) -> Iterator[Outcome]:
        """Yield an Outcome of `work(job, slot)` for each job, as they end. All three pickle.

        Take a job from `jobs` only when a slot is free and the outcomes so far were yielded:
        a search chooses the next job from them.
        """

    def close(self) -> None:
        """Stop the running jobs and leave no worker behind."""
        return
