"""Saves and loads checkpoints.

A checkpoint is one nested dict. Its tensors are stored by their paths in it, and the rest as JSON.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import files, frozen_weights, hints, migrations, saving, tensors
from gpurun.store.folder import BUFFERS, LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT, RunFolder

State = dict[str, Any]

LATEST = LATEST_CHECKPOINT
PREVIOUS = PREVIOUS_CHECKPOINT
CHECK = "check.safetensors"
_FROZEN_KEY = "frozen_weights"
_REREADS = 5


def pack(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """Splits a state into its tensors, by their paths, and JSON for the rest.

    The tensors are not copied. Keys that start with `$` mark what JSON itself would lose.
    """
    found: dict[str, Tensor] = {}
    packed = _pack_value(state, "", found)
    return found, packed


def _pack_value(value: Any, path: str, found: dict[str, Tensor]) -> Any:
    """Returns the value as JSON, and adds its tensors to `found`."""
    if isinstance(value, Tensor):
        while path in found:
            path += "'"
        found[path] = value
        return {"$tensor": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _pack_value(from_numpy(value.copy()), path, found)}
    if isinstance(value, Mapping):
        return _pack_mapping(value, path, found)
    if isinstance(value, list | tuple):
        items = [_pack_value(item, f"{path}/{index}", found) for index, item in enumerate(value)]
        if isinstance(value, tuple):
            return {"$tuple": items}
        return items
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"a checkpoint cannot hold {path}, of type {type(value).__name__}: "
            "use tensors, numbers, text, lists and dicts"
        )
    return value


def _pack_mapping(mapping: Mapping[Any, Any], path: str, found: dict[str, Tensor]) -> Any:
    """Returns a JSON object, or a list of pairs if some key is not text or looks like a mark."""
    items = {}
    for key, value in mapping.items():
        items[key] = _pack_value(value, f"{path}/{key}".lstrip("/"), found)
    if all(isinstance(key, str) and not key.startswith("$") for key in items):
        return items
    return {"$dict": [[_pack_value(key, path, found), item] for key, item in items.items()]}


def unpack(found: Mapping[str, Tensor], value: Any) -> Any:
    """Undoes `pack`."""
    match value:
        case {"$tensor": path}:
            return found[path]
        case {"$array": tensor}:
            return unpack(found, tensor).cpu().numpy()
        case {"$tuple": items}:
            return tuple(unpack(found, items))
        case {"$dict": pairs}:
            return dict(unpack(found, pairs))
        case dict():
            return {key: unpack(found, item) for key, item in value.items()}
        case list():
            return [unpack(found, item) for item in value]
    return value


def digest(state: Mapping[str, Any]) -> str:
    """Hashes a state: its tensors and all its other values."""
    found, packed = pack(state)
    return tensors.sha256(found, repr(packed))


def save(folder: RunFolder, state: State, untrained: Collection[Tensor] = ()) -> set[str]:
    """Syncs the history and writes a checkpoint. The one before it is kept.

    The `untrained` tensors may be written apart, and only once. Returns the digests of those.
    """
    saving.sync(folder.history_file)
    found, packed = pack(state)
    frozen = frozen_weights.set_apart(folder.path, found, untrained)
    if frozen:
        packed[_FROZEN_KEY] = frozen
    own = {name: tensor for name, tensor in found.items() if name not in frozen}
    tensors.save(folder.path / LATEST, own, packed, keep_old_as=folder.path / PREVIOUS)
    return set(frozen.values())


def save_final(
    folder: RunFolder, weights: Mapping[str, Tensor], extras: Mapping[str, Tensor], check: State
) -> str:
    """Writes the model that a run ends with, and returns the checksum of its state_dict.

    `extras` are what the state_dict leaves out, and `check` the model's answers for a few rows.
    """
    checksum = tensors.save(folder.weights_file, weights)
    buffers_file = folder.path / BUFFERS
    if extras:
        tensors.save(buffers_file, extras)
    elif buffers_file.exists():
        saving.remove(buffers_file)
    tensors.save(folder.path / CHECK, *pack(check))
    return checksum


def load(folder: RunFolder) -> State | None:
    """Returns the newest whole checkpoint, or None if the run never saved one."""
    damage = None
    for path in (folder.path / LATEST, folder.path / PREVIOUS):
        if not path.exists():
            continue
        try:
            state = _read_beside_a_writer(path)
        except files.NewerFormat:
            raise
        except InputError as error:
            if not damage:
                damage = error
            continue
        if damage:
            warn(f"{damage}. Using the checkpoint before it.")
        return state
    if damage:
        raise InputError(
            f"{damage}. There is no whole checkpoint before it. "
            f"To start again: {hints.command('exp', folder.experiment_file)}"
        )
    return None


def read(path: Path) -> State:
    """Reads one checkpoint file, of any format."""
    stored = tensors.load(path)
    if "progress" not in stored.values:
        raise files.damaged(path, "it holds no position in the data")
    if stored.format == 1:
        return migrations.checkpoint_from_format_1(stored.tensors, stored.values)
    frozen = frozen_weights.fetch(path, stored.values.pop(_FROZEN_KEY, {}))
    state: State = unpack(stored.tensors | frozen, stored.values)
    return state


def _read_beside_a_writer(path: Path) -> State:
    """Reads a checkpoint, and again if a run that is still going has reused the file meanwhile."""
    for _ in range(_REREADS):
        before = _version(path)
        try:
            return read(path)
        except InputError:
            if _version(path) == before:
                raise
    return read(path)


def _version(path: Path) -> tuple[int, int] | None:
    """Returns something that changes when the file is replaced or written."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class Learnt(NamedTuple):
    """What a run has learnt so far. Each set of weights has what a state_dict leaves out too."""

    latest: dict[str, Tensor]
    check: State | None = None
    """The answers that the latest weights gave. Releases up to 0.2.0 kept none."""
    best: Mapping[str, Tensor] = {}
    """Early stopping's, in an unfinished run."""
    scored: Mapping[str, Tensor] = {}
    """Those that a callback has evaluated in place of the latest, such as an average."""

    def weights(self, first_names: Mapping[str, str]) -> dict[str, Tensor]:
        """Returns the weights that the run would end with, were it to stop here.

        `first_names` maps a tied weight's other names to its first, which alone a callback gives.
        """
        if self.best:
            return dict(self.best)
        scored = self.scored
        tied = {name: scored[first] for name, first in first_names.items() if first in scored}
        return {**self.latest, **tied, **scored}


def learnt(folder: RunFolder) -> Learnt:
    """Reads a run's final weights or, with a warning, those that it has so far."""
    record = folder.record()
    if record.status == "finished":
        return _final(folder)
    if record.weights_sha256:
        warn(f"{record.id} has diverged: using its best weights, of epoch {record.best_epoch}.")
        return _final(folder)
    state = load(folder)
    if not state:
        raise InputError(f"{record.id} is {record.status}, and has saved no weights")
    step = state["progress"]["step"]
    warn(f"{record.id} is {record.status}: using its checkpoint at step {step}.")
    return learnt_in(state)


def _final(folder: RunFolder) -> Learnt:
    weights = tensors.load(folder.weights_file).tensors
    if (folder.path / BUFFERS).exists():
        weights |= tensors.load(folder.path / BUFFERS).tensors
    if not (folder.path / CHECK).exists():
        return Learnt(weights)
    check = tensors.load(folder.path / CHECK)
    return Learnt(weights, unpack(check.tensors, check.values))


def learnt_in(state: State) -> Learnt:
    modules = state["modules"]
    scored: dict[str, Tensor] = {}
    for callback in state["callbacks"]["states"]:
        scored |= callback["state"].get("scored_weights", {})
    return Learnt(
        latest=state["model"] | modules["buffers"] | modules.get("attributes", {}),
        check=state.get("check"),
        best=state.get("early_stop", {}).get("weights") or {},
        scored=scored,
    )
