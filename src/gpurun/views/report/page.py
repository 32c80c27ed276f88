"""Reads runs and sweeps, and fills in the report's template."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from gpurun.contract import messages, spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog, history
from gpurun.store.files import FileError
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord, is_by_steps
from gpurun.views import runs, text, vectors
from gpurun.views.report import curves, drawing, evaluation, logged, series, sweep

_MAX_LEGEND_SETTINGS = 3


@dataclass
class _Run:
    """What the page shows of one run. A part that is missing or damaged stays empty."""

    record: RunRecord
    phases: list[float]
    """The seconds in each of `runs.PHASES`, within what a bar can show."""
    history: series.Series | None = None
    logged: list[Json] = field(default_factory=list)
    logged_not_shown: int = 0
    confusion: Json | None = None
    by_class: Json | None = None
    mistakes: list[Json] = field(default_factory=list)
    outputs: list[Json] = field(default_factory=list)
    """A regression's predictions."""
    label: str = ""
    detail: str = ""
    """The settings that tell it from the other runs."""
    hue: str = ""


def render(folders: Sequence[Path]) -> str:
    """Returns the page's HTML. A damaged part is left out, with a warning that it also shows."""
    try:
        return _render(folders)
    except RecursionError as error:
        names = ", ".join(folder.name for folder in folders)
        raise InputError(f"a record is damaged: it is nested too deep. Look in {names}.") from error


def _render(folders: Sequence[Path]) -> str:
    sweeps = []
    shown_runs = []
    with messages.Inbox() as inbox:
        for folder in folders:
            if catalog.is_sweep(folder):
                sweeps.append(sweep.section(catalog.read_sweep(folder)))
            else:
                shown_runs.append(_read_run(RunFolder(folder)))
    warnings = inbox.texts("warning")
    for message in inbox.take():
        messages.send(message)
    records = [run.record for run in shown_runs]
    compared = runs.comparison(records)
    differing = compared["settings"]
    _label_runs(shown_runs, differing)
    names = [section["name"] for section in sweeps] + [record.name for record in records]
    longest_seconds = max((sum(run.phases) for run in shown_runs), default=0)
    return _template().render(
        names=list(dict.fromkeys(names)),
        sweeps=sweeps,
        runs=shown_runs,
        panels=curves.plots([run.history for run in shown_runs]),
        metrics=compared["metrics"],
        differing={key: differing[key] for key in sorted(differing, key=_place_of_setting)},
        shared=_shared_facts(records, differing),
        notes=_runs_by_note(shown_runs),
        phases=runs.PHASES,
        trivial_answer=runs.trivial_answer,
        longest=longest_seconds or 1,
        warnings=warnings,
        retry_failed=spelling.switch("retry_failed"),
    )


def _read_run(folder: RunFolder) -> _Run:
    record = folder.record()
    seconds = [getattr(record.seconds, phase) for phase in runs.PHASES]
    run = _Run(record, phases=[min(max(each, 0), drawing.LARGEST) for each in seconds])
    with _left_out_if_damaged("the curves", folder):
        run.history = _read_history(folder, record)
    with _left_out_if_damaged("the logged texts and pictures", folder):
        run.logged, run.logged_not_shown = logged.series(folder)
    _add_evaluation(run, folder)
    return run


def _read_history(folder: RunFolder, record: RunRecord) -> series.Series | None:
    lines = history.lines(folder.history_file)
    found = series.read(lines, is_by_steps(record.experiment), record.metrics)
    if record.steps and record.status == "finished" and not found:
        raise FileError.about(folder.history_file, "is missing or damaged")
    return found


def _add_evaluation(run: _Run, folder: RunFolder) -> None:
    """Adds a regression's predictions, or a classifier's confusions, scores and mistakes."""
    stored = None
    with _left_out_if_damaged("the confusion matrix and the mistakes", folder):
        stored = folder.part("evaluation")
    if not stored:
        return
    path = folder.path / "evaluation.json"
    if "outputs" in stored:
        with _left_out_if_damaged("the predictions", folder):
            run.outputs = evaluation.outputs(stored, path)
        return
    with _left_out_if_damaged("the confusion matrix", folder):
        run.confusion = evaluation.confusion(stored, path)
    with _left_out_if_damaged("the precision and recall", folder):
        run.by_class = evaluation.by_class(stored, path, run.confusion)
    with _left_out_if_damaged("the mistakes", folder):
        run.mistakes = evaluation.mistakes(stored, path)


@contextmanager
def _left_out_if_damaged(part_name: str, folder: RunFolder) -> Iterator[None]:
    """Turns a fault in one of the run's files into a warning."""
    try:
        yield
    except FileError as error:
        # The page may be passed on, so it does not say where the runs are kept.
        path = error.path.relative_to(folder.path.parent)
        messages.warn(f"left out {part_name}: {path} {error.problem}")


def _label_runs(shown_runs: list[_Run], differing: dict[str, list[Any]]) -> None:
    """Gives each run a label and a colour, and the few settings that set it apart.

    Runs go by their names, or by their ids where the names repeat.
    """
    names_are_unique = len({run.record.name for run in shown_runs}) == len(shown_runs)
    keys = [key for key in differing if _is_setting(key) and key != "name"]
    if len(keys) > _MAX_LEGEND_SETTINGS:
        keys = []
    for number, run in enumerate(shown_runs):
        run.label = run.record.id
        if names_are_unique and run.record.name:
            run.label = run.record.name
        run.detail = text.settings({key: differing[key][number] for key in keys})
        run.hue = drawing.css_hue(number)


def _is_setting(key: str) -> bool:
    """Tells an experiment's key from the other facts, such as "engine used"."""
    return " " not in key


def _place_of_setting(key: str) -> tuple[bool, str]:
    """Sorts the settings by their tables, with the top-level ones first and other facts last."""
    table = ""
    if "." in key:
        table = key.partition(".")[0]
    return not _is_setting(key), table


def _shared_facts(records: Sequence[RunRecord], differing: Json) -> Json:
    if not records:
        return {}
    return {key: value for key, value in runs.facts(records[0]).items() if key not in differing}


def _runs_by_note(shown_runs: list[_Run]) -> dict[str, list[_Run]]:
    """Returns each note once, with the runs that it is about."""
    runs_by_note: dict[str, list[_Run]] = {}
    for run in shown_runs:
        record = run.record
        remarks = record.remarks or ()
        notes = [note for note in record.notes if note not in remarks]
        if record.stopped_by:
            notes.append(f"{runs.why_stopped(record.stopped_by)}.")
        if record.best_epoch is not None:
            notes.append(f"{runs.what_was_kept(record)}.")
        for note in dict.fromkeys(notes):
            runs_by_note.setdefault(note, []).append(run)
    return runs_by_note


def _printable(item: Any) -> Any:
    """Escapes the control characters in every text that goes into the page, but not in markup."""
    if isinstance(item, str) and not isinstance(item, Markup):
        return text.printable(item)
    return item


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
        "value": partial(text.or_dash, text.value),
        "cell": vectors.spelled,
        "percent": partial(text.or_dash, "{:.1%}".format),
        "count": "{:,}".format,
    }
    return environment.get_template("page.html")
