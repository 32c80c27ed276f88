"""Labels the table's rows, chooses its metrics, and computes the means and deviations."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpurun.config.source import NAME_KEYS, name_without_variant
from gpurun.contract import spelling
from gpurun.contract.errors import InputError, some_of, suggest
from gpurun.contract.messages import note, warn
from gpurun.store.records import Json
from gpurun.views import text
from gpurun.views.table.rows import Row, Run, gather, grouped

_SPLITS = ("test", "validation", "train")
_USUAL_METRICS = ("accuracy", "rmse", "loss")
# Beyond this, a variance overflows.
_LARGEST = 1e150


def summarize(root: Path, references: Sequence[str], metrics: Sequence[str] = ()) -> Json:
    """Returns the table of these runs and sweeps, as --json prints it."""
    if not references:
        raise InputError('a table needs a sweep or a run, such as "last"')
    rows = gather(root, references)
    _check_metrics(metrics, rows)
    metrics = list(dict.fromkeys(metrics or _default_metrics(rows)))
    if any(row.runs[0].folds for row in rows):
        note("Each fold counts as one value, so the deviation is that between the folds.")
    labels = _labels(rows)
    summaries = [_summary(row, label, metrics) for row, label in zip(rows, labels, strict=True)]
    for name in metrics:
        _warn_of_missing(name, rows)
    return {"keys": list(labels[0]), "metrics": metrics, "rows": summaries}


def score(values: Sequence[float]) -> Json:
    """Returns the values' mean, sample standard deviation and number."""
    mean = None
    deviation = None
    if values:
        mean = statistics.mean(values)
    if len(values) > 1 and max(map(abs, values)) < _LARGEST:
        deviation = statistics.stdev(values)
    return {"mean": mean, "std": deviation, "n": len(values)}


def _summary(row: Row, label: Json, metrics: Sequence[str]) -> Json:
    folds = row.runs[0].folds
    summary = {"settings": label, "seeds": len({run.seed // (folds or 1) for run in row.runs})}
    if folds:
        summary["folds"] = len(row.runs)
    scores = {}
    for name in metrics:
        values = [run.record.metrics.get(name) for run in row.runs]
        scores[name] = score([value for value in values if value is not None]) | {"values": values}
    return summary | {"runs": [run.record.id for run in row.runs], "metrics": scores}


# Metrics


def _known_metrics(runs: Sequence[Run]) -> list[str]:
    return text.all_keys(run.record.metrics for run in runs)


def _check_metrics(metrics: Sequence[str], rows: Sequence[Row]) -> None:
    known = _known_metrics([run for row in rows for run in row.runs])
    if not known:
        raise InputError("these runs have recorded no metric, so there is no score for a table")
    for name in metrics:
        if name in known:
            continue
        bare = name.replace("-", "_")
        of_a_split = [f"{split}_{bare}" for split in _SPLITS if f"{split}_{bare}" in known]
        advice = suggest(name, known)
        if of_a_split:
            advice = f"Did you mean {of_a_split[0]!r}?"
        if advice.startswith("Did"):
            advice += f" They have: {', '.join(known)}."
        raise InputError(f"{spelling.option('metric', name)}: no run has that metric. {advice}")


def _default_metrics(rows: Sequence[Row]) -> list[str]:
    """Returns each row's main score.

    Where every run's test rows repeat training rows, the score on the others comes with it.
    """
    names = [name for name in map(_main_score, rows) if name]
    for name in list(names):
        unseen = name.replace("test_", "test_unseen_", 1)
        if all(unseen in run.record.metrics for row in rows for run in row.runs):
            names.append(unseen)
    return names


def _main_score(row: Row) -> str | None:
    """Returns the metric that a paper would quote: one of the test rows, if there are any."""
    known = _known_metrics(row.runs)
    wanted = []
    scored_by = row.runs[0].scored_by
    # A sweep ranks by the training loss only for want of anything better.
    if scored_by and scored_by != "train_loss":
        bare = scored_by.removeprefix("validation_").removeprefix("train_")
        wanted += [f"test_{bare}", scored_by]
    wanted += [f"{split}_{name}" for split in _SPLITS for name in _USUAL_METRICS]
    return next((name for name in (*wanted, *known) if name in known), None)


def _warn_of_missing(metric: str, rows: Sequence[Row]) -> None:
    """Warns of null scores, and of runs that lack a metric which the rest of their row has."""
    ids = []
    for row in rows:
        if metric in _known_metrics(row.runs):
            ids += [run.record.id for run in row.runs if run.record.metrics.get(metric) is None]
    if ids:
        warn(f"left out {len(ids):,} with no value for {metric}: {some_of(ids)}.")


# Labels


def _labels(rows: Sequence[Row]) -> list[Json]:
    """Returns each row's values of the columns that tell the rows apart."""
    columns: dict[str, list[Any]] = {}
    experiments = [_experiment_name(row) for row in rows]
    variants = [row.runs[0].record.variant for row in rows]
    keys = _keys_to_show(rows)
    if len(set(experiments)) > 1 or not (keys or any(variants)):
        columns["experiment"] = experiments
    if any(variants):
        columns["variant"] = variants
    for key in keys:
        columns[key] = [_value_of(key, row) for row in rows]
    for key in text.all_keys(row.apart for row in rows):
        columns[f"{key} version"] = [row.apart.get(key) for row in rows]
    return [{key: values[place] for key, values in columns.items()} for place in range(len(rows))]


def _experiment_name(row: Row) -> str:
    """Returns the name that its sweep has for its file, or else its own without the variant's."""
    for run in row.runs:
        if "experiment" in run.varied:
            return str(run.varied["experiment"])
    record = row.runs[0].record
    return name_without_variant(record.name, record.variant)


def _keys_to_show(rows: Sequence[Row]) -> list[str]:
    """Returns the keys that a sweep has varied, and those that differ between rows of one name."""
    varied = text.all_keys(run.varied for row in rows for run in row.runs)
    keys = [key for key in varied if key not in NAME_KEYS]
    firsts = [row.runs[0] for row in rows]
    for namesakes in grouped(firsts, lambda run: (run.record.name, run.record.variant)):
        # Within one sweep, all else follows from the varied keys.
        if len({run.origin for run in namesakes}) > 1:
            differing = _differing_keys([run.settings for run in namesakes])
            keys += [key for key in differing if key.removesuffix(".name") not in varied]
    return list(dict.fromkeys(keys))


def _differing_keys(settings: Sequence[Json]) -> list[str]:
    """Returns the keys that differ, apart from options that come and go with their component."""
    return [key for key in text.all_keys(settings) if _differs(key, settings)]


def _differs(key: str, settings: Sequence[Json]) -> bool:
    component = f"{key.rpartition('.')[0]}.name"
    having = [each for each in settings if key in each]
    names = [each.get(component) for each in having]
    if key == component:
        comparable = list(settings)
    else:
        comparable = [each for each in settings if each.get(component) in names]
    return any(each.get(key) != having[0][key] for each in comparable)


def _value_of(key: str, row: Row) -> Any:
    for run in row.runs:
        if key in run.varied:
            return run.varied[key]
    settings = row.runs[0].settings
    return settings.get(key, settings.get(f"{key}.name"))
