"""The IDX file format. Imports no array library, so it can run before torch is loaded."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import gpurun
from gpurun_builtin.common import files

MAX_BYTES = 8 * files.GIB
_MAX_DIMENSIONS = 8
_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class Header:
    dtype: str
    """In NumPy's notation."""
    shape: tuple[int, ...]

    @property
    def offset(self) -> int:
        return 4 + 4 * len(self.shape)

    @property
    def file_bytes(self) -> int:
        return self.offset + math.prod(self.shape) * int(self.dtype[-1])


def load(path: Path, max_bytes: int = MAX_BYTES) -> tuple[Header, bytearray]:
    """The header and the whole unpacked file. Never unpacks much more than the header declares."""
    content = bytearray()
    header = None
    for chunk in files.chunks(path):
        content += chunk
        if header is None and len(content) >= 4 + 4 * _MAX_DIMENSIONS:
            header = _parse_header(path, content, max_bytes)
        if header and len(content) > header.file_bytes:
            break
    header = header or _parse_header(path, content, max_bytes)
    if len(content) != header.file_bytes:
        found = f"only {len(content):,}" if len(content) < header.file_bytes else "more"
        raise gpurun.InputError(
            f"{path} is cut short or corrupt: its header declares {header.file_bytes:,} bytes, "
            f"and it holds {found}."
        )
    return header, content


def _parse_header(path: Path, start: bytearray, max_bytes: int) -> Header:
    if len(start) < 8:
        raise gpurun.InputError(f"{path} is cut short: it holds only {len(start)} bytes.")
    zero, code, dimensions = struct.unpack_from(">HBB", start)
    if zero or code not in _DTYPES or not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise gpurun.InputError(f"{path} is not an IDX file: it starts with {bytes(start[:8])!r}.")
    if len(start) < 4 + 4 * dimensions:
        raise gpurun.InputError(f"{path} is cut short inside its header.")
    header = Header(_DTYPES[code], struct.unpack_from(f">{dimensions}I", start, 4))
    if 0 in header.shape:
        raise gpurun.InputError(f"{path} is empty: its shape is {header.shape}.")
    if header.file_bytes > max_bytes:
        raise gpurun.InputError(
            f"{path} declares the shape {header.shape}, which is {header.file_bytes:,} bytes. "
            f"The limit is {max_bytes:,}."
        )
    return header
