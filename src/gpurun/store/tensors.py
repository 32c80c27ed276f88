"""Saves and loads tensors as safetensors with a checksum, never as a pickle."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.store import files, saving, tensor_format

_CHECKSUM_PLACEHOLDER = "?" * 64
"""Holds the checksum's place in the header, which is written last."""


class TensorFile(NamedTuple):
    """What a safetensors file holds."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]
    """The part of a checkpoint that is not tensors."""
    format: int
    """0 for a file that gpurun did not write."""


def sha256(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Hashes the names, types, shapes and values, whatever the device and the memory layout."""
    return _digest(tensors, text, on_piece=lambda name, piece: None)


def _digest(
    tensors: Mapping[str, Tensor], text: str, on_piece: Callable[[str, memoryview], object]
) -> str:
    """Hashes the tensors, and hands each piece on, so that saving fetches it only once."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}".encode())
        for piece in tensor_format.pieces(tensor):
            digest.update(piece)
            on_piece(name, piece)
    return digest.hexdigest()


def save(
    path: Path,
    tensors: Mapping[str, Tensor],
    values: Mapping[str, Any] | None = None,
    keep_old_as: Path | None = None,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Writes the tensors, and returns their checksum.

    `values` are a packed state's rest. `labels` go into the header's metadata as they are.
    """
    if values:
        text = json.dumps(values)
        format_number = files.CHECKPOINT_FORMAT
    else:
        text = ""
        format_number = files.FORMAT
    metadata = {
        "format": "pt",
        "gpurun_format": str(format_number),
        "sha256": _CHECKSUM_PLACEHOLDER,
        "values": text,
        **(labels or {}),
    }
    header, offsets = tensor_format.layout(tensors, metadata)
    with saving.replacing(path, keep_old_as) as partial, saving.open_in_place(partial) as file:

        def write_piece(name: str, piece: memoryview) -> None:
            file.seek(offsets[name])
            offsets[name] += file.write(piece)

        checksum = _digest(tensors, text, on_piece=write_piece)
        file.truncate(max(offsets.values(), default=len(header)))
        file.seek(0)
        file.write(header.replace(_CHECKSUM_PLACEHOLDER.encode(), checksum.encode(), 1))
    return checksum


def load(path: Path) -> TensorFile:
    """Reads a safetensors file, and verifies its checksum if gpurun wrote it.

    A failed allocation is not reported as damage, for which a checkpoint would be dropped.
    """
    try:
        tensors, metadata = tensor_format.read(path)
        if not metadata.get("gpurun_format"):
            return TensorFile(tensors, values={}, format=0)
        format_number = int(metadata["gpurun_format"])
        files.check_format(format_number, path, newest=files.CHECKPOINT_FORMAT)
        text = metadata.get("values", "")
        if metadata.get("sha256") != sha256(tensors, text):
            tensors.clear()  # The traceback would hold them while the checkpoint before is read.
            raise ValueError("its checksum does not hold")
        return TensorFile(tensors, values=json.loads(text or "{}"), format=format_number)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}") from error


def load_weights(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or a state_dict that torch.save wrote."""
    if path.suffix.lower() == ".safetensors":
        return load(path).tensors
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        weights = None
    if isinstance(weights, dict) and all(isinstance(each, Tensor) for each in weights.values()):
        return weights
    raise InputError(
        f"{path} holds no plain weights. Give a .safetensors file, or one written by "
        "torch.save(model.state_dict(), FILE)."
    )
