"""Reading files that may be gzipped, and writing files whole or not at all."""

import contextlib
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import gpurun

GIB = 2**30
# Large, because a thread that reads while torch is being imported waits for the GIL after each.
_CHUNK_BYTES = 4 * 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def chunks(path: Path) -> Iterator[bytes]:
    """The file's content in pieces of bounded size, unpacked if it is gzipped."""
    require_file(path)
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_GZIP_MAGIC):
                yield from _unpack(file)
            else:
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
    except (zlib.error, EOFError) as error:
        raise gpurun.InputError(f"{path} is cut short or corrupt ({error}).") from error
    except OSError as error:
        raise gpurun.InputError(f"{path} can't be read: {error.strerror}.") from error


def _unpack(file: BinaryIO) -> Iterator[bytes]:
    # Not gzip.open, whose small reads take the GIL so often that importing torch beside them
    # lasts a tenth longer.
    packed = file.read(_CHUNK_BYTES)
    while packed:  # A gzip file may hold several members.
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            packed = packed or file.read(_CHUNK_BYTES)
            piece = member.decompress(packed, _CHUNK_BYTES)
            if not piece and not packed:
                raise EOFError("the gzip stream ends early")
            packed = member.unconsumed_tail
            yield piece
        packed = (member.unused_data or file.read(_CHUNK_BYTES)).lstrip(b"\0")


def require_file(path: Path) -> None:
    """Refuse folders, and pipes and devices, which could block for ever."""
    try:
        if path.is_file():
            return
        if path.exists():
            raise gpurun.InputError(f"{path} is not a file.")
        neighbours = [other.name for other in path.parent.glob(f"*{path.suffix}")]
    except (OSError, ValueError) as error:
        raise gpurun.InputError(f"{path} can't be read: {error}.") from error
    hint = f" {gpurun.suggest(path.name, neighbours)}" if neighbours else ""
    raise gpurun.InputError(f"{path} does not exist.{hint}")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block succeeds.

    The core's own writer is private, and a built-in uses only what any plugin can.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
