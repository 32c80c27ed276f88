"""A checkpoint is one nested dict. Its tensors are stored by their paths, and the rest as JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, from_numpy

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.store import catalog, files, saving, tensors
from gpurun.store.folder import RunFolder

State = dict[str, Any]

LATEST = "checkpoint.safetensors"
PREVIOUS = "checkpoint.previous.safetensors"
BUFFERS = "buffers.safetensors"
_REREADS = 5


def pack(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """The very tensors by their paths, and JSON that marks what JSON itself would lose."""
    found: dict[str, Tensor] = {}

    def packed(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            while path in found:
                path += "'"
            found[path] = value
            return {"$tensor": path}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"$array": packed(from_numpy(value.copy()), path)}
        if isinstance(value, Mapping):
            items = {key: packed(v, f"{path}/{key}".lstrip("/")) for key, v in value.items()}
            if all(isinstance(key, str) and not key.startswith("$") for key in items):
                return items
            return {"$dict": [[packed(key, path), item] for key, item in items.items()]}
        if isinstance(value, list | tuple):
            listed = [packed(item, f"{path}/{index}") for index, item in enumerate(value)]
            return listed if isinstance(value, list) else {"$tuple": listed}
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float | None):
            raise InputError(
                f"a checkpoint cannot hold {path}, of type {type(value).__name__}: "
                "use tensors, numbers, text, lists and dicts"
            )
        return value

    return found, packed(state, "")


def unpack(found: Mapping[str, Tensor], value: Any) -> Any:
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
    found, packed = pack(state)
    return tensors.sha256(found, repr(packed))


def save(folder: RunFolder, state: State) -> None:
    saving.sync(folder.history_file)
    tensors.save(folder.path / LATEST, *pack(state), keep_old_as=folder.path / PREVIOUS)


def load(folder: RunFolder) -> State | None:
    """The newest whole checkpoint, or None if the run never saved one."""
    damage = None
    for path in filter(Path.exists, (folder.path / LATEST, folder.path / PREVIOUS)):
        try:
            state = _read_beside_a_writer(path)
        except files.NewerFormat:
            raise
        except InputError as error:
            damage = damage or error
            continue
        if damage:
            warn(f"{damage}. Using the checkpoint before it.")
        return state
    if damage:
        raise InputError(
            f"{damage}. There is no whole checkpoint before it. "
            f"To start again: {catalog.run_command(folder.experiment_file)}"
        )
    return None


def _read_beside_a_writer(path: Path) -> State:
    """Reads again if a run that is still going has reused the file in the meantime."""
    for _ in range(_REREADS):
        before = _version(path)
        try:
            return read(path)
        except InputError:
            if _version(path) == before:
                raise
    return read(path)


def _version(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def weights(folder: RunFolder) -> dict[str, Tensor]:
    """What a run has learnt so far, with the buffers that a state_dict leaves out."""
    record = folder.record()
    if record.status == "finished":
        buffers = folder.path / BUFFERS
        found = tensors.load(folder.weights_file).tensors
        return found | tensors.load(buffers).tensors if buffers.exists() else found
    if not (state := load(folder)):
        raise InputError(f"{record.id} is {record.status}, and has saved no weights")
    step = state["progress"]["step"]
    warn(f"{record.id} is {record.status}: using its checkpoint at step {step}.")
    return weights_in(state)


def weights_in(state: State) -> dict[str, Tensor]:
    best = state.get("early_stop", {}).get("weights")
    weights = state["model"] | state["modules"]["buffers"]
    for saved in state["callbacks"]["states"]:
        weights |= saved["state"].get("scored_weights", {})
    return dict(best or weights)


def read(path: Path) -> State:
    found, values, number = tensors.load(path)
    if "progress" not in values:
        raise InputError(f"{path} is damaged: it holds no position in the data")
    state: State = _from_format_1(found, values) if number == 1 else unpack(found, values)
    return state


def _from_format_1(found: Mapping[str, Tensor], values: State) -> State:
    def section(name: str) -> State:
        start = f"{name}/"
        return {key.removeprefix(start): t for key, t in found.items() if key.startswith(start)}

    progress, optimizer = values["progress"], values["optimizer"] or {"values": {}, "on_cpu": []}
    bests = progress.pop("best")
    ranks = {key.partition("/")[0] for key in section("random")}
    return {
        "model": section("model"),
        "modules": {"buffers": section("buffers"), "in_eval_mode": [], "frozen": []},
        "optimizer": section("optimizer") | optimizer["values"] | {"on_cpu": optimizer["on_cpu"]},
        "loss": {},
        "scaler": section("scaler"),
        "early_stop": {
            "best": bests.get("early_stop"),
            "weights": section("best"),
            "epoch": progress.pop("best_epoch"),
            "metrics": progress.pop("best_metrics"),
        },
        "plateau": {"best": bests.get("plateau"), "reductions": values["reductions"]},
        "progress": progress,
        "random": {rank: section(f"random/{rank}") for rank in ranks},
        "callbacks": {"states": []},
        "conditions": values["conditions"],
    }
