"""Reads the folders and fills in the template."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog, history
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, is_by_steps
from gpurun.views import runs, text, vectors
from gpurun.views.report import classifier, curves, drawing, logged, ranking, regression, series

_MAX_LEGEND_SETTINGS = 3


def render(folders: Sequence[Path]) -> tuple[str, list[str]]:
    """The page, and a warning for each part that was left out of it."""
    try:
        return _render(folders)
    except RecursionError as error:
        names = ", ".join(folder.name for folder in folders)
        raise InputError(f"a record is damaged: it is nested too deep. Look in {names}.") from error


def _render(folders: Sequence[Path]) -> tuple[str, list[str]]:
    warnings: list[str] = []
    sweeps = [ranking.section(catalog.read_sweep(f)) for f in folders if catalog.is_sweep(f)]
    shown = [_run(RunFolder(f), warnings) for f in folders if not catalog.is_sweep(f)]
    records = [run["record"] for run in shown]
    compared = runs.comparison(records)
    _name(shown, compared["settings"])
    facts = runs.facts(records[0]) if records else {}
    page = _template().render(
        names=list(dict.fromkeys([*(s["name"] for s in sweeps), *(r.name for r in records)])),
        sweeps=sweeps,
        runs=shown,
        panels=curves.plots([run["history"] for run in shown]),
        metrics=compared["metrics"],
        differing=dict(sorted(compared["settings"].items(), key=_by_table)),
        notes=_notes(shown),
        shared={key: value for key, value in facts.items() if key not in compared["settings"]},
        phases=runs.PHASES,
        trivial_answer=runs.trivial_answer,
        longest=max((sum(run["phases"]) for run in shown), default=0) or 1,
        warnings=warnings,
        retry_failed=spelling.switch("retry_failed"),
    )
    return page, warnings


def _run(folder: RunFolder, warnings: list[str]) -> dict[str, Any]:
    @contextmanager
    def optional(what: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            # The page may be passed on, so it does not say where the runs are kept.
            cause = str(error).replace(str(folder.path), folder.path.name)
            warnings.append(f"left out {what}: {cause}")

    record, path, part = folder.record(), folder.path / "evaluation.json", None
    phases = [min(max(getattr(record.seconds, phase), 0), drawing.LARGEST) for phase in runs.PHASES]
    run: dict[str, Any] = {"record": record, "phases": phases}
    run |= {"history": None, "confusion": None, "mistakes": [], "outputs": [], "logged": []}
    with optional("the curves"):
        run["history"] = series.read(
            history.lines(folder.history_file), is_by_steps(record.experiment), record.metrics
        )
        if record.steps and record.status == "finished" and not run["history"]:
            raise InputError(f"{folder.history_file} is missing or damaged")
    with optional("the logged texts and pictures"):
        run["logged"], run["logged_not_shown"] = logged.series(folder)
    with optional("the confusion matrix and the mistakes"):
        part = folder.part("evaluation")
    if part and "outputs" in part:
        with optional("the predictions"):
            run["outputs"] = regression.outputs(part, path)
    elif part:
        with optional("the confusion matrix"):
            run["confusion"] = classifier.confusion(part, path)
        with optional("the mistakes"):
            run["mistakes"] = classifier.mistakes(part, path)
    return run


def _name(shown: list[Json], differing: dict[str, list[Any]]) -> None:
    """Runs go by their names, or where those repeat, by their ids and what sets them apart."""
    by_name = len({run["record"].name for run in shown}) == len(shown)
    keys = [key for key in differing if " " not in key and key != "name"]
    telling = keys if len(keys) <= _MAX_LEGEND_SETTINGS else []
    for number, run in enumerate(shown):
        run["label"] = (by_name and run["record"].name) or run["record"].id
        run["detail"] = text.settings({key: differing[key][number] for key in telling})
        run["hue"] = f"var(--c{number % drawing.HUES:02})"


def _by_table(setting: tuple[str, Any]) -> tuple[bool, str]:
    return " " in setting[0], setting[0].partition(".")[0] if "." in setting[0] else ""


def _notes(shown: list[Json]) -> dict[str, list[Json]]:
    """Each note once, with the runs that it is about."""
    notes: dict[str, list[Json]] = {}
    for run in shown:
        record = run["record"]
        said = [note for note in record.notes if note not in (record.remarks or ())]
        if record.stopped_by:
            said.append(f"{runs.why_stopped(record.stopped_by)}.")
        if record.best_epoch is not None:
            said.append(f"{runs.what_was_kept(record)}.")
        for note in dict.fromkeys(said):
            notes.setdefault(note, []).append(run)
    return notes


def _printable(item: Any) -> Any:
    return text.printable(item) if isinstance(item, str) and not isinstance(item, Markup) else item


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpurun.views.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": text.number,
        "duration": text.duration,
        "size": text.size,
        "value": lambda item: "-" if item is None else text.value(item),
        "cell": vectors.spelled,
        "count": "{:,}".format,
    }
    return environment.get_template("page.html")
