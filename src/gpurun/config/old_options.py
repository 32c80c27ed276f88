"""The options that make a built-in act as it did in release 0.2.0, for that release's runs."""

from gpurun.components.registry import DISTRIBUTION, Entry
from gpurun.config.layers import Table

_TRANSFORMERS = "gpurun-transformers"
# By distribution, kind and name.
_OLD_OPTIONS: dict[tuple[str, str, str], Table] = {
    (DISTRIBUTION, "model", "table-net"): {"version": 1},
    (DISTRIBUTION, "dataset", "table"): {"split": "random", "reading": 1},
    (DISTRIBUTION, "dataset", "csv"): {"split": "random", "reading": 1},
    (DISTRIBUTION, "dataset", "image-folder"): {"group": False, "reading": 1},
    (_TRANSFORMERS, "dataset", "text"): {"group": False, "reading": 1},
}


def with_old_options(entry: Entry, table: Table) -> Table:
    """Returns a stored component's options, with those that did not exist then filled in."""
    old = _OLD_OPTIONS.get((entry.distribution, entry.kind, entry.component.name), {})
    targets = table.get("target")
    if old and isinstance(targets, list) and len(targets) > 1:
        old = old | {"task": "regression"}
    return old | table
