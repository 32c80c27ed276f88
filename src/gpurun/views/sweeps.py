"""Shows a sweep as text: its ranking, its plan, and its trials as CSV."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpurun.config.source import NAME_KEYS
from gpurun.contract import spelling
from gpurun.contract.errors import counted
from gpurun.store import catalog, hints
from gpurun.store.records import Group, Json, SweepRecord
from gpurun.views import runs, text, watching

_SHOWN_SETTINGS = 20
_SHOWN_FAILURES = 3
_SHOWN_RUNNING = 10


def as_text(record: SweepRecord, as_csv: bool) -> str:
    """Returns what a command prints of a sweep: its view, or its trials as CSV."""
    if as_csv:
        return text.as_csv(*_trial_table(record))
    return view(record).as_text()


def view(record: SweepRecord) -> text.View:
    """Returns the ranking of the settings, with the verdict and what to do next below it.

    A dry run has no folder, and shows its plan.
    """
    if not record.path:
        return _planned(record)
    keys = _keys_of(group.settings for group in record.groups)
    counts = ["n", "failed"]
    if any(trial.status == "pruned" for trial in record.trials):
        counts.append("pruned")
    rows = []
    for place, group in enumerate(record.groups[:_SHOWN_SETTINGS], 1):
        row: list[Any] = [place, *_cells(group.settings, keys)]
        if not record.is_ranked:
            row.append(group.metric or record.metric)
        row += [text.number(group.mean), _interval(group)]
        row += [getattr(group, name) for name in counts]
        rows.append(row)
    headers = ["#", *keys]
    if not record.is_ranked:
        headers.append("metric")
    headers += ["mean", "95% interval", *counts]
    return text.View(above=_heading(record), headers=headers, rows=rows, below=_footer(record))


def _keys_of(settings: Iterable[Json]) -> list[str]:
    """Returns the keys that any setting has, with those of the names first."""
    return sorted(text.all_keys(settings), key=lambda key: key not in NAME_KEYS)


def _cells(settings: Json, keys: Iterable[str]) -> list[str]:
    return [text.rounded_value(settings.get(key, "-")) for key in keys]


def status_counts(record: SweepRecord) -> str:
    """Counts the trials by status, as in "5 finished, 1 failed"."""
    counts = Counter(trial.status for trial in record.trials)
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def _interval(group: Group) -> str:
    if not group.interval:
        return "-"
    return " to ".join(map(text.number, group.interval))


def _heading(record: SweepRecord) -> str:
    total_time = text.duration(record.seconds.total)
    heading = f"{record.id} ({record.status}): {status_counts(record)}; {total_time}"
    for label, content in runs.label_rows(record):
        heading += f"\n{label}: {content}"
    if not record.is_ranked:
        return heading
    verb = "Ranked" if record.plan.get("ranks", True) else "Scored"
    better = "higher" if record.direction == "max" else "lower"
    return f"{heading}\n{verb} by {record.metric}, {better} is better."


def _footer(record: SweepRecord) -> str:
    lines = []
    hidden = len(record.groups) - _SHOWN_SETTINGS
    if hidden > 0:
        where = spelling.either(shell="--csv and --json", python="`table` and `record`")
        lines.append(f"{hidden:,} more settings are in {where}.")
    running = watching.running_trials(record)
    lines += [f"Running {line}" for line in running[:_SHOWN_RUNNING]]
    if len(running) > _SHOWN_RUNNING:
        lines.append(f"{len(running) - _SHOWN_RUNNING:,} more are running.")
    lines += record.notes
    lines.append(record.verdict)
    failed = [trial for trial in record.trials if trial.status == "failed"]
    lines += [f"{trial.id} failed: {trial.error}" for trial in failed[:_SHOWN_FAILURES]]
    if failed and record.status != "running":
        command = hints.resume_command(record, retry_failed=True)
        lines.append(f"To run the {len(failed):,} that failed again:\n  {command}")
    elif record.status == "interrupted":
        lines.append(hints.how_to_resume(record))
    if record.best and record.best.run and not record.metric.startswith("test_"):
        lines += _test_result(record, record.best)
        lines.append(_how_to_show_best(record, record.best.run))
    return "\n".join(lines)


def _test_result(record: SweepRecord, best: Group) -> list[str]:
    """Returns a line with the best setting's test metric, or none if it has no such metric.

    The other settings' are not shown, so that the test rows are not there to choose by.
    """
    name = "test_" + record.metric.removeprefix("train_").removeprefix("validation_")
    values = []
    for trial in record.trials:
        value = trial.metrics.get(name)
        if trial.settings == best.settings and trial.status == "finished" and value is not None:
            values.append(value)
    if not values:
        return []
    return [f"The best setting's mean {name} is {text.number(sum(values) / len(values))}."]


def _how_to_show_best(record: SweepRecord, run_id: str) -> str:
    """Names the best run by its id, or by its path where the id would not be found.

    That is so in another runs folder, and in a sweep that was renamed.
    """
    sweep_id = run_id.rpartition(".")[0]
    if Path(record.path) == catalog.runs_dir() / sweep_id:
        return f"Its best run: {hints.command('show', run_id)}"
    path = Path(record.path, run_id)
    return f"Its best run:\n  {hints.command('show', path)}"


def ranking_rows(record: SweepRecord) -> list[Json]:
    """Returns a dict for each setting, best first, to make a DataFrame of."""
    rows = []
    for group in record.groups:
        low, high = group.interval or (math.nan, math.nan)
        statistics: Json = {"mean": group.mean, "low": low, "high": high}
        trials = group.model_dump(include={"n", "failed", "pruned", "run"})
        if not record.is_ranked:
            statistics = {"metric": group.metric or record.metric} | statistics
        rows.append(group.settings | statistics | trials)
    return rows


def _planned(record: SweepRecord) -> text.View:
    """Returns what a dry run shows: the trials, or for a search the space that they come from."""
    plan = record.plan
    rows: list[list[Any]] = []
    if plan["budget"]:
        [grid] = plan["grids"]
        count = plan["budget"] * grid["seeds"]
        headers = ["key", "from"]
        for key, values in grid["space"].items():
            rows.append([key, text.value(values)])
    else:
        count = len(record.trials)
        repeat_fields = _repeat_fields(record)
        keys = _keys_of(trial.settings for trial in record.trials)
        headers = ["trial", *keys, *repeat_fields]
        for number, trial in enumerate(record.trials):
            settings = _cells(trial.settings, keys)
            repeat = [getattr(trial, name) for name in repeat_fields]
            rows.append([str(number), *settings, *repeat])
    fate = f"be ranked by {record.metric}" if plan["ranks"] else "run, with nothing to rank"
    sentences = [f"{counted(count, 'trial')} would {fate}.", *record.notes]
    return text.View(above="", headers=headers, rows=rows, below=" ".join(sentences))


def _repeat_fields(record: SweepRecord) -> list[str]:
    """Returns the fields that set one setting's trials apart."""
    if record.has_folds:
        return ["seed", "fold"]
    return ["seed"]


def trial_rows(record: SweepRecord) -> list[Json]:
    """Returns a dict for each trial, to make a DataFrame of."""
    rows, headers = _trial_table(record)
    return [dict(zip(headers, row, strict=True)) for row in rows]


def _trial_table(record: SweepRecord) -> tuple[list[list[Any]], list[str]]:
    """Returns a row for each trial, and the headers."""
    keys = _keys_of(trial.settings for trial in record.trials)
    metric_names = text.all_keys(trial.metrics for trial in record.trials)
    repeat_fields = _repeat_fields(record)
    rows = []
    for trial in record.trials:
        settings = [trial.settings.get(key) for key in keys]
        repeat = [getattr(trial, name) for name in repeat_fields]
        metrics = [trial.metrics.get(name) for name in metric_names]
        rows.append([trial.id, *settings, *repeat, trial.status, *metrics, trial.error])
    return rows, ["id", *keys, *repeat_fields, "status", *metric_names, "error"]
