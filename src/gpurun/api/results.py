"""What the functions return, and how a notebook shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpurun.api.objects import remember
from gpurun.contract import spelling
from gpurun.store import history
from gpurun.store.folder import RunFolder
from gpurun.store.records import RunRecord, SweepRecord
from gpurun.usercode import live
from gpurun.views import bench, notebook, runs, sweeps, text

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run. The fields are run.json's, and `record` is the whole of it."""

    id: str
    name: str
    path: Path = field(repr=False)
    status: str
    experiment: Mapping[str, Any] = field(repr=False)
    device: Mapping[str, str]
    engine: str
    epochs: int
    steps: int
    metrics: Mapping[str, float | None]
    seconds: Mapping[str, float] = field(repr=False)
    memory: Mapping[str, int] = field(repr=False)
    weights_sha256: str = field(repr=False)
    """Empty until the run has finished."""
    predictions: list[dict[str, Any]] | None = field(default=None, repr=False)
    record: Mapping[str, Any] = field(repr=False)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each logged step: `step`, `epoch`, and the metrics that were logged then."""
        import pandas as pd

        rows: dict[int, dict[str, Any]] = {}
        for line in history.lines(RunFolder(self.path).history_file):
            row = rows.setdefault(line.step, {"step": line.step, "epoch": line.epoch})
            row.update(line.metrics)
        if not rows:
            return pd.DataFrame({"step": [], "epoch": []})
        table = pd.DataFrame(list(rows.values()))
        metric_names = table.columns[2:]
        return table.astype(dict.fromkeys(metric_names, float))

    def plot(self) -> Figure:
        """The curves of the loss, the metrics and a changing learning rate."""
        from gpurun.views.report.figure import curves_of

        return curves_of(RunFolder(self.path))

    def predict(
        self, rows: Any, *, keep: str | Sequence[str] = (), probabilities: bool = False, **more: Any
    ) -> pd.DataFrame:
        """The model's answers, as `gpurun.predict(result, rows)` gives them."""
        import gpurun

        return gpurun.predict(self, rows, keep=keep, probabilities=probabilities, **more)

    def _repr_html_(self) -> str:
        record = RunRecord.model_validate(dict(self.record))
        with spelling.for_python():
            return notebook.html(runs.summary_rows(record))


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """A sweep or a bench."""

    table: pd.DataFrame
    """A sweep's settings, best first; or a bench's contenders at each size."""
    verdict: str
    """What may be concluded, in words."""
    record: Mapping[str, Any]
    """What the command prints with --json."""
    path: Path | None = None
    """A sweep's folder."""

    def __repr__(self) -> str:
        with spelling.for_python():
            return self._view().as_text()

    def _repr_html_(self) -> str:
        with spelling.for_python():
            view = self._view()
        return notebook.html(view.rows, view.headers, above=view.above, below=view.below)

    def _view(self) -> text.View:
        if self.record.get("kind") != "sweep":
            return bench.view(self.record)
        return sweeps.view(SweepRecord.model_validate(dict(self.record)))


def result_of(record: RunRecord, objects: live.LiveObjects | None = None) -> Result:
    stored = record.without_secrets()
    names = [each.name for each in fields(Result)]
    values = {name: stored[name] for name in names if name in stored}
    values["path"] = Path(record.path)
    values["weights_sha256"] = record.weights_sha256 or ""
    result = Result(record=stored, **values)
    if objects:
        remember(result, objects, callbacks=result.experiment.get("callbacks"))
    return result


def study_of_sweep(record: SweepRecord, objects: live.LiveObjects | None = None) -> Study:
    """Returns a sweep's ranking, or the planned trials of a dry run, which has no folder."""
    import pandas as pd

    if record.path:
        path = Path(record.path)
        rows = sweeps.ranking_rows(record)
    else:
        path = None
        rows = sweeps.trial_rows(record)
    study = Study(
        table=pd.DataFrame(rows),
        verdict=record.verdict,
        record=record.without_secrets(),
        path=path,
    )
    if objects:
        remember(study, objects)
    return study


def study_of_bench(record: Mapping[str, Any]) -> Study:
    import pandas as pd

    return Study(
        table=pd.DataFrame(bench.measured_rows(record)),
        verdict="\n".join(bench.conclusions(record)),
        record=record,
    )
