"""Sorts runs and sweeps' trials into rows, each of one setting on the same code and data.

Whatever is left out, kept apart or taken on trust is said in a message.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from gpurun.config.layers import flatten, is_within, leaving_out
from gpurun.config.settings import CONDITIONS, LABELS
from gpurun.contract.errors import InputError, some_of
from gpurun.contract.messages import note, warn
from gpurun.store import catalog
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord, SweepRecord
from gpurun.usercode import copies, live

Item = TypeVar("Item")

_NO_SETTINGS = (*LABELS, "seed", "trackers")
# These are settings only where a sweep varies them.
_CIRCUMSTANCES = (*CONDITIONS, "deterministic", "train.log_every_steps")
# A trial's copy of the code has the number that it has in the sweep.
_NUMBERED_COPY = re.compile(r'"code-\d+/')
_PLACE_OF_DATA = "dataset.path"


@dataclass
class Run:
    """A finished run or trial."""

    record: RunRecord
    origin: Path
    """Its sweep's folder, or its own."""
    varied: Json = field(default_factory=dict)
    """Its values of the keys that its sweep varies."""
    scored_by: str | None = None
    """The metric that its sweep goes by."""
    settings: Json = field(default_factory=dict)
    """By dotted key."""

    @property
    def folds(self) -> int:
        """The number of folds in its cross-validation, or 0."""
        folds = self.settings.get("train.folds")
        if isinstance(folds, int):
            return folds
        return 0

    @property
    def seed(self) -> int:
        """The run's own seed, which differs between the folds of one split."""
        seed = self.record.experiment.get("seed")
        if isinstance(seed, int):
            return seed
        return 0

    @cached_property
    def code(self) -> str:
        """Stands for the user's files and the plugins' versions."""
        record = self.record
        plugins = {name: record.versions.get(name) for name in record.plugins if record.components}
        digest = None
        with suppress(OSError):
            digest = copies.digest(copies.renumbered(copies.read_kept(Path(record.path))))
        return json.dumps([digest or record.code_sha256, plugins], sort_keys=True)


@dataclass
class Row:
    """One setting's runs, each with another seed."""

    runs: list[Run]
    apart: Json = field(default_factory=dict)
    """Its versions of "code", "data" and "start_from", where other rows have its settings."""


def gather(root: Path, references: Sequence[str]) -> list[Row]:
    """Returns the rows, in the order in which their first runs were given or planned."""
    folders = [catalog.find(root, reference).resolve() for reference in references]
    runs = _finished_runs(list(dict.fromkeys(folders)))
    _fill_in_settings(runs)
    rows = []
    may_have_moved = all(run.record.data.undivided for run in runs)
    for alike in grouped(runs, lambda run: _identity(run, may_have_moved)):
        rows += _rows_of(alike)
    return rows


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Groups the items with equal keys, and keeps their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _ids(runs: Iterable[Run]) -> str:
    return some_of([run.record.id for run in runs])


# Reading


def _finished_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs and the sweeps' trials, and warns of those that have no final score."""
    left_out: dict[str, list[str]] = defaultdict(list)
    runs = []
    for folder in folders:
        if catalog.is_sweep(folder):
            runs += _finished_trials(catalog.read_sweep(folder), left_out)
        elif folder.parent not in folders:
            record = RunFolder(folder).record()
            if record.outcome == "finished":
                runs.append(Run(record, origin=folder))
            else:
                left_out[record.outcome].append(record.id)
    for status, ids in left_out.items():
        warn(f"left out {len(ids):,} {status}: {some_of(ids)}.")
    if not runs:
        raise InputError("none of these runs has finished, so there is no score for a table")
    return runs


def _finished_trials(sweep: SweepRecord, left_out: dict[str, list[str]]) -> list[Run]:
    """Reads a sweep's finished trials, and adds the others' ids to `left_out` by their status."""
    origin = Path(sweep.path)
    runs = []
    for number, trial in enumerate(sweep.trials):
        folder = RunFolder(catalog.find_trial(origin, number))
        if not folder.exists():
            status = trial.status.replace("finished", "missing")
            left_out[status].append(trial.id)
            continue
        try:
            record = folder.record()
        except InputError:
            left_out["damaged"].append(trial.id)
            continue
        if record.outcome != "finished":
            left_out[record.outcome].append(trial.id)
        elif trial.status in ("failed", "pruned"):
            left_out[trial.status].append(trial.id)
        else:
            runs.append(Run(record, origin, trial.settings, trial.metric or sweep.metric))
    return runs


# Which runs belong together


def _fill_in_settings(runs: Sequence[Run]) -> None:
    varied = {key for run in runs for key in run.varied}
    ignored = [*_NO_SETTINGS]
    for key in _CIRCUMSTANCES:
        if not any(is_within(other, key) for other in varied):
            ignored.append(key)
    # What a run decides, such as a model's default length, may follow its seed's split. So the
    # first trial of a sweep's setting speaks for the others.
    for trials in grouped(runs, lambda run: (run.origin, _as_key(run.varied))):
        settings = leaving_out(flatten(trials[0].record.experiment), *ignored)
        settings = json.loads(_NUMBERED_COPY.sub('"code/', json.dumps(settings)))
        for trial in trials:
            trial.settings = settings


def _identity(run: Run, may_have_moved: bool) -> Hashable:
    """Returns what the runs of a row have in common, besides their code and data."""
    settings = dict(run.settings)
    if may_have_moved and not is_within(_PLACE_OF_DATA, *run.varied):
        # Wherever the data is, its fingerprint tells whether it is the same.
        settings.pop(_PLACE_OF_DATA, None)
    return run.record.name, run.record.variant, _as_key(settings)


def _as_key(settings: Json) -> str:
    """Returns a text that is equal for equal settings, whether a number is written 1 or 1.0."""
    return json.dumps(json.loads(json.dumps(settings), parse_float=_whole_as_int), sort_keys=True)


def _whole_as_int(digits: str) -> float:
    number = float(digits)
    if number.is_integer():
        return int(number)
    return number


def _rows_of(alike: list[Run]) -> list[Row]:
    """Makes a row of runs with equal settings, or several if their code, data or start differs."""
    by_code = grouped(alike, lambda run: run.code)
    ways = {"code": by_code, "data": _by_data(alike), "start_from": _by_start(alike)}
    numbers: dict[str, Json] = {run.record.path: {} for run in alike}
    for what, groups in ways.items():
        if len(groups) == 1:
            continue
        for number, group in enumerate(groups, 1):
            for run in group:
                numbers[run.record.path][what] = number
        listed = "; ".join(f"{number} is {_ids(group)}" for number, group in enumerate(groups, 1))
        warn(f"runs with the same settings had different {what}, and get separate rows: {listed}.")
    rows = []
    for runs in grouped(alike, lambda run: _as_key(numbers[run.record.path])):
        row = Row(_one_for_each_seed(runs), numbers[runs[0].record.path])
        _warn_of_doubts(row.runs)
        rows.append(row)
    return rows


def _by_start(runs: list[Run]) -> list[list[Run]]:
    """Groups runs by the weights under start_from. An earlier release kept no digest of those."""
    if not all(run.record.start_from_sha256 for run in runs):
        return [runs]
    return grouped(runs, lambda run: run.record.start_from_sha256)


def _by_data(runs: list[Run]) -> list[list[Run]]:
    """Groups runs by their data, as far as a change can be told from another seed's draw.

    A sweep has checked its own data, so its trials stay together.
    """
    first_of = {run.origin: run for run in reversed(runs)}
    if all(run.record.data.undivided for run in runs):
        return grouped(runs, lambda run: first_of[run.origin].record.data.undivided)
    fingerprints = {run.record.data.fingerprint for run in runs}
    seeds = {run.seed for run in runs}
    pairs = {(run.seed, run.record.data.fingerprint) for run in runs}
    differs_for_one_seed = len(pairs) > len(seeds)
    # Then the seed does not draw the data. Folds share theirs even where it does.
    is_shared_by_two_seeds = len(pairs) > len(fingerprints) and not runs[0].folds
    if differs_for_one_seed or is_shared_by_two_seeds:
        return grouped(runs, lambda run: first_of[run.origin].record.data.fingerprint)
    return [runs]


def _one_for_each_seed(runs: list[Run]) -> list[Run]:
    """Keeps the latest run of each seed."""
    kept = []
    repeats = []
    for same_seed in grouped(runs, lambda run: run.seed):
        *earlier, latest = sorted(same_seed, key=lambda run: run.record.created)
        kept.append(latest)
        repeats += earlier
    if repeats:
        note(f"A seed counts once, by its latest run. Left out: {_ids(repeats)}.")
    return kept


def _warn_of_doubts(runs: list[Run]) -> None:
    """Warns where the runs of one row may differ in more than their seeds."""
    records = [run.record for run in runs]
    doubts = []
    for library in ("gpurun", "torch"):
        if len({record.versions.get(library) for record in records}) > 1:
            doubts.append(f"they ran on different versions of {library}")
    undivided = {record.data.undivided for record in records}
    if len(undivided - {None}) > 1:
        doubts.append("their data was not the same each time that it was loaded")
    if len({run.origin for run in runs}) > 1:
        if None in undivided and len({record.data.fingerprint for record in records}) > 1:
            doubts.append("their data differs, either by the seed or because it has changed")
        unstored = [name for name in live.unstored(records[0].experiment) if name != "dataset"]
        if unstored:
            doubts.append(f"they keep no copy of the {' or the '.join(unstored)} to compare")
    if doubts:
        warn(f"{_ids(runs)} are averaged, though {', and '.join(doubts)}.")
