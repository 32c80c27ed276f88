"""Tensors on disk: safetensors with a checksum, never a pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.store import files, saving


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    values: dict[str, Any]
    format: int


def sha256(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Of the names, types, shapes and values, whatever the device and the memory layout."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        digest.update(f"{name}:{tensor.dtype}:{tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save(
    path: Path,
    tensors: Mapping[str, Tensor],
    values: Mapping[str, Any] | None = None,
    keep_old_as: Path | None = None,
) -> str:
    """Returns the checksum. Only a checkpoint has `values`."""
    # safetensors refuses tensors that share memory or are not contiguous.
    own: dict[str, Tensor] = {}
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        seen.add(storage.data_ptr())
        own[name] = tensor.clone() if shared else tensor
    text = json.dumps(values) if values else ""
    checksum = sha256(own, text)
    number = files.CHECKPOINT_FORMAT if values else files.FORMAT
    about = {"format": "pt", "gpurun_format": str(number), "sha256": checksum, "values": text}
    with saving.replacing(path, keep_old_as) as partial:
        partial.write_bytes(safetensors.torch.save(own, about))
    return checksum


def load(path: Path) -> TensorFile:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = file.metadata() or {}
            if number := about.get("gpurun_format"):
                files.check_format(int(number), path, files.CHECKPOINT_FORMAT)
            # Cloned, so that nothing keeps the file mapped when it is replaced.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        text = about.get("values", "") if number else ""
        if number and about.get("sha256") != sha256(tensors, text):
            raise ValueError("its checksum does not hold")
        return TensorFile(tensors, json.loads(text or "{}"), int(number or 0))
    except (safetensors.SafetensorError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}") from error


def load_weights(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a state_dict that torch.save wrote."""
    if path.suffix.lower() == ".safetensors":
        return load(path).tensors
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        weights = error
    if not isinstance(weights, dict) or not all(isinstance(v, Tensor) for v in weights.values()):
        raise InputError(
            f"{path} holds no plain weights. Give a .safetensors file, or one written by "
            "torch.save(model.state_dict(), FILE)."
        )
    return weights
