"""The bytes of a safetensors file, moved with no second copy of the tensors in memory.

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
    """The bytes in row-major order, from any device and layout. Each piece overwrites the last."""
    # One buffer for all: glibc is slow to reuse the aligned blocks that torch frees.
    buffer = memoryview(bytearray(min(tensor.nbytes, _PIECE_BYTES)))
    for part in _parts(tensor.detach()):
        torch.frombuffer(buffer, dtype=part.dtype, count=part.numel()).view(part.shape).copy_(part)
        yield buffer[: part.nbytes]


def _parts(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.nbytes > _PIECE_BYTES:
        for part in tensor.chunk(2) if len(tensor) > 1 else tensor.unbind():
            yield from _parts(part)
    elif tensor.nbytes:
        yield tensor


def check(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.dtype not in _TYPE_NAMES:
            kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
            raise InputError(f"cannot save {name}: a safetensors file cannot hold {kind}")


def layout(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """What the file starts with, and where in the file each tensor starts."""
    check(tensors)
    entries: dict[str, Any] = {}
    end = 0
    # The widest types come first, so that each tensor is aligned for a reader that maps the file.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        span = end, (end := end + tensor.nbytes)
        dtype = _TYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise InputError("cannot save over 100 MB of state that is not tensors: use tensors")
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + each["data_offsets"][0] for name, each in entries.items()}


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. A damaged file raises ValueError."""
    with path.open("rb") as file:
        try:
            # This checks the header against the file. For "pt" it would reserve the file's size.
            with safetensors.safe_open(path, "numpy"):
                length = int.from_bytes(file.read(8), "little")
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error
        entries = json.loads(file.read(length))
        metadata = entries.pop("__metadata__", None) or {}
        tensors = {}
        for name, entry in sorted(entries.items()):
            if entry["dtype"] not in _TYPES:
                raise ValueError(f"{name} has the type {entry['dtype']}")
            tensor = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="cpu")
            tensors[name] = tensor
            file.seek(8 + length + entry["data_offsets"][0])
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) < tensor.nbytes:
                raise ValueError("it ends early")
    return tensors, metadata
