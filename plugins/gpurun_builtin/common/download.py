"""Downloads one file from its mirrors, and puts it in place only once it has been checked."""

import contextlib
import http.client
import socket
import sys
import time
import urllib.error
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import filelock
from torch.hub import download_url_to_file

import gpurun
from gpurun_builtin.common import files

ATTEMPTS = 3
PAUSE_SECONDS = 1.0
SILENCE_SECONDS = 20.0
_Loaded = TypeVar("_Loaded")


def download(urls: Sequence[str], path: Path, load: Callable[[Path], _Loaded]) -> _Loaded:
    """Fetch `path` from the first URL whose content `load` accepts, and return what it loaded."""
    with downloading_to(path.parent):
        if path.is_file():  # Another process got it while this one waited.
            with contextlib.suppress(gpurun.InputError):
                return load(path)
        failures: dict[str, str] = {}
        worth_trying = list(urls)
        for attempt in range(ATTEMPTS):
            for url in list(worth_trying):
                time.sleep(attempt * PAUSE_SECONDS)
                print(f"Downloading {url}", file=sys.stderr)
                try:
                    with files.replacing(path) as partial:
                        download_url_to_file(url, str(partial), progress=sys.stderr.isatty())
                        print(f"  {partial.stat().st_size:,} bytes", file=sys.stderr)
                        return load(partial)
                except (gpurun.InputError, OSError, ValueError, http.client.HTTPException) as error:
                    failures[url] = str(error).replace(str(partial), "the file")
                    if isinstance(error, urllib.error.HTTPError):
                        error.close()
                        if error.code < 500 and error.code not in (408, 429):
                            worth_trying.remove(url)
        raise gpurun.RunError(
            "Tried:" + "".join(f"\n{url}: {why}" for url, why in failures.items())
        )


@contextlib.contextmanager
def downloading_to(folder: Path) -> Iterator[None]:
    """Makes other downloads to the folder wait, and sets the time-out that torch's calls lack."""
    lock = filelock.FileLock(folder / ".download.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            print(f"Waiting for another download to {folder}", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        raise gpurun.RunError(
            f"{folder} can't be written to ({error.strerror}). "
            "Set GPURUN_DATA_DIR to a folder that can."
        ) from error
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(timeout)
        lock.release()
