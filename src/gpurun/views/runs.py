"""Runs as text: one, a list, or several side by side."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from gpurun.config.source import flatten
from gpurun.contract import spelling
from gpurun.contract.errors import InputError
from gpurun.store import catalog
from gpurun.store.records import Json, Prediction, RunRecord, SweepRecord, is_by_steps
from gpurun.views import text, vectors

PHASES = ("setup", "train", "evaluate")
_HEADLINES = [
    f"{s}_{m}" for s in ("test", "validation", "train") for m in ("accuracy", "r2", "loss")
]
_STOPS = {"early_stop": "stopped early", "pruning": "pruned"}


def why_stopped(reason: str) -> str:
    return _STOPS.get(reason, f"stopped by a callback: {reason}")


def row_counts(record: RunRecord) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in record.data.rows.items()) or "a stream"


def what_was_kept(record: RunRecord) -> str:
    return (
        f"kept step {record.best_step:,}" if record.best_step else f"kept epoch {record.best_epoch}"
    )


def trivial_answer(record: RunRecord) -> str:
    of_classes = any(name.endswith("accuracy") for name in record.baseline or ())
    return "always the commonest class" if of_classes else "always the mean"


def _baseline(record: RunRecord) -> list[tuple[str, str]]:
    if not record.baseline:
        return []
    scores = ", ".join(f"{name} {text.number(value)}" for name, value in record.baseline.items())
    return [("baseline", f"{scores} ({trivial_answer(record)})")]


def summary_rows(record: RunRecord) -> list[tuple[str, str]]:
    seconds, memory, device = record.seconds, record.memory, record.device
    phases = ", ".join(f"{k} {text.duration(s)}" for k, s in seconds if k in PHASES)
    allocated, peak = text.size(memory.allocated_bytes), text.size(memory.peak_bytes)
    counts = ", ".join(
        f"{count:,} {unit}{'' if count == 1 else 's'}"
        for count, unit in ((record.epochs, "epoch"), (record.steps, "step"))
        if count or not is_by_steps(record.experiment)
    )
    status = f"{record.status}: {counts}" if record.steps else record.status
    if record.stopped_by:
        status += f", {why_stopped(record.stopped_by)}"
    if record.best_epoch is not None:
        status += f"; {what_was_kept(record)}"
    rows = [
        ("run", record.id),
        ("status", status),
        ("device", f"{device.id} ({device.name}), engine {record.engine}"),
        *((name, text.number(value)) for name, value in record.metrics.items()),
        *_baseline(record),
        ("time", f"{text.duration(seconds.total)} ({phases})"),
        ("memory", f"{allocated} allocated, {peak} at peak"),
        ("folder", record.path),
    ]
    if record.error:
        rows.append(("error", record.error))
    return rows


def summary(record: RunRecord) -> str:
    blocks = [text.table(summary_rows(record), wrap_last=True)]
    if record.predictions:
        blocks.append(_truth_table(record.predictions))
    if profile := record.profile:
        total = sum(profile.values()) or 1
        shares = [(name, text.duration(s), f"{s / total:.0%}") for name, s in profile.items()]
        blocks.append(text.table(shares, ("part of a step", "time", "share")))
        blocks.append("trace.json in the run's folder opens in Perfetto or chrome://tracing.")
    return "\n\n".join(blocks)


def _truth_table(predictions: Sequence[Prediction]) -> str:
    headers = ["target", "prediction"]
    if predictions[0].input is not None:
        headers.insert(0, "input")
    rows = [[vectors.cell(getattr(row, key)) for key in headers] for row in predictions]
    return vectors.table(rows, headers, "--json")


def details(record: RunRecord) -> str:
    rows = [
        ("started", _when(record, "%Y-%m-%d %H:%M:%S")),
        ("command", " ".join(map(_argument, record.command or ()))),
        ("versions", ", ".join(f"{name} {v}" for name, v in record.versions.items())),
        ("threads", record.threads),
        ("parameters", f"{record.parameters:,}"),
        ("rows", row_counts(record)),
        ("data", record.data.fingerprint[:16]),
        ("weights", (record.weights_sha256 or "-")[:16]),
    ]
    if git := record.git:
        rows.append(("git", f"{git.commit[:12]}{', with changes' if git.dirty else ''}"))
    rows += [("note", note) for note in record.notes]
    chosen = [(key, _setting(value)) for key, value in flatten(record.experiment).items()]
    settings = vectors.table(chosen, ("setting", "value"), "--json")
    return "\n\n".join((summary(record), text.table(rows, wrap_last=True), settings))


def _argument(word: str) -> str:
    """A list in a command has no spaces at which to fold it."""
    room = text.terminal_width() - len("parameters  ")
    return vectors.shortened(word, room) if "," in word else word


def _setting(value: Any) -> str:
    shown = text.value(value)
    return vectors.Cuttable(shown) if isinstance(value, list) and "," in shown else shown


def _when(record: RunRecord | SweepRecord, form: str) -> str:
    try:
        return datetime.fromisoformat(record.created).astimezone().strftime(form)
    except (ValueError, OverflowError, OSError):
        return "?"


def _result(record: RunRecord | SweepRecord, metric: str | None) -> str:
    if isinstance(record, SweepRecord):
        done = sum(trial.status in ("finished", "pruned") for trial in record.trials)
        return f"sweep: {done}/{len(record.trials)} trials"
    name = next(
        (name for name in (metric, *_HEADLINES, *record.metrics) if name in record.metrics), None
    )
    return f"{name} {text.number(record.metrics[name])}" if name else ""


def listing(records: Sequence[RunRecord | SweepRecord], metric: str | None = None) -> str:
    rows = [
        (
            r.id,
            _when(r, "%m-%d %H:%M"),
            r.status,
            text.duration(r.seconds.total),
            _result(r, metric),
        )
        for r in records
    ]
    return text.table(rows, ("run", "started", "status", "time", "result"))


def facts(record: RunRecord) -> dict[str, Any]:
    """The settings, and whatever else could explain a difference between two runs."""
    return flatten(record.experiment) | {
        "device used": f"{record.device.id} ({record.device.name})",
        "engine used": record.engine,
        "threads used": record.threads,
        "data fingerprint": record.data.fingerprint[:12],
        "code fingerprint": (record.code_sha256 or "-")[:12],
        "torch": record.versions.get("torch"),
    }


def compare(root: Path, references: Sequence[str]) -> dict[str, Any]:
    if len(references) < 2:
        raise InputError(
            f"compare needs two runs or more. {spelling.command('show')} inspects one."
        )
    return comparison([catalog.find_run(root, each).record() for each in references])


def comparison(records: Sequence[RunRecord]) -> dict[str, Any]:
    """For each differing setting, each metric and each time: one value a run."""

    def side_by_side(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        keys = dict.fromkeys(key for table in tables for key in table)
        return {key: [table.get(key) for table in tables] for key in keys}

    every = side_by_side([facts(record) for record in records])
    return {
        "runs": [record.id for record in records],
        "status": [record.status for record in records],
        "settings": {k: vs for k, vs in every.items() if any(v != vs[0] for v in vs)},
        "metrics": side_by_side([record.metrics for record in records]),
        "seconds": side_by_side(
            [record.seconds.model_dump(include={"total", *PHASES}) for record in records]
        ),
    }


def comparison_rows(compared: Json, formatted: bool = True) -> list[list[Any]]:
    def cells(values: Sequence[Any], form: Any) -> list[Any]:
        return [("-" if v is None else form(v)) if formatted else v for v in values]

    unit = "time" if formatted else "seconds"
    return [
        *([key, *cells(values, text.value)] for key, values in compared["settings"].items()),
        ["status", *compared["status"]],
        *([key, *cells(values, text.number)] for key, values in compared["metrics"].items()),
        *(
            [f"{k} {unit}", *cells(values, text.duration)]
            for k, values in compared["seconds"].items()
        ),
    ]
