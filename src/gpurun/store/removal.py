"""Removes runs and sweeps, or their checkpoints: `plan` checks everything, and `carry_out` deletes.

What is deleted is found by listing the run's folder, never by a path in a record, and no link is
followed.
"""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from gpurun.contract import spelling
from gpurun.contract.errors import InputError, RunError, some_of
from gpurun.contract.messages import note
from gpurun.store import catalog, contents, files, hints, ids, locks, needs, saving
from gpurun.store.folder import CHECKPOINT_FILES, RECORD, SET_ASIDE, RunFolder
from gpurun.store.records import RunOrSweep, RunRecord, SweepRecord
from gpurun.usercode.moving import stored_record

_SHORTEST_PREFIX = 3


class Item(NamedTuple):
    """What goes of one run or sweep."""

    folder: Path
    description: str
    paths: tuple[Path, ...]
    """The folder itself, or its checkpoints' files."""
    bytes: int


def plan(root: Path, references: Sequence[str], checkpoints: bool) -> list[Item]:
    """Returns what would be removed, or raises the reason for which nothing may be."""
    if not references:
        raise InputError("name the runs to remove")
    named = dict.fromkeys(_find(root, reference) for reference in references)
    # A trial goes with its sweep.
    folders = [folder for folder in named if folder.parent not in named]
    plan_one = _plan_checkpoints if checkpoints else _plan_whole
    try:
        items = [plan_one(folder, root) for folder in folders]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    _refuse_needed(items, root)
    return items


# Which folder is meant, and is it gpurun's?


def _find(root: Path, reference: str) -> Path:
    """Finds a run as other commands do, but not through a link or by a likely accident."""
    folder = Path(reference)
    if not (catalog.is_half_removed(folder) and folder.is_dir()):
        folder = catalog.locate(root, reference)
        _refuse_loose_prefix(root, reference, folder)
    if contents.is_link(folder.lstat()):
        raise InputError(
            f"{folder} is a link to {folder.resolve()}, and is not followed. "
            "Name that folder to remove the run, or delete the link yourself."
        )
    return folder.resolve()


def _refuse_loose_prefix(root: Path, reference: str, folder: Path) -> None:
    """Refuses to take "exp1", which may just have been removed, for the start of "exp10"."""
    if reference == "last" or folder in (root / reference, Path(reference)):
        return
    if catalog.is_sweep(folder.parent):
        folder = folder.parent
        reference = reference.rpartition(".")[0]
    name = folder.name
    is_random = catalog.is_generated(name) and not (folder / ids.CLAIM).exists()
    is_safe = is_random and len(reference) >= _SHORTEST_PREFIX
    if not (is_safe or reference in (name, "last")):
        raise InputError(f"there is no run {reference!r}. To remove {name}, give its whole id.")


def _read_own(folder: Path, root: Path) -> RunOrSweep | None:
    """Reads the record of a folder that gpurun has made. A damaged run gives None."""
    is_in_runs = folder.parent == root.resolve()
    try:
        record = catalog.read(folder)
    except files.NewerFormat:
        raise
    except InputError as error:
        if not (is_in_runs and contents.looks_like_a_run(folder)):
            error.add_line("It may be no run's folder, so it stays. Delete it yourself.")
            raise
        _refuse_foreign_files(folder)
        return None
    if not contents.looks_like_a_run(folder):
        raise InputError(f"{folder} has a copy of a record, but is no run's folder. It stays.")
    has_its_name = stored_record(folder).get("id") == folder.name
    if not (has_its_name and (is_in_runs or catalog.is_generated(folder.name))):
        _refuse_foreign_files(folder)
    return record


def _refuse_foreign_files(folder: Path) -> None:
    """Refuses a folder, such as a project, that a run's files may only have been copied into."""
    foreign = contents.foreign_names(folder)
    if foreign:
        raise InputError(
            f"{folder} may be more than a run: it also holds {some_of(foreign)}. "
            "Move that out first, or delete the folder yourself."
        )


def _refuse_running(folder: Path, record: RunOrSweep | None) -> None:
    """Refuses a running run, and a sweep with a running trial, whoever has started that."""
    advice = "Wait for it, or stop it first."
    if locks.is_held(folder) or (record and record.status == "running"):
        raise InputError(f"{folder.name} is running. {advice}")
    running = [path.name for path in contents.subfolders(folder) if locks.is_held(path)]
    if isinstance(record, SweepRecord):
        running += [trial.id for trial in record.trials if trial.status == "running"]
    if running:
        raise InputError(f"{folder.name} has a running trial, {running[0]}. {advice}")
    if (folder / locks.FILE).is_symlink():
        raise InputError(f"{folder / locks.FILE} is a link, which a lock cannot be. Delete it.")


def _refuse_read_only(folder: Path) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{folder} is read-only for you, so nothing in it can be removed.")


# A whole run or sweep


def _plan_whole(folder: Path, root: Path) -> Item:
    for place, name in ((root, "the runs folder"), (Path.cwd(), "the folder that you are in")):
        if place.resolve().is_relative_to(folder):
            raise InputError(f"{folder} is or holds {name}, so it stays.")
    description = "half removed"
    if not catalog.is_half_removed(folder):
        record = _read_own(folder, root)
        _refuse_trial(folder)
        _refuse_running(folder, record)
        description = _describe(record)
        foreign = _foreign_paths(folder)
        if foreign:
            description += f", with files that gpurun did not write: {some_of(foreign)}"
    _refuse_read_only(folder.parent)
    size = 0
    for path, status in contents.walk(folder):
        if contents.is_folder(status):
            _check_subfolder(path, folder)
        else:
            size += status.st_size
    return Item(folder, description, paths=(folder,), bytes=size)


def _describe(record: RunOrSweep | None) -> str:
    if not record:
        return "damaged"
    description = record.status
    if isinstance(record, SweepRecord):
        description += f" sweep of {len(record.trials):,}"
    if record.tags:
        description += f", tagged {some_of(record.tags)}"
    return description


def _foreign_paths(folder: Path) -> list[str]:
    """Lists what others have put in a run's folder, or in a sweep's and its trials'."""
    paths = contents.foreign_names(folder)
    for trial in filter(contents.is_trial, contents.subfolders(folder)):
        paths += [f"{trial.name}/{name}" for name in contents.foreign_names(trial)]
    return paths


def _refuse_trial(folder: Path) -> None:
    """Refuses one trial, since its sweep's ranking and tables count every seed."""
    if contents.is_trial(folder):
        raise InputError(
            f"{folder.name} is a trial, and its sweep's results count it. Remove the sweep, "
            f"{folder.parent.name}, or free the trial's room with {spelling.switch('checkpoints')}."
        )


def _check_subfolder(path: Path, folder: Path) -> None:
    """Refuses what lies in a run's folder and is not the run's: a mounted disk, or another run."""
    _refuse_read_only(path)
    if os.path.ismount(path):
        raise InputError(f"a disk is mounted at {path}. Unmount it first.")
    may_hold_trials = catalog.is_sweep(folder) or catalog.is_half_removed(folder)
    is_a_trial = may_hold_trials and path.parent in (folder, folder / SET_ASIDE)
    if path != folder and not is_a_trial and contents.has_stored_experiment(path):
        raise InputError(f"{folder.name} holds another run, {path}. Move or remove that first.")


# Checkpoints


def _plan_checkpoints(folder: Path, root: Path) -> Item:
    record = _read_own(folder, root) or catalog.read(folder)
    _refuse_running(folder, record)
    if isinstance(record, RunRecord):
        if record.status != "finished":
            raise InputError(
                f"{record.id} is {record.status}, so its checkpoint is all that it has learnt. "
                f"Remove the whole run, or finish it. {hints.how_to_resume(record)}"
            )
        finished = [folder]
        description = "checkpoints"
    else:
        trials = catalog.listing(folder)[0]
        own = set(contents.subfolders(folder))
        finished = [Path(trial.path) for trial in trials if trial.status == "finished"]
        finished = [path for path in finished if path in own]
        description = f"checkpoints of its finished trials, {len(finished):,} of {len(trials):,}"
    paths: list[Path] = []
    for each in finished:
        paths += _spare_files(each)
    return Item(folder, description, tuple(paths), sum(path.lstat().st_size for path in paths))


def _spare_files(folder: Path) -> list[Path]:
    """Returns the files that a finished run needs only in order to train on."""
    names = [f"{name}{ending}" for name in CHECKPOINT_FILES for ending in ("", ".partial")]
    paths = [folder / name for name in names]
    paths = [path for path in paths if path.is_symlink() or path.is_file()]
    if paths:
        _refuse_read_only(folder)
        _check_final_weights(RunFolder(folder))
    return paths


def _check_final_weights(folder: RunFolder) -> None:
    """Reads the final weights, since the checkpoint may be the only whole copy."""
    # Here, since it imports torch.
    from gpurun.store import checkpoints

    try:
        checkpoints.learnt(folder)
    except InputError as error:
        error.add_line(f"So the checkpoint of {folder.path.name} stays.")
        raise


# What other runs need


def _refuse_needed(items: Sequence[Item], root: Path) -> None:
    """Refuses what a run that stays still reads, and notes the runs that only started from it."""
    going = {path: item for item in items for path in item.paths}

    def item_with(path: Path) -> Item | None:
        return next((going[each] for each in (path, *path.parents) if each in going), None)

    roots = {root.resolve()} | {_runs_folder_of(item.folder) for item in items}
    started_from: dict[Path, list[str]] = {}
    for need in needs.find(sorted(roots)):
        item = item_with(need.path)
        reader = need.reader
        if not item or item_with(Path(reader.path).resolve()):
            continue
        is_a_trial = catalog.is_sweep(Path(reader.path).parent)
        if not need.is_past:
            advice = "Remove its sweep too" if is_a_trial else "Remove that too"
            if need.key == "start_from":
                advice += ", or let it finish first"
            raise InputError(
                f"{reader.id} ({reader.status}) needs {need.path}, by its {need.key}. {advice}."
            )
        if not is_a_trial:
            started_from.setdefault(item.folder, []).append(reader.id)
    for folder, readers in started_from.items():
        note(
            f"{some_of(sorted(set(readers)))} started from {folder.name}, and will still work, "
            "but can no longer be run again from the start."
        )


def _runs_folder_of(folder: Path) -> Path:
    if catalog.is_sweep(folder.parent):
        return folder.parent.parent
    return folder.parent


# Deleting


def carry_out(items: Sequence[Item]) -> None:
    """Deletes what `plan` gave.

    Each folder is first renamed, so that a removal that is cut short leaves nothing like a run.
    """
    renamed = []
    for item in items:
        if item.paths == (item.folder,):
            renamed.append(_take_out_of_use(item.folder))
        else:
            _remove_checkpoints(item.paths)
    for folder in renamed:
        advice = f"The rest is in {folder}. To finish: {hints.command('rm', folder)}"
        with _removing(folder, advice):
            # It follows neither links nor junctions.
            shutil.rmtree(folder)


@contextmanager
def _removing(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot remove {error.filename or path}: {error.strerror or error}"
        raise RunError(f"{problem}. {advice}") from error


def _take_out_of_use(folder: Path) -> Path:
    if catalog.is_half_removed(folder):
        return folder
    renamed = folder.with_name(f"{catalog.HALF_REMOVED}{secrets.token_hex(4)}-{folder.name[:40]}")
    lock = locks.acquire(folder)
    try:
        if os.name == "nt":
            # Windows renames no folder with an open file in it, so it refuses a running run itself.
            lock.release()
        with _removing(folder, "It is still whole."):
            saving.with_retries(lambda: folder.rename(renamed))
    finally:
        lock.release()
    # Or it would look whole to someone who renames it back.
    with suppress(OSError):
        for each in (renamed, *contents.subfolders(renamed)):
            for name in (catalog.SWEEP_FILE, RECORD):
                (each / name).unlink(missing_ok=True)
    return renamed


def _remove_checkpoints(paths: Sequence[Path]) -> None:
    by_folder: dict[Path, list[Path]] = {}
    for path in paths:
        by_folder.setdefault(path.parent, []).append(path)
    for folder, own_paths in by_folder.items():
        lock = locks.acquire(folder)
        try:
            if RunFolder(folder).record().status != "finished":
                raise InputError(f"{folder.name} has trained on meanwhile, so its checkpoint stays")
            for path in own_paths:
                saving.remove(path)
        finally:
            lock.release()
