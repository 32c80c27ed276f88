"""Checks that a rebuilt model is the one that a run saved, and says what has changed since."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from gpurun.checks.answers import Finding, Probe
from gpurun.components.registry import DISTRIBUTION
from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.model import attributes
from gpurun.process import hash_seed
from gpurun.store import provenance
from gpurun.store.hints import how_to_start_from
from gpurun.store.records import Hashing, RunRecord
from gpurun.usercode import copies, definitions, live

_MOST_CHANGES_NAMED = 6


def compare(probe: Probe, stored: Mapping[str, Any] | None) -> Finding:
    """Compares the model's answers with those of a save, which an earlier release has none of.

    A saved number may only say that a cache is filled, which the run could not keep. So a model
    that answers rightly with its first numbers is left with those.
    """
    if stored is None:
        return Finding(obstacle="an earlier release stored no rows for that")
    finding = probe.compare(stored)
    if not finding.difference:
        return finding
    saved = attributes.attributes_of(probe.model)
    attributes.reset_attributes(probe.model)
    if saved and probe.compare(stored) == Finding():
        return Finding(needs_first_numbers=True)
    attributes.load_attributes(probe.model, saved)
    return finding


def report(finding: Finding, record: RunRecord, experiment: Experiment, has_rows: bool) -> None:
    """Refuses a model that answers differently, and says so if that could not be checked."""
    if finding.difference:
        changes = _known_changes(record, experiment)
        cause = f"Since then, {'; '.join(changes[:_MOST_CHANGES_NAMED])}."
        if not changes:
            cause = (
                "Look for something that it reads and does not hold, such as a file, or a global "
                "that your code changes. An attribute of the model or the loss would be saved."
            )
        raise InputError(
            f"the model is not the one that the run saved: {finding.difference}.\n{cause}\n"
            f"Put that back as it was, or {how_to_start_from(record)}."
        )
    if not (finding.obstacle and experiment.has_data):
        return
    text = f"Nothing shows that the model answers as it did in the run: {finding.obstacle}."
    if _passed_again(record, experiment):
        warn(text)
    elif has_rows:
        note(text)


def warn_of_changes(record: RunRecord, experiment: Experiment) -> None:
    """Warns of what may have changed a run, where a few rows need not show it."""
    for entry in {entry.distribution: entry for entry in experiment.plugins}.values():
        then = record.versions.get(entry.distribution, entry.version)
        if then != entry.version and entry.distribution != DISTRIBUTION:
            warn(
                f"The run was made with {entry.distribution} {then}, "
                f"and {entry.version} is installed."
            )
    hashing = record.hashing
    if not (hashing and _orders_sets_otherwise(hashing)):
        return
    advice = "Sort the set, and train again."
    if hashing.seed and hashing.seed != hash_seed.given():
        advice = f"Start Python with {hash_seed.VARIABLE}={hashing.seed}."
    warn(
        "Python's hash seed is not the run's, so a set of strings has another order. If a "
        f"vocabulary or the rows follow that order, the answers are wrong. {advice}"
    )


def _orders_sets_otherwise(hashing: Hashing) -> bool:
    """Whether the run's code makes a set, which this process would put in another order."""
    return hashing.matters and hashing.sample != hash_seed.sample()


def _passed_again(record: RunRecord, experiment: Experiment) -> dict[str, Any]:
    """Returns the caller's objects that decide the model's answers or its loss, by their keys."""
    objects = experiment.loader.objects
    found = {}
    for key, name in live.names_in(record.experiment):
        if name in objects and live.keyword_of(key) in live.ANSWERING:
            found[key.removesuffix(".name")] = objects.by_name[name]
    code = experiment.model.code
    if code and code.is_live:
        found["model"] = code.load()
    return found


def _known_changes(record: RunRecord, experiment: Experiment) -> list[str]:
    """Lists what differs from the run's record, with the likeliest cause first."""
    folder = Path(record.path)
    changes = []
    for key, value in _passed_again(record, experiment).items():
        changes.append(f"{key} was passed again{_edit_of(value, folder)}")
    if record.code_sha256 and record.code_sha256 != copies.digest(copies.read_kept(folder)):
        changes.append("the run's copy of the code was edited")
    plugins = {entry.distribution: entry.version for entry in experiment.plugins}
    now = provenance.versions() | plugins
    for name in dict.fromkeys([*plugins, *record.versions]):
        then = record.versions.get(name)
        if then and now.get(name, then) != then:
            changes.append(f"{name} went from {then} to {now[name]}")
    if record.hashing and _orders_sets_otherwise(record.hashing):
        changes.append("Python's hash seed has changed")
    return changes


def _edit_of(value: Any, folder: Path) -> str:
    """Names a class or a function whose source is not among the run's, as a sentence's end."""
    kept = "".join(path.read_text(encoding="utf-8") for path in folder.glob("live/*.*"))
    defined = [value]
    if isinstance(value, nn.Module):
        defined = list(dict.fromkeys(map(type, value.modules())))
    for each in defined:
        for name, source in definitions.users_sources(each).items():
            if kept and source not in kept:
                return f", and the source of {name} differs from that in the run's live/"
    return ""
