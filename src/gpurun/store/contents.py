"""Tells what gpurun has written in a folder from what others have put there. Follows no link."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from gpurun.config.source import STORED_MARK
from gpurun.store import catalog, locks
from gpurun.store.folder import RunFolder
from gpurun.usercode import copies

_JUNCTION_TAG = 0xA0000003
_OWN_NAMES = {
    *("run.json", "sweep.json", "experiment.toml", "metrics.jsonl", "data.json"),
    *("evaluation.json", "progress.json", "tags.json", "trace.json"),
    *("model.safetensors", "buffers.safetensors", "check.safetensors", "frozen.safetensors"),
    *("checkpoint.safetensors", "checkpoint.previous.safetensors"),
    *("lock", "tags.lock", ".claim", "files", "live", "logged", "set-aside"),
    # The built-in trackers' and executors'.
    *("mlflow.json", "wandb.json", "wandb", "tensorboard", "slurm"),
    # macOS writes it into any folder that is looked at.
    ".DS_Store",
}
"""What a run's or a sweep's folder may hold, apart from trials and copies of the code."""


def foreign_names(folder: Path) -> list[str]:
    """Names what lies in a run's or a sweep's folder, and is not gpurun's."""
    foreign = []
    for path in sorted(folder.iterdir()):
        is_own_folder = path.is_dir() and (is_trial(path) or copies.is_copy(path))
        if not is_own_folder and path.name.removesuffix(".partial") not in _OWN_NAMES:
            foreign.append(path.name)
    return foreign


def is_trial(path: Path) -> bool:
    """Whether it has a trial's name and place."""
    return catalog.is_sweep(path.parent) and bool(re.fullmatch(r".+\.\d+", path.name))


def looks_like_a_run(folder: Path) -> bool:
    """Whether it has an experiment that gpurun has stored. A sweep has such trials, or a lock."""
    if not catalog.is_sweep(folder):
        return has_stored_experiment(folder)
    return (folder / locks.FILE).exists() or any(map(has_stored_experiment, folder.iterdir()))


def has_stored_experiment(folder: Path) -> bool:
    path = RunFolder(folder).experiment_file
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return STORED_MARK.encode() in file.readline(100)


def is_link(status: os.stat_result) -> bool:
    """Whether an `lstat` is of a symbolic link, or of one of Windows' junctions."""
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION_TAG


def is_folder(status: os.stat_result) -> bool:
    """Whether an `lstat` is of a folder that is no link."""
    return stat.S_ISDIR(status.st_mode) and not is_link(status)


def subfolders(folder: Path) -> list[Path]:
    """Lists the folders in a folder, without links to any."""
    return sorted(path for path in folder.iterdir() if path.is_dir() and is_folder(path.lstat()))


def walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yields a path and all that is below it, each with its `lstat`."""
    status = path.lstat()
    yield path, status
    if is_folder(status):
        for child in path.iterdir():
            yield from walk(child)
