"""Upgrades what earlier releases stored, as it is read. The files themselves stay as they are."""

import copy
from collections.abc import Iterable
from contextlib import suppress

from gpurun.config.source import Source, lookup
from gpurun.contract.errors import Error
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json


def upgrade_plan(stored: Json, trials: Iterable[RunFolder] = ()) -> Json:
    """Returns a sweep's stored plan as this release reads it.

    A sweep that began with table coding 1 gets `csv_coding`, so that its remaining trials have the
    same inputs as its first ones. Release 0.1.0 had no other coding. Release 0.2.0 chose one for
    `csv` by looking at the model, so only the trials tell which it was.
    """
    plan = copy.deepcopy(stored)
    source = plan["source"]
    if "is_stored" not in source:
        # Release 0.1.0 had no model's defaults, so its sweeps go on without them.
        source["is_stored"] = True
        plan["csv_coding"] = 1
    elif "is_legacy" in source and any(map(_has_coding_1, trials)):
        plan["csv_coding"] = 1
    source.pop("is_legacy", None)
    return plan


def with_csv_coding(source: Source, coding: int) -> Source:
    """Sets a trial's `dataset.coding` if its data set is `csv`, which a sweep may vary."""
    if lookup(source.merged(), "dataset.name") != "csv":
        return source
    return source.overridden({"dataset.coding": coding})


def _has_coding_1(trial: RunFolder) -> bool:
    # A trial that has not begun has no data.json. A damaged one is reported when it is resumed.
    with suppress(Error):
        state = trial.data().get("state") or {}
        return "features" in state and "coding" not in state
    return False
