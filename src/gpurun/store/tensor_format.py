"""Lays out and reads a safetensors file, with no second copy of the tensors in memory.

The library's `save_file` needs all tensors on the host at once, contiguous and unshared, and in
0.5 copies them again. In 0.8 it writes a private file under a random name, which a kill leaves
behind. Its `get_tensor` maps the file, so that tensors which outlive the file cost twice its size.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from gpurun.contract.errors import InputError

_PIECE_BYTES = 4 << 20
_LENGTH_BYTES = 8  # the file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the library reads no more
_TYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Yields a tensor's bytes in row-major order, from any device and layout.

    Each piece overwrites the one before it.
    """
    # One buffer for all: glibc is slow to reuse the aligned blocks that torch frees.
    buffer = memoryview(bytearray(min(tensor.nbytes, _PIECE_BYTES)))
    for part in _parts(tensor.detach()):
        flat = torch.frombuffer(buffer, dtype=part.dtype, count=part.numel())
        flat.view(part.shape).copy_(part)
        yield buffer[: part.nbytes]


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    """Halves a tensor along its first dimensions until each part fits in a piece."""
    if not tensor.nbytes:
        return
    if tensor.nbytes <= _PIECE_BYTES:
        yield tensor
    elif len(tensor) == 1:
        yield from _parts(tensor[0])
    else:
        for half in tensor.chunk(2):
            yield from _parts(half)


def can_hold(tensor: Tensor) -> bool:
    has_values = not (tensor.is_meta or tensor.is_nested)
    return has_values and tensor.layout == torch.strided and tensor.dtype in _TYPE_NAMES


def check(tensors: Mapping[str, Tensor]) -> None:
    """Refuses a tensor whose layout or type the format cannot hold."""
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            raise InputError(f"cannot save {name}: a safetensors file cannot hold {tensor.layout}")
        if tensor.dtype not in _TYPE_NAMES:
            raise InputError(f"cannot save {name}: a safetensors file cannot hold {tensor.dtype}")


def layout(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Returns the file's header, and the offset in the file at which each tensor starts."""
    check(tensors)
    entries: dict[str, Any] = {}
    end = 0
    # The widest types come first, so that each tensor is aligned for a reader that maps the file.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start = end
        end = start + tensor.nbytes
        dtype = _TYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise InputError("cannot save over 100 MB of state that is not tensors: use tensors")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    offsets = {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    return header, offsets


def shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Reads the shapes of a file's tensors from its header. A damaged file has none."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except (OSError, safetensors.SafetensorError):
        return {}


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Reads a file's tensors and its metadata. A damaged file raises ValueError."""
    with path.open("rb") as file:
        try:
            # This checks the header against the file. For "pt" it would reserve the file's size.
            with safetensors.safe_open(path, "numpy"):
                length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error
        entries = json.loads(file.read(length))
        metadata = entries.pop("__metadata__", None) or {}
        tensors = {}
        for name, entry in sorted(entries.items()):
            if entry["dtype"] not in _TYPES:
                raise ValueError(f"{name} has the type {entry['dtype']}")
            tensor = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="cpu")
            tensor_bytes = tensor.view(-1).view(torch.uint8).numpy().data
            file.seek(_LENGTH_BYTES + length + entry["data_offsets"][0])
            if file.readinto(tensor_bytes) < tensor.nbytes:
                raise ValueError("it ends early")
            tensors[name] = tensor
    return tensors, metadata
