"""Reading files that may be gzipped, and writing files whole or not at all."""

import contextlib
import gzip
import tempfile
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import gpurun

GIB = 2**30
IMAGE_SUFFIXES = (
    *(".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm"),
    *(".png", ".ppm", ".tif", ".tiff", ".webp"),
)
# Large, because a thread that reads while torch is being imported waits for the GIL after each.
_CHUNK_BYTES = 4 * 2**20


def chunks(path: Path) -> Iterator[bytes]:
    """Yields the file's content in pieces of bounded size, unpacked if it is gzipped."""
    require_file(path)
    try:
        with _open(path) as file:
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise gpurun.InputError(f"{path} is cut short or corrupt ({error}).") from error
    except OSError as error:
        raise gpurun.InputError(f"{path} can't be read: {error.strerror}.") from error


def _open(path: Path) -> BufferedIOBase:
    """Opens the file through gzip if gzip accepts its header, whatever its name is."""
    try:
        with gzip.open(path) as file:
            file.peek(1)
    except gzip.BadGzipFile:
        return path.open("rb")
    return gzip.open(path)


def require_file(path: Path) -> None:
    """Checks that the path is a regular file. A pipe or a device could block for ever."""
    try:
        if path.is_file():
            return
        if path.exists():
            raise gpurun.InputError(f"{path} is not a file.")
        neighbours = [other.name for other in path.parent.glob(f"*{path.suffix}")]
    except (OSError, ValueError) as error:
        raise gpurun.InputError(f"{path} can't be read: {error}.") from error
    message = f"{path} does not exist."
    if neighbours:
        message += f" {gpurun.suggest(path.name, neighbours)}"
    raise gpurun.InputError(message)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which becomes `path` only if the block succeeds.

    The core's own writer is private, and a built-in uses only what any plugin can.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        partial = Path(folder, path.name)
        yield partial
        partial.replace(path)
