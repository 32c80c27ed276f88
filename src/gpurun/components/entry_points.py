"""Finds the plugins' entry points without loading them. It is light enough for `--help`."""

import os
from collections.abc import Iterable
from importlib import metadata

PLUGINS = "gpurun"
COMMANDS = "gpurun.commands"


def enabled(points: Iterable[metadata.EntryPoint]) -> list[metadata.EntryPoint]:
    """Returns those that GPURUN_DISABLE_PLUGINS does not name, in the order of their names."""
    disabled = {name.strip() for name in os.environ.get("GPURUN_DISABLE_PLUGINS", "").split(",")}
    kept = []
    for point in sorted(points, key=lambda point: point.name):
        distribution, _ = distribution_of(point)
        if point.name not in disabled and distribution not in disabled:
            kept.append(point)
    return kept


def distribution_of(point: metadata.EntryPoint) -> tuple[str, str]:
    """Returns the name and the version of the entry point's distribution."""
    if not point.dist:
        return "unknown", ""
    about = point.dist.metadata
    return about["Name"], about["Version"]
