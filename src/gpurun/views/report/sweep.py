"""Prepares a sweep's part of the report: its ranking, best run, plots and fixed settings."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gpurun.config.layers import flatten, leaving_out
from gpurun.config.source import NAME_KEYS
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import catalog, history
from gpurun.store.folder import RunFolder
from gpurun.store.records import Group, Json, SweepRecord, Trial, is_by_steps
from gpurun.views import sweeps, text
from gpurun.views.report import drawing, mean_curves, scores, series
from gpurun.views.table import formats, summary

_UNFOLDED_ROWS = 10
_VARIED = "varied"
_MOST_CURVES = 6
_MOST_SEEDS_A_CURVE = 20


@dataclass
class _Setting:
    """One setting's results, with its trials and their folders."""

    group: Group
    place: int
    """In the ranking or the list, from 1."""
    label: str
    metric: str
    trials: list[tuple[Trial, RunFolder]]
    first_trial: int
    """Its number, which gives the order of the file."""


def section(record: SweepRecord) -> Json:
    """Returns the sweep's record, with the tables and plots that its template needs."""
    settings = _settings_of(record)
    results = [scores.Result(each.group, each.place, each.label, each.metric) for each in settings]
    experiments = _experiments_of(sorted(settings, key=lambda each: each.first_trial))
    unit = "fold" if record.has_folds else "seed"
    planned = [trial.settings for trial in record.trials]
    unfixed = ["seed", "name", *text.all_keys(planned)]
    fixed = _fixed_settings([experiment for _, experiment in experiments], left_out=unfixed)
    return record.as_json() | {
        "is_ranked": record.is_ranked,
        "rows": [_row(setting) for setting in settings],
        "unfolded": _UNFOLDED_ROWS,
        "unit": unit,
        "counts": sweeps.status_counts(record),
        "ranking": scores.ranking(results) if record.is_ranked else None,
        "by_key": scores.by_key(results, planned, record.direction if record.is_ranked else None),
        "best_run": _best_run(record, settings),
        "curves": _curves(settings),
        "fixed": fixed,
        "named": _named_settings(experiments, left_out=["seed", "name", *fixed]),
        "has_unread": len(experiments) < len(settings),
    }


def _settings_of(record: SweepRecord) -> list[_Setting]:
    trials = defaultdict(list)
    first_trials: dict[str, int] = {}
    for number, trial in enumerate(record.trials):
        folder = RunFolder(catalog.find_trial(Path(record.path), number))
        trials[json.dumps(trial.settings)].append((trial, folder))
        first_trials.setdefault(json.dumps(trial.settings), number)
    short_keys = _short_keys(text.all_keys(group.settings for group in record.groups))
    return [
        _Setting(
            group=group,
            place=place,
            label=_label(group.settings, short_keys),
            metric=group.metric or record.metric,
            trials=trials[json.dumps(group.settings)],
            first_trial=first_trials.get(json.dumps(group.settings), 0),
        )
        for place, group in enumerate(record.groups, 1)
    ]


def _short_keys(keys: list[str]) -> dict[str, str]:
    """Returns the last words of several keys, where those still tell which is meant."""
    if len(keys) == 1:
        return {}
    words = {key: key.rpartition(".")[2] for key in keys}
    taken = ["name", *words.values()]
    return {key: word for key, word in words.items() if taken.count(word) == 1}


def _label(settings: Json, short_keys: dict[str, str]) -> str:
    """Returns the experiment's and the variant's names, and then the keys with their values."""
    names = [text.value(settings[key]) for key in NAME_KEYS if key in settings]
    keys = {
        short_keys.get(key, key): value for key, value in settings.items() if key not in NAME_KEYS
    }
    return ", ".join(filter(None, [*names, text.settings(keys)])) or "as in the file"


def _row(setting: _Setting) -> Json:
    # A line may end after a space or "=", and never inside a number.
    words = re.split(r"(?<=[ =])", setting.label)
    return setting.group.as_json() | {
        "rank": setting.place,
        "words": words,
        "metric": setting.metric,
    }


def _best_run(record: SweepRecord, settings: list[_Setting]) -> Json | None:
    """Returns the best setting's scores: its mean over the seeds, and those of its best run.

    No other setting's test scores are shown, so that they are not there to choose by.
    """
    if not (record.is_ranked and settings and settings[0].group.n):
        return None
    best = settings[0]
    finished = [trial for trial, _ in best.trials if trial.status == "finished"]
    finished = [trial for trial in finished if trial.metrics.get(record.metric) is not None]
    if not finished:
        return None
    run = None
    if series.key_of(record.metric)[0] != "test":
        run = next((trial for trial in finished if trial.id == best.group.run), None)
    names = text.all_keys(trial.metrics for trial in finished)
    quoted = f"test_{series.key_of(record.metric)[1]}"
    shown = [quoted, *(name for name in names if name.startswith("test_")), record.metric]
    rows = []
    for name in dict.fromkeys(shown):
        values = [trial.metrics.get(name) for trial in finished]
        score = summary.score([value for value in values if value is not None])
        if score["n"]:
            mean = " ± ".join(formats.rounded(score["mean"], score["std"]))
            rows.append({"name": name, "mean": mean, "is_quoted": name == quoted})
    label = _label(best.group.settings, short_keys={})
    return {"label": label, "run": run, "rows": rows, "count": len(finished)}


def _curves(settings: list[_Setting]) -> Json:
    """Returns the plots of the first few settings that have a history, and their legend."""
    curves: list[mean_curves.Seeds] = []
    legend = []
    for setting in settings:
        if len(curves) == _MOST_CURVES:
            break
        started = [each for each in setting.trials if each[0].status not in ("waiting", "failed")]
        finished = [each for each in started if each[0].status == "finished"]
        trials = (finished or started)[:_MOST_SEEDS_A_CURVE]
        histories = [_history(trial, folder, setting.metric) for trial, folder in trials]
        found = [each for each in histories if each]
        if not found:
            continue
        detail = ""
        if not finished:
            detail = started[0][0].status
        elif len(found) < len(setting.trials):
            detail = f"{len(found):,} of {len(setting.trials):,} trials"
        hue = drawing.css_hue(len(curves))
        legend.append({"label": f"{setting.place}. {setting.label}", "hue": hue, "detail": detail})
        curves.append(mean_curves.Seeds(setting.metric, found))
    return {"plots": mean_curves.plots(curves), "legend": legend}


def _history(trial: Trial, folder: RunFolder, metric: str) -> series.Series | None:
    if not folder.exists():
        return None
    try:
        by_steps = is_by_steps(folder.record().experiment)
        lines = history.lines(folder.history_file)
        return series.read(lines, by_steps, last=[metric], also=[series.key_of(metric)[1]])
    except InputError:
        warn(f"left out the curves of {trial.id}, whose files are damaged")
        return None


def _experiments_of(settings: list[_Setting]) -> list[tuple[_Setting, Json]]:
    """Pairs each setting with its experiment by dotted key, if it has a trial to read that from."""
    experiments = []
    for setting in settings:
        for _, folder in setting.trials:
            try:
                experiments.append((setting, flatten(folder.record().experiment)))
            except InputError:
                continue
            break
    return experiments


def _fixed_settings(experiments: list[Json], left_out: list[str]) -> Json:
    """Returns the keys that have one value in all these experiments."""
    if not experiments:
        return {}
    return {
        key: value
        for key, value in leaving_out(experiments[0], *left_out).items()
        if all(other.get(key) == value for other in experiments)
    }


def _named_settings(experiments: list[tuple[_Setting, Json]], left_out: list[str]) -> Json:
    """Returns the names of the experiments and variants, and their values of each other key."""
    by_name: dict[str, Json] = {}
    for setting, experiment in experiments:
        names = {key: value for key, value in setting.group.settings.items() if key in NAME_KEYS}
        varied = [key for key in setting.group.settings if key not in NAME_KEYS]
        if names:
            column = leaving_out(experiment, *left_out, *varied) | dict.fromkeys(varied, _VARIED)
            by_name.setdefault(_label(names, short_keys={}), column)
    columns = list(by_name.values())
    rows = {key: [column.get(key) for column in columns] for key in text.all_keys(columns)}
    rows = {key: row for key, row in rows.items() if row.count(_VARIED) < len(row)}
    return {"names": list(by_name), "rows": rows}
