"""gpurun.runs, show, compare and report, which run no code from a run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpurun.api.calls import PathLike, Reference, Settings, calling, references
from gpurun.api.results import Result, Study, result_of, study_of_sweep
from gpurun.store import catalog
from gpurun.store.records import SweepRecord
from gpurun.views import listing
from gpurun.views import runs as views

if TYPE_CHECKING:
    import pandas as pd


def runs(
    *,
    name: str | None = None,
    status: str | None = None,
    where: Settings | None = None,
    sort: str | None = None,
    reverse: bool = False,
    limit: int | None = None,
    trials: bool = False,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame:
    """A row for each run or sweep, oldest first, with its metrics and settings.

    In `name`, * matches anything. `where` has dotted keys, such as {"optimizer.lr": 0.1}. `sort` is
    a metric (best first), a setting or "seconds". With `trials`, a sweep's trials stand for it.
    """
    import pandas as pd

    with calling(runs_dir) as call:
        records = listing.select(
            listing.records_in(call.runs_dir, trials),
            name=name,
            status=status,
            wanted=where or {},
            sort=sort,
            reverse=reverse,
            limit=limit,
        )
    if not records:
        return pd.DataFrame([], columns=[*listing.ABOUT, "seconds"])
    return pd.DataFrame([listing.fields(record) for record in records])


def show(run: Reference, *, runs_dir: PathLike | None = None) -> Result | Study:
    """A stored run, or a sweep as a Study. `run` is an id, the start of one, a folder or "last"."""
    with calling(runs_dir) as call:
        record = catalog.read(call.find(run))
        if isinstance(record, SweepRecord):
            return study_of_sweep(record)
        return result_of(record)


def compare(
    *runs: Reference | Sequence[Reference], runs_dir: PathLike | None = None
) -> pd.DataFrame:
    """A column for each run: the settings in which they differ, their metrics and their times."""
    import pandas as pd

    with calling(runs_dir) as call:
        comparison = views.compare(call.runs_dir, references(runs))
    rows = views.comparison_rows(comparison, formatted=False)
    names = [row[0] for row in rows]
    cells = [row[1:] for row in rows]
    return pd.DataFrame(cells, index=names, columns=comparison["runs"])


def report(
    *runs: Reference | Sequence[Reference], output: PathLike, runs_dir: PathLike | None = None
) -> Path:
    """Write one HTML page about runs and sweeps, and return its path."""
    from gpurun.views.report import writing

    with calling(runs_dir) as call:
        writing.write(call.runs_dir, references(runs), Path(output))
    return Path(output).absolute()
