"""gpurun.table, which runs no code from a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

from gpurun.api.calls import PathLike, Reference, calling, flattened, references
from gpurun.views.table import formats, summary

if TYPE_CHECKING:
    import pandas as pd


@overload
def table(
    *runs: Reference | Sequence[Reference],
    metric: str | Sequence[str] | None = None,
    format: None = None,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame: ...


@overload
def table(
    *runs: Reference | Sequence[Reference],
    metric: str | Sequence[str] | None = None,
    format: str,
    runs_dir: PathLike | None = None,
) -> str: ...


def table(
    *runs: Reference | Sequence[Reference],
    metric: str | Sequence[str] | None = None,
    format: str | None = None,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame | str:
    """A row for each setting of these sweeps and runs: its mean and deviation over the seeds.

    `metric` is a name or several, by default the test score. With a `format`, which is "markdown",
    "latex" or "csv", it returns that text in place of a DataFrame.
    """
    metrics = flattened([metric or ()])
    with calling(runs_dir) as call:
        if format is not None:
            formats.check(format)
        result = summary.summarize(call.runs_dir, references(runs), metrics)
    if format is not None:
        return formats.formatted(result, format)

    import pandas as pd

    numbers = [f"{name}_{part}" for name in result["metrics"] for part in ("mean", "std")]
    return pd.DataFrame(formats.flat_rows(result)).astype(dict.fromkeys(numbers, float))
