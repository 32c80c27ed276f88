"""Finds the files that a run names again, after its project was moved with the run inside."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def stored_record(folder: Path) -> dict[str, Any]:
    """Returns the unchecked record of a run's or a sweep's folder. Any other folder has none."""
    for name in ("run.json", "sweep.json"):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads((folder / name).read_bytes()))
    return {}


def earlier_places(record: dict[str, Any], folder: Path) -> list[str]:
    """Returns the paths at which the folder has been used before."""
    known = record.get("moved_from")
    places = [*(known if isinstance(known, list) else []), record.get("path")]
    texts = [place for place in places if isinstance(place, str) and Path(place).is_absolute()]
    return [place for place in dict.fromkeys(texts) if place != str(folder)]


def relocated(value: Any, folder: Path) -> Any:
    """Returns a stored value, in which each path that has moved along with the folder is new."""
    places = earlier_places(stored_record(folder), folder)
    if not places:
        return value
    return _relocated(value, folder, places)


def _relocated(value: Any, folder: Path, places: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_relocated(item, folder, places) for item in value]
    if isinstance(value, dict):
        items = _relocated([list(pair) for pair in value.items()], folder, places)
        return dict(items)
    # os.path, since a Path raises on some text that is no path.
    if not isinstance(value, str) or not os.path.isabs(value) or os.path.exists(value):  # noqa: PTH110, PTH117
        return value
    for place in reversed(places):
        # On Windows, no way leads from one drive to another.
        with suppress(ValueError):
            moved = os.path.normpath(folder / os.path.relpath(value, place))
            if os.path.exists(moved):  # noqa: PTH110
                return moved
    return value
