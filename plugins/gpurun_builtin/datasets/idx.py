"""The IDX file format, and the user's own IDX files as a data set.

Importing this loads no array library, so that MNIST can be read while torch is being imported.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import gpurun
from gpurun_builtin.common import files
from gpurun_builtin.datasets.options import IdxOptions

MAX_BYTES = 8 * files.GIB
_MAX_DIMENSIONS = 8
_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class Header:
    """What an IDX file says of its array."""

    dtype: str
    """In NumPy's notation."""
    shape: tuple[int, ...]

    @property
    def offset(self) -> int:
        """The byte at which the values start."""
        return _header_bytes(len(self.shape))

    @property
    def file_bytes(self) -> int:
        value_bytes = int(self.dtype[-1])
        return self.offset + math.prod(self.shape) * value_bytes


def build(options: IdxOptions, context: gpurun.Context) -> gpurun.Data:
    """Builds the data set from two IDX files, or from four."""
    import numpy as np

    from gpurun_builtin.datasets import arrays

    def load_array(path: Path) -> arrays.Named:
        header, content = load(path)
        values = np.frombuffer(content, header.dtype, offset=header.offset)
        return arrays.Named(str(path), values.reshape(header.shape))

    if (options.test_inputs is None) != (options.test_targets is None):
        raise gpurun.InputError(
            "Set both dataset.test_inputs and dataset.test_targets, or neither."
        )
    splits = {"train": (load_array(options.train_inputs), load_array(options.train_targets))}
    if options.test_inputs and options.test_targets:
        splits["test"] = (load_array(options.test_inputs), load_array(options.test_targets))
    return arrays.to_data(splits, options, context)


def load(path: Path, max_bytes: int = MAX_BYTES) -> tuple[Header, bytearray]:
    """Returns the header and the whole unpacked file.

    It never unpacks much more than the header declares.
    """
    content = bytearray()
    header = None
    for chunk in files.chunks(path):
        content += chunk
        if header is None and len(content) >= _header_bytes(_MAX_DIMENSIONS):
            header = _parse_header(path, content, max_bytes)
        if header and len(content) > header.file_bytes:
            break
    if header is None:
        header = _parse_header(path, content, max_bytes)
    if len(content) == header.file_bytes:
        return header, content

    found = "more"
    if len(content) < header.file_bytes:
        found = f"only {len(content):,}"
    raise gpurun.InputError(
        f"{path} is cut short or corrupt: its header declares {header.file_bytes:,} bytes, "
        f"and it holds {found}."
    )


def _header_bytes(dimensions: int) -> int:
    return 4 + 4 * dimensions


def _parse_header(path: Path, start: bytearray, max_bytes: int) -> Header:
    if len(start) < _header_bytes(1):
        raise gpurun.InputError(f"{path} is cut short: it holds only {len(start)} bytes.")
    zero, type_code, dimensions = struct.unpack_from(">HBB", start)
    if zero != 0 or type_code not in _DTYPES or not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise gpurun.InputError(f"{path} is not an IDX file: it starts with {bytes(start[:8])!r}.")
    if len(start) < _header_bytes(dimensions):
        raise gpurun.InputError(f"{path} is cut short inside its header.")
    shape = struct.unpack_from(f">{dimensions}I", start, 4)
    if 0 in shape:
        raise gpurun.InputError(f"{path} is empty: its shape is {shape}.")
    header = Header(_DTYPES[type_code], shape)
    if header.file_bytes > max_bytes:
        raise gpurun.InputError(
            f"{path} declares the shape {shape}, which is {header.file_bytes:,} bytes. "
            f"The limit is {max_bytes:,}."
        )
    return header
