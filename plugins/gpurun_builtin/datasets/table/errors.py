"""An error whose advice `predict` can leave out."""

import contextlib
from collections.abc import Iterator

import gpurun


class TableError(gpurun.InputError):
    """A problem in a table, and advice that names an option of the experiment file."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(f"{problem} {advice}".rstrip())
        self.problem = problem


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Drops the advice to set an option, since `predict` can set none."""
    try:
        yield
    except TableError as error:
        raise gpurun.InputError(error.problem) from error
