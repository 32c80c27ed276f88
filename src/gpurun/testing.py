"""For a plugin's own tests."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from gpurun.components.registry import discover
from gpurun.config.source import open_source
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import suggest

__all__ = ["check_plugin"]

_IMPORTS_TORCH = """
import sys
from importlib.metadata import entry_points
plugin, sys.path = sys.argv[1], sys.argv[2:]
from gpurun.components.registry import components
for point in entry_points(group="gpurun", name=plugin):
    components(point.load())
sys.exit(42 if "torch" in sys.modules else 0)
"""


def check_plugin(
    name: str,
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    data: DataInfo | None = None,
    batch: Any = None,
    experiment: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> None:
    """Build and try installed components, and raise an AssertionError that lists every fault.

    `name` is an entry point, a distribution or a component. `options` maps a component's name,
    or "KIND:NAME" where two kinds share it, to its options. Models, losses and metrics are tried
    on a few usual kinds of data, or else on `data`, with `batch` if random floats do not suit it.
    Callbacks are tried in a small run of a classifier, or else in `experiment`.
    """
    __tracebackhide__ = True
    from gpurun import conformance

    if batch is not None and data is None:
        raise TypeError("batch needs the data that describes it")
    sample = None
    if data:
        sample = conformance.models.sample_of(data) if batch is None else (data, batch)
    source = open_source(experiment) if experiment else None
    registry, options = discover(), options or {}
    entries = [
        entry
        for entry in registry.installed
        if name in (entry.plugin, entry.distribution, entry.component.name, entry.full_name)
    ]
    found = [
        f"{failure.plugin} failed to load: {failure.cause}"
        for failure in registry.failures
        if name in (failure.plugin, failure.distribution)
    ]
    if not entries and not found:
        names = {n for e in registry.entries for n in (e.plugin, e.distribution, e.component.name)}
        raise AssertionError(
            f"no entry point, distribution or component is called {name!r}. Is it installed, with "
            f"an entry point in the group 'gpurun'? {suggest(name, names)}{registry.load_failures}"
        )
    for plugin in sorted({entry.plugin for entry in entries if not entry.is_core}):
        call = [sys.executable, "-c", _IMPORTS_TORCH, plugin, *sys.path]
        if subprocess.run(call, capture_output=True, check=False).returncode == 42:
            found.append(f"{plugin} imports torch when it is listed: import it inside `build`")
    keys: set[str] = set()
    for entry in entries:
        kind, own = entry.kind, entry.component.name
        keys |= {own, f"{kind}:{own}"}
        given = options.get(f"{kind}:{own}", options.get(own, {}))
        faults = conformance.faults(kind, entry.component, given, sample, source)
        found += [f"{kind} {own}: {fault}" for fault in faults]
    found += [
        f"options has {key!r}, which is not a component of it. {suggest(key, keys)}"
        for key in options
        if entries and key not in keys
    ]
    if found:
        raise AssertionError("\n  ".join([f"{name} has faults:", *found]))
