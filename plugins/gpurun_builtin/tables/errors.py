"""What is wrong with a table. `predict` can leave the advice out."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import gpurun


class TableError(gpurun.InputError):
    """A problem in a table, and advice that names an option of the experiment file."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".rstrip())
        self.problem = problem


def check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise gpurun.InputError(f"{path} is over the limit of {limit:,} {unit}.")


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Drops the advice to set an option, since `predict` can set none."""
    try:
        yield
    except TableError as error:
        raise gpurun.InputError(error.problem) from error
