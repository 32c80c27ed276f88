"""Shows runs as text: one of them, a list, or several side by side."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from gpurun.config.layers import flatten, leaving_out
from gpurun.contract import spelling
from gpurun.contract.errors import InputError, counted
from gpurun.store import catalog
from gpurun.store.records import (
    FolderRecord,
    Json,
    Prediction,
    RunOrSweep,
    RunProgress,
    RunRecord,
    SweepRecord,
    is_by_steps,
)
from gpurun.views import text, vectors

PHASES = ("setup", "train", "evaluate")
# A list of runs shows the first of these that a run has.
_HEADLINE_METRICS = (
    *("test_unseen_accuracy", "test_unseen_r2", "test_unseen_loss"),
    *("test_accuracy", "test_r2", "test_loss"),
    *("validation_accuracy", "validation_r2", "validation_loss"),
    *("train_accuracy", "train_r2", "train_loss"),
)
_LISTED_NOTE_LENGTH = 40
_STOP_REASONS = {"early_stop": "stopped early", "pruning": "pruned"}


def why_stopped(reason: str) -> str:
    """Words a record's `stopped_by`."""
    return _STOP_REASONS.get(reason, f"stopped by a callback: {reason}")


def row_counts(record: RunRecord) -> str:
    """Words the number of rows in each split."""
    if "dataset" not in record.experiment:
        return "no data set"
    if not record.data.rows:
        return "a stream"
    return ", ".join(f"{count:,} {split}" for split, count in record.data.rows.items())


def how_it_trains(record: RunRecord) -> str:
    """Words the loss, and each optimizer with its learning rate."""
    experiment = record.experiment
    train = experiment.get("train")
    if train is None:
        return "It trains nothing: there is no [train]."
    if "optimizer" not in experiment:
        return "It trains nothing: train.epochs is 0."
    keys = [key for key in ("step_function", "objective", "loss") if key in train]
    pieces = [f"{key.replace('_', ' ')}: {_short_name(train[key])}" for key in keys]
    optimizers = [_with_rate(experiment["optimizer"])]
    for submodule, table in experiment.get("optimizers", {}).items():
        optimizers.append(f"{_with_rate(table)} for {submodule}")
    pieces = pieces or ["loss: the model's objective"]
    pieces.append(f"optimizer: {', '.join(optimizers)}")
    if "scheduler" in experiment:
        pieces.append(f"scheduler: {_short_name(experiment['scheduler'])}")
    return "; ".join(pieces)


def _with_rate(optimizer: Mapping[str, Any]) -> str:
    rate = f"lr {optimizer['lr']}" if "lr" in optimizer else "its default lr"
    return f"{_short_name(optimizer)} at {rate}"


def _short_name(part: Mapping[str, Any]) -> str:
    """Returns a part's name, without the folder of any file."""
    return re.split(r"[/\\]", str(part["name"]))[-1]


def what_was_kept(record: RunRecord) -> str:
    """Words the step or epoch whose weights early stopping kept."""
    if record.best_step:
        return f"kept step {record.best_step:,}"
    return f"kept epoch {record.best_epoch}"


def trivial_answer(record: RunRecord) -> str:
    """Words what the baseline answers."""
    if any(name.endswith("accuracy") for name in record.baseline or ()):
        return "always the commonest class"
    return "always the mean"


def summary(record: RunRecord) -> str:
    """Returns what a command prints when a run ends."""
    blocks = [text.table(summary_rows(record), wrap_last=True)]
    if record.predictions:
        blocks.append(_truth_table(record.predictions))
    if record.profile:
        blocks.append(_profile_table(record.profile))
        blocks.append("trace.json in the run's folder opens in Perfetto or chrome://tracing.")
    return "\n\n".join(blocks)


def summary_rows(record: RunRecord) -> list[tuple[str, str]]:
    """Returns a run's status, metrics, time and memory, each with its label."""
    rows = [
        ("run", record.id),
        *label_rows(record),
        ("status", _status(record)),
        ("device", f"{record.device.id} ({record.device.name}), engine {record.engine}"),
    ]
    if record.saved_steps:
        rows.append(("saved", f"at step {record.saved_steps:,}, from which a resume goes on"))
    elif record.saved_steps == 0:
        rows.append(("saved", "no step, so a resume starts from the beginning"))
    if record.progress:
        rows.append(("progress", position(record.steps, record.progress)))
        rows.append(("loss", text.number(record.progress.loss)))
    rows += [(name, text.number(value)) for name, value in record.metrics.items()]
    if record.baseline:
        scores = [f"{name} {text.number(value)}" for name, value in record.baseline.items()]
        rows.append(("baseline", f"{', '.join(scores)} ({trivial_answer(record)})"))
    phases = [f"{phase} {text.duration(getattr(record.seconds, phase))}" for phase in PHASES]
    rows.append(("time", f"{text.duration(record.seconds.total)} ({', '.join(phases)})"))
    allocated = text.size(record.memory.allocated_bytes)
    peak = text.size(record.memory.peak_bytes)
    # It is first measured at a save.
    if record.memory.peak_bytes or record.status == "finished":
        rows.append(("memory", f"{allocated} allocated, {peak} at peak"))
    rows.append(("folder", record.path))
    if record.error:
        rows.append(("error", record.error))
    return rows


def label_rows(record: FolderRecord) -> list[tuple[str, str]]:
    """Returns the user's tags and note, where there are any."""
    rows = [("tags", ", ".join(record.tags)), ("note", record.note or "")]
    return [(label, content) for label, content in rows if content]


def position(steps: int, progress: RunProgress) -> str:
    """Words where a running run is, its rate and the time that it has left."""
    words = f"step {steps:,}/{progress.total_steps:,}"
    if progress.total_epochs:
        words = f"epoch {progress.epoch:,}/{progress.total_epochs:,}, {words}"
    if progress.steps_per_second and progress.seconds_left is not None:
        words += f", {text.pace(progress.steps_per_second, progress.seconds_left)}"
    return words


def _status(record: RunRecord) -> str:
    status = record.status
    if record.steps:
        counts = []
        is_in_first_epoch = record.status == "running" and not record.epochs
        if record.epochs or not (is_by_steps(record.experiment) or is_in_first_epoch):
            counts.append(counted(record.epochs, "epoch"))
        counts.append(counted(record.steps, "step"))
        status += f": {', '.join(counts)}"
    if record.stopped_by:
        status += f", {why_stopped(record.stopped_by)}"
    if record.best_epoch is not None:
        status += f"; {what_was_kept(record)}"
    return status


def _truth_table(predictions: Sequence[Prediction]) -> str:
    headers = ["target", "prediction"]
    if predictions[0].input is not None:
        headers.insert(0, "input")
    rows = []
    for prediction in predictions:
        rows.append([vectors.cell(getattr(prediction, header)) for header in headers])
    return vectors.table(rows, headers, whole_with="--json")


def _profile_table(profile: Mapping[str, float]) -> str:
    total = sum(profile.values()) or 1
    rows = [
        (name, text.duration(seconds), f"{seconds / total:.0%}")
        for name, seconds in profile.items()
    ]
    return text.table(rows, ("part of a step", "time", "share"))


def details(record: RunRecord) -> str:
    """Returns what `show` prints: the summary, where the run came from, and every setting."""
    origin = text.table(_origin_rows(record), wrap_last=True)
    settings = [(key, _setting_cell(value)) for key, value in _settings(record).items()]
    settings_table = vectors.table(settings, ("setting", "value"), whole_with="--json")
    return "\n\n".join((summary(record), origin, settings_table))


def _settings(record: RunRecord) -> Json:
    """Returns the settings by dotted key. The file's tags and note may have changed since."""
    return leaving_out(flatten(record.experiment), "tags", "note")


def _origin_rows(record: RunRecord) -> list[tuple[str, object]]:
    shown = [
        name for name in ("python", "torch", "gpurun", *record.plugins) if name in record.versions
    ]
    versions = [f"{name} {record.versions[name]}" for name in shown]
    rows: list[tuple[str, object]] = [
        ("started", _start_time(record, "%Y-%m-%d %H:%M:%S")),
        ("command", " ".join(map(_fit_argument, record.command or ()))),
        ("versions", ", ".join(versions)),
        ("threads", record.threads),
        ("parameters", f"{record.parameters:,}"),
        ("rows", row_counts(record)),
        ("data", record.data.fingerprint[:16]),
        ("weights", (record.weights_sha256 or "-")[:16]),
    ]
    if record.git:
        commit = record.git.commit[:12]
        if record.git.dirty:
            commit += ", with changes"
        rows.append(("git", commit))
    rows += [("note", note) for note in record.notes]
    return rows


def _fit_argument(argument: str) -> str:
    """Shortens a long list in a command, since it has no spaces at which to fold it."""
    if "," not in argument:
        return argument
    return vectors.shortened(argument, room=text.terminal_width() - len("parameters  "))


def _setting_cell(value: Any) -> str:
    """Formats a setting. Only a list of several items may be shortened."""
    shown = text.value(value)
    if isinstance(value, list) and "," in shown:
        return vectors.Cuttable(shown)
    return shown


def _start_time(record: RunOrSweep, time_format: str) -> str:
    try:
        return datetime.fromisoformat(record.created).astimezone().strftime(time_format)
    except (ValueError, OverflowError, OSError):
        return "?"


def listing(records: Sequence[RunOrSweep], metric: str | None = None) -> str:
    """Returns a table with a line for each run or sweep, which shows `metric` if the run has it."""
    columns = {
        "run": [record.id for record in records],
        "started": [_start_time(record, "%m-%d %H:%M") for record in records],
        "status": [record.status for record in records],
        "time": [text.duration(record.seconds.total) for record in records],
        "result": [_headline(record, metric) for record in records],
    }
    if any(record.tags for record in records):
        columns["tags"] = [", ".join(record.tags) for record in records]
    if any(record.note for record in records):
        columns["note"] = [text.one_line(each.note or "", _LISTED_NOTE_LENGTH) for each in records]
    return text.table(zip(*columns.values(), strict=True), list(columns))


def _headline(record: RunOrSweep, metric: str | None) -> str:
    if isinstance(record, SweepRecord):
        done = sum(trial.status in ("finished", "pruned") for trial in record.trials)
        headline = f"sweep: {done}/{len(record.trials)} trials"
        running = sum(trial.status == "running" for trial in record.trials)
        if running:
            headline += f", {running} running"
        return headline
    if record.progress and metric not in record.metrics:
        loss = text.number(record.progress.loss)
        return f"{share_done(record.steps, record.progress):.0%}, loss {loss}"
    for name in (metric, *_HEADLINE_METRICS, *record.metrics):
        if name and name in record.metrics:
            return f"{name} {text.number(record.metrics[name])}"
    return ""


def share_done(steps: int, progress: RunProgress) -> float:
    """Returns the share of its steps that a run has taken, rounded down to a hundredth."""
    return min(100, max(0, 100 * steps // max(1, progress.total_steps))) / 100


def facts(record: RunRecord) -> dict[str, Any]:
    """Returns the settings, and whatever else could explain a difference between two runs."""
    return (
        _settings(record)
        | dict(label_rows(record))
        | {
            "device used": f"{record.device.id} ({record.device.name})",
            "engine used": record.engine,
            "threads used": record.threads,
            "data fingerprint": record.data.fingerprint[:12],
            "code fingerprint": (record.code_sha256 or "-")[:12],
            "torch": record.versions.get("torch"),
        }
    )


def require_several(references: Sequence[str]) -> None:
    if len(references) < 2:
        show = spelling.command("show")
        raise InputError(f"compare needs two runs or more. {show} inspects one.")


def compare(root: Path, references: Sequence[str]) -> dict[str, Any]:
    """Finds the runs, and returns their `comparison`."""
    require_several(references)
    return comparison([catalog.find_run(root, reference).latest() for reference in references])


def comparison(records: Sequence[RunRecord]) -> dict[str, Any]:
    """Returns one value a run for each differing setting, each metric and each time."""
    differing = {}
    for key, values in _side_by_side([facts(record) for record in records]).items():
        if any(value != values[0] for value in values):
            differing[key] = values
    times = [record.seconds.model_dump(include={"total", *PHASES}) for record in records]
    return {
        "runs": [record.id for record in records],
        "status": [record.status for record in records],
        "settings": differing,
        "metrics": _side_by_side([record.metrics for record in records]),
        "seconds": _side_by_side(times),
    }


def _side_by_side(tables: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Returns each key's value in every table, with None where a table lacks it."""
    return {key: [table.get(key) for table in tables] for key in text.all_keys(tables)}


def comparison_rows(compared: Json, formatted: bool = True) -> list[list[Any]]:
    """Turns a `comparison` into labelled rows: of text, or else of the values themselves."""

    def row(label: str, values: Sequence[Any], as_text: Callable[[Any], str]) -> list[Any]:
        if not formatted:
            return [label, *values]
        return [label, *(text.or_dash(as_text, value) for value in values)]

    unit = "time" if formatted else "seconds"
    rows = []
    for key, values in compared["settings"].items():
        rows.append(row(key, values, text.value))
    rows.append(["status", *compared["status"]])
    for name, values in compared["metrics"].items():
        rows.append(row(name, values, text.number))
    for phase, values in compared["seconds"].items():
        rows.append(row(f"{phase} {unit}", values, text.duration))
    return rows
