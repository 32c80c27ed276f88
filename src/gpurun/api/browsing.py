"""The functions that look at runs, tag them and remove them. They run no code from a run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from gpurun.api.calls import PathLike, Reference, Settings, calling, flattened, references
from gpurun.api.results import Result, Study, result_of, study_of_sweep
from gpurun.store import catalog
from gpurun.store.records import RunOrSweep, SweepRecord
from gpurun.store.tags import change_tags
from gpurun.views import code_diff, listing, removing, watching
from gpurun.views import runs as views
from gpurun.views.table import formats, summary

if TYPE_CHECKING:
    import pandas as pd


def runs(
    *,
    name: str | None = None,
    status: str | None = None,
    tag: str | Sequence[str] | None = None,
    where: Settings | None = None,
    sort: str | None = None,
    reverse: bool = False,
    limit: int | None = None,
    trials: bool = False,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame:
    """A row for each run or sweep, oldest first, with its metrics and settings.

    In `name`, * matches anything. `where` has dotted keys, such as {"optimizer.lr": 0.1}. `sort` is
    a metric (best first), a setting or "seconds". `limit` keeps the newest, or the first in
    `sort`'s order. With `trials`, a sweep's trials stand for it.
    """
    import pandas as pd

    with calling(runs_dir) as call:
        records = listing.select(
            listing.records_in(call.runs_dir, trials),
            name=name,
            status=status,
            tags=flattened([tag or ()]),
            wanted=where or {},
            sort=sort,
            reverse=reverse,
            limit=limit,
        )
    if not records:
        return pd.DataFrame([], columns=[*listing.ABOUT, "seconds", "tags", "note"])
    return pd.DataFrame([listing.fields(record) for record in records])


def show(run: Reference, *, runs_dir: PathLike | None = None) -> Result | Study:
    """A stored run, or a sweep as a Study. `run` is an id, the start of one, a folder or "last"."""
    with calling(runs_dir) as call:
        return _result_or_study(catalog.read(call.find(run)))


def _result_or_study(record: RunOrSweep) -> Result | Study:
    if isinstance(record, SweepRecord):
        return study_of_sweep(record)
    return result_of(record)


def watch(
    *runs: Reference | Sequence[Reference], runs_dir: PathLike | None = None
) -> list[Result | Study]:
    """Follow runs and sweeps, or else all that are running, and return them once they have ended.

    Ctrl-C ends only the watching.
    """
    with calling(runs_dir) as call:
        records = watching.watch(call.runs_dir, references(runs), sys.stdout)
        return [_result_or_study(record) for record in records]


def tag(
    run: Reference,
    *tags: str | Sequence[str],
    remove: bool = False,
    note: str | None = None,
    runs_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Give a run or a sweep tags or a note, and return its `id`, `tags` and `note`.

    `remove` takes these tags off. An empty note removes the note.
    """
    with calling(runs_dir) as call:
        record = catalog.read(call.find(run))
        change_tags(record, flattened(tags), remove, note)
    return {"id": record.id, "tags": record.tags, "note": record.note}


def rm(
    *runs: Reference | Sequence[Reference],
    checkpoints: bool = False,
    yes: bool = False,
    runs_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Remove runs and sweeps, and return what was `removed` and its `bytes`.

    It lists what goes and asks, unless `yes` is given. With `checkpoints`, only what finished runs
    need in order to train on goes. A running run is refused, and so is one that another needs.
    """
    with calling(runs_dir) as call:
        return removing.remove(call.runs_dir, references(runs), checkpoints, yes)


@overload
def compare(
    *runs: Reference | Sequence[Reference],
    code: Literal[False] = False,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame: ...


@overload
def compare(
    *runs: Reference | Sequence[Reference], code: Literal[True], runs_dir: PathLike | None = None
) -> str: ...


def compare(
    *runs: Reference | Sequence[Reference], code: bool = False, runs_dir: PathLike | None = None
) -> pd.DataFrame | str:
    """A column for each run: the settings in which they differ, their metrics and their times.

    With `code`, a unified diff from the first run's code to each other one's.
    """
    import pandas as pd

    with calling(runs_dir) as call:
        if code:
            return str(code_diff.compare(call.runs_dir, references(runs))["diff"])
        comparison = views.compare(call.runs_dir, references(runs))
    rows = views.comparison_rows(comparison, formatted=False)
    names = [row[0] for row in rows]
    cells = [row[1:] for row in rows]
    return pd.DataFrame(cells, index=names, columns=comparison["runs"])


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


def report(
    *runs: Reference | Sequence[Reference], output: PathLike, runs_dir: PathLike | None = None
) -> Path:
    """Write one HTML page about runs and sweeps, and return its path."""
    from gpurun.views.report import writing

    with calling(runs_dir) as call:
        writing.write(call.runs_dir, references(runs), Path(output))
    return Path(output).absolute()
