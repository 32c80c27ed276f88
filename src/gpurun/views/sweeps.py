"""A sweep as text: its ranking, its plan, and its trials as CSV."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from gpurun.contract import spelling
from gpurun.store import catalog
from gpurun.store.records import Group, Json, SweepRecord
from gpurun.views import text

_SHOWN_SETTINGS = 20


def _shown(value: Any) -> str:
    return text.number(value) if isinstance(value, float) else text.value(value)


def view(record: SweepRecord) -> text.View:
    groups, counts = record.groups, Counter(trial.status for trial in record.trials)
    keys = list(groups[0].settings) if groups else []
    extras = [name for name in ("failed", "pruned") if name == "failed" or counts[name]]
    rows = [
        [
            place,
            *(_shown(group.settings.get(key)) for key in keys),
            text.number(group.mean),
            " to ".join(map(text.number, group.interval or ())) or "-",
            group.n,
            *(getattr(group, name) for name in extras),
        ]
        for place, group in enumerate(groups[:_SHOWN_SETTINGS], 1)
    ]
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    took = text.duration(record.seconds.total)
    better = "higher" if record.direction == "max" else "lower"
    heading = (
        f"{record.id} ({record.status}): {tally}; {took}\n"
        f"Ranked by {record.metric}, {better} is better."
    )
    lines = [*record.notes, record.verdict]
    if len(groups) > _SHOWN_SETTINGS:
        where = spelling.either(shell="--csv and --json", python="`table` and `record`")
        lines.insert(0, f"{len(groups) - _SHOWN_SETTINGS:,} more settings are in {where}.")
    failed = [trial for trial in record.trials if trial.status == "failed"]
    lines += [f"{trial.id} failed: {trial.error}" for trial in failed[:3]]
    if failed and record.status != "running":
        resume = catalog.resume_command(record, retry_failed=True)
        lines.append(f"To run the {len(failed):,} that failed again:\n  {resume}")
    elif record.status == "interrupted":
        lines.append(catalog.how_to_resume(record))
    if groups and groups[0].run:
        lines += _test_result(record, groups[0])
        lines.append(f"Its best run:{_how_to_show(record, groups[0].run)}")
    headers = ["#", *keys, "mean", "95% interval", "n", *extras]
    return text.View(heading, headers, rows, "\n".join(lines))


def ranking_rows(record: SweepRecord) -> list[Json]:
    return [
        {
            **group.settings,
            "mean": group.mean,
            **dict(zip(("low", "high"), group.interval or (math.nan, math.nan), strict=True)),
            **group.model_dump(include={"n", "failed", "pruned", "run"}),
        }
        for group in record.groups
    ]


def _how_to_show(record: SweepRecord, run: str) -> str:
    """By its path where the id would not be found: in another runs folder, or a renamed sweep."""
    if Path(record.path) == catalog.runs_dir() / run.rpartition(".")[0]:
        return f" {catalog.show_command(run)}"
    return f"\n  {catalog.show_command(str(Path(record.path, run)))}"


def _test_result(record: SweepRecord, best: Group) -> list[str]:
    """Of the best setting alone, so that the test rows are not there to choose by."""
    name = f"test_{record.metric.partition('_')[2]}"
    own = (t for t in record.trials if t.settings == best.settings and t.status == "finished")
    values = [value for trial in own if (value := trial.metrics.get(name)) is not None]
    return (
        [f"The best setting's mean {name} is {text.number(sum(values) / len(values))}."]
        if values
        else []
    )


def _repeats(record: SweepRecord) -> list[str]:
    """What sets a setting's trials apart."""
    return ["seed", "fold"] if record.plan.get("folds") else ["seed"]


def planned(record: SweepRecord) -> text.View:
    """For --dry-run."""
    plan = record.plan
    if plan["budget"]:
        headers, rows = ["key", "from"], [[k, text.value(v)] for k, v in plan["space"].items()]
    else:
        rows = [
            [
                str(i),
                *map(_shown, t.settings.values()),
                *(getattr(t, key) for key in _repeats(record)),
            ]
            for i, t in enumerate(record.trials)
        ]
        headers = ["trial", *plan["space"], *_repeats(record)]
    count = plan["budget"] * plan["seeds"] if plan["budget"] else len(record.trials)
    lines = [f"{count:,} trials would be ranked by {record.metric}.", *record.notes]
    return text.View("", headers, rows, " ".join(lines))


def _trial_table(record: SweepRecord) -> tuple[list[list[Any]], list[str]]:
    trials = record.trials
    keys = list(dict.fromkeys(key for trial in trials for key in trial.settings))
    names = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    rows = [
        [
            t.id,
            *map(t.settings.get, keys),
            *(getattr(t, key) for key in _repeats(record)),
            t.status,
            *map(t.metrics.get, names),
            t.error,
        ]
        for t in trials
    ]
    return rows, ["id", *keys, *_repeats(record), "status", *names, "error"]


def trial_rows(record: SweepRecord) -> list[Json]:
    rows, headers = _trial_table(record)
    return [dict(zip(headers, row, strict=True)) for row in rows]


def trials_csv(record: SweepRecord) -> str:
    return text.as_csv(*_trial_table(record))
