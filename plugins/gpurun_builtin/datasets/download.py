"""Downloading one file safely: locked, bounded, and in place only once it has been checked."""

import contextlib
import http.client
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import filelock

import gpurun
from gpurun_builtin.datasets import files

ATTEMPTS = 3
PAUSE_SECONDS = 1.0
SILENCE_SECONDS = 20.0
DEADLINE_SECONDS = 1800.0
_Loaded = TypeVar("_Loaded")


def download(
    urls: Sequence[str], path: Path, *, load: Callable[[Path], _Loaded], max_bytes: int
) -> _Loaded:
    """Fetch `path` from the first URL whose content `load` accepts, and return what it loaded."""
    with locked(path):
        if path.is_file():  # Another process got it while this one waited.
            with contextlib.suppress(gpurun.InputError):
                return load(path)
        failures: dict[str, str] = {}
        hopeless: set[str] = set()
        for attempt in range(ATTEMPTS):
            for url in urls:
                if url in hopeless:
                    continue
                time.sleep(attempt * PAUSE_SECONDS)
                try:
                    with files.replacing(path) as partial:
                        _fetch(url, partial, max_bytes)
                        return load(partial)
                except gpurun.InputError as error:
                    failures[url] = str(error).replace(str(partial), "the file")
                except (OSError, ValueError, http.client.HTTPException) as error:
                    failures[url] = str(error)
                    if isinstance(error, urllib.error.HTTPError):
                        error.close()
                        if error.code < 500 and error.code not in (408, 429):
                            hopeless.add(url)
        raise gpurun.RunError(
            "Tried:" + "".join(f"\n{url}: {why}" for url, why in failures.items())
        )


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from downloading `path` at the same time."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            print(f"Waiting for another download of {path.name}", file=sys.stderr)
            lock.acquire()
    except OSError as error:
        raise gpurun.RunError(
            f"{path.parent} can't be written to ({error.strerror}). "
            "Set GPURUN_DATA_DIR to a folder that can."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _fetch(url: str, path: Path, max_bytes: int) -> None:
    print(f"Downloading {url}", file=sys.stderr)
    deadline = time.monotonic() + DEADLINE_SECONDS
    with (
        urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response,
        path.open("wb") as file,
        _progress(response.length) as show,
    ):
        while chunk := response.read1(2**16):
            file.write(chunk)
            show(file.tell())
            if file.tell() > max_bytes:
                raise gpurun.InputError(f"the file is larger than {max_bytes:,} bytes.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"not done after {DEADLINE_SECONDS:.0f} s")


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None]]:
    if sys.stderr.isatty():
        from rich import console, progress

        with progress.Progress(
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
        ) as bar:
            task = bar.add_task("", total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    shown = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() - shown > 5:
            shown = time.monotonic()
            print(f"  {done:,} of {f'{total:,}' if total else '?'} bytes", file=sys.stderr)

    yield show
