"""Errors in a table. Their advice is kept apart, so that `predict` can leave it out."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import gpurun


class TableError(gpurun.InputError):
    """A problem in a table, and advice that names an option of the experiment file."""

    def __init__(self, problem: str, advice: str = "", *, key: str | None = None) -> None:
        super().__init__(f"{problem} {advice}".rstrip(), key=key)
        self.problem = problem


class MissingColumn(TableError):
    """No column has the name that was asked for."""


def check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise gpurun.InputError(f"{path} is over the limit of {limit:,} {unit}.")


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Drops the advice to set an option, since `predict` can set none."""
    try:
        yield
    except TableError as error:
        bare = gpurun.InputError(error.problem, key=error.key)
        bare.places = error.places
        raise bare from error
