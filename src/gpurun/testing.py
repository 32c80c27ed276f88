"""Checks a plugin against the contract, for the plugin's own tests."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpurun.components.registry import Entry, Registry, discover
from gpurun.config.files import open_source
from gpurun.config.source import Source
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import suggest

if TYPE_CHECKING:
    from gpurun.conformance.models import Sample

__all__ = ["check_plugin"]

_IMPORTED_TORCH = 42
"""The exit status with which the program below says so."""
_LIST_COMPONENTS = f"""
import sys
from importlib.metadata import entry_points
plugin = sys.argv[1]
sys.path = sys.argv[2:]
from gpurun.components.registry import components
for point in entry_points(group="gpurun", name=plugin):
    components(point.load())
if "torch" in sys.modules:
    sys.exit({_IMPORTED_TORCH})
"""


def check_plugin(
    name: str,
    *,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    data: DataInfo | None = None,
    batch: Any = None,
    experiment: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    exports: Sequence[str] | None = None,
) -> None:
    """Build and try installed components, and raise an AssertionError that lists every fault.

    `name` is an entry point, a distribution or a component. `options` maps a component's name,
    or "KIND:NAME" where two kinds share it, to its options. Models, losses and metrics are tried
    on a few usual kinds of data, or else on `data`, with `batch` if random floats do not suit it.
    Callbacks are tried in a small run of a classifier, or else in `experiment`.

    A model is also reloaded, and exported to .pt2, and to .onnx if that extra is installed. For a
    model that is not meant for those, `exports` lists the suffixes to try, such as [".pt2"] or [].
    """
    __tracebackhide__ = True
    sample = _sample(data, batch)
    source = None
    if experiment:
        source = open_source(experiment)
    options = options or {}
    registry = discover()
    entries = [entry for entry in registry.installed if _is_called(entry, name)]
    faults = _load_faults(registry, name)
    if not entries and not faults:
        raise AssertionError(_not_found_message(registry, name))
    faults += _import_faults(entries)
    for entry in entries:
        faults += _component_faults(entry, options, sample, source, exports)
    if entries:
        faults += _unused_options(entries, options)
    if faults:
        raise AssertionError("\n  ".join([f"{name} has faults:", *faults]))


def _sample(data: DataInfo | None, batch: Any) -> "Sample | None":
    """Returns the data and the batch to try components on, if the caller has chosen them."""
    from gpurun.conformance.models import sample_of

    if data is None:
        if batch is not None:
            raise TypeError("batch needs the data that describes it")
        return None
    if batch is None:
        return sample_of(data)
    return data, batch


def _is_called(entry: Entry, name: str) -> bool:
    return name in (entry.plugin, entry.distribution, entry.component.name, entry.full_name)


def _load_faults(registry: Registry, name: str) -> list[str]:
    return [
        f"{failure.plugin} failed to load: {failure.cause}"
        for failure in registry.failures
        if name in (failure.plugin, failure.distribution)
    ]


def _not_found_message(registry: Registry, name: str) -> str:
    names = set()
    for entry in registry.entries:
        names |= {entry.plugin, entry.distribution, entry.component.name}
    # The core's components have no entry point.
    names.discard("")
    return (
        f"no entry point, distribution or component is called {name!r}. Is it installed, with "
        f"an entry point in the group 'gpurun'? {suggest(name, names)}{registry.load_failures}"
    )


def _import_faults(entries: list[Entry]) -> list[str]:
    """Lists each plugin's components in a new process, to see whether that imports torch."""
    plugins = {entry.plugin for entry in entries if not entry.is_core}
    faults = []
    for plugin in sorted(plugins):
        command = [sys.executable, "-c", _LIST_COMPONENTS, plugin, *sys.path]
        process = subprocess.run(command, capture_output=True, check=False)
        if process.returncode == _IMPORTED_TORCH:
            faults.append(f"{plugin} imports torch when it is listed: import it inside `build`")
    return faults


def _component_faults(
    entry: Entry,
    options: Mapping[str, Mapping[str, Any]],
    sample: "Sample | None",
    source: Source | None,
    exports: Sequence[str] | None,
) -> list[str]:
    """Builds and tries one component, with the options that were given for it."""
    from gpurun import conformance
    from gpurun.conformance.reloading import usual_exports

    if exports is None:
        exports = usual_exports()
    name = entry.component.name
    given = options.get(name, {})
    given = options.get(f"{entry.kind}:{name}", given)
    if entry.kind in ("experiment", "command"):
        # They have no options, and often share their name with a model or a data set.
        given = {}
    faults = conformance.faults(entry.kind, entry.component, given, sample, source, exports)
    return [f"{entry.kind} {name}: {fault}".replace("\n", "\n    ") for fault in faults]


def _unused_options(entries: list[Entry], options: Mapping[str, Any]) -> list[str]:
    """Returns a fault for each key of `options` that names none of the components."""
    keys = set()
    for entry in entries:
        keys |= {entry.component.name, f"{entry.kind}:{entry.component.name}"}
    return [
        f"options has {key!r}, which is not a component of it. {suggest(key, keys)}"
        for key in options
        if key not in keys
    ]
