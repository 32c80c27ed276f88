"""Downloads one file from its mirrors, and puts it in place only once it has been checked."""

import contextlib
import http.client
import socket
import sys
import urllib.error
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, TypeVar

import filelock
from torch.hub import download_url_to_file

import gpurun

RETRIES = 2
SILENCE_SECONDS = 20.0
_Loaded = TypeVar("_Loaded")


def download(urls: Sequence[str], path: Path, load: Callable[[Path], _Loaded]) -> _Loaded:
    """Fetches `path` from the first URL whose content `load` accepts, and returns what it loaded.

    `load` raises an InputError to refuse a file. It stands in for pooch's hash, which is that of
    the archive: mirrors pack the same content into different archives.
    """
    import pooch.core

    with downloading_to(path.parent):
        if path.is_file():  # Another process got it while this one waited.
            with contextlib.suppress(gpurun.InputError):
                return load(path)
        mirrors = _Mirrors(urls, load)
        logger = pooch.get_logger()
        was_disabled = logger.disabled
        logger.disabled = True
        try:
            # Not Pooch.fetch: without a hash, it would keep a wrong file that is at `path`.
            pooch.core.stream_download(
                urls[0], path, known_hash=None, downloader=mirrors, retry_if_failed=RETRIES
            )
        except (OSError, ValueError) as error:
            raise gpurun.RunError(str(error)) from error
        finally:
            logger.disabled = was_disabled
        return mirrors.loaded


class _Mirrors(Generic[_Loaded]):
    """A downloader for pooch that tries each mirror once a call.

    torch makes the request, since it trusts the system's certificates, draws a progress bar
    without tqdm, and leaves a file that other users may read.
    """

    loaded: _Loaded

    def __init__(self, urls: Sequence[str], load: Callable[[Path], _Loaded]) -> None:
        self._urls = list(urls)
        self._load = load
        self._failures: dict[str, str] = {}

    def __call__(self, first_url: str, partial: str, registry: object) -> None:
        for url in list(self._urls):
            print(f"Downloading {url}", file=sys.stderr)
            try:
                download_url_to_file(url, partial, progress=sys.stderr.isatty())
                print(f"  {Path(partial).stat().st_size:,} bytes", file=sys.stderr)
                self.loaded = self._load(Path(partial))
                return
            except (gpurun.InputError, OSError, ValueError, http.client.HTTPException) as error:
                self._failures[url] = str(error).replace(partial, "the file")
                if isinstance(error, urllib.error.HTTPError):
                    error.close()
                    if error.code < 500 and error.code not in (408, 429):
                        self._urls.remove(url)  # It would give the same answer again.

        report = "Tried:" + "".join(f"\n{url}: {why}" for url, why in self._failures.items())
        if self._urls:
            raise ValueError(report)  # pooch retries after a ValueError.
        raise gpurun.RunError(report)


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
    earlier_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SILENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(earlier_timeout)
        lock.release()
