"""Makes, finds and lists runs and sweeps."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpurun.config.layers import flatten, leaving_out
from gpurun.config.source import Override, Source
from gpurun.contract import spelling
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.store import locks, migrations
from gpurun.store.folder import RunFolder, read_record
from gpurun.store.records import ENDED, Json, RunOrSweep, RunRecord, SweepRecord, Trial

SWEEP_FILE = "sweep.json"
HALF_REMOVED = ".removing-"
"""Starts the name of a folder that `rm` is deleting."""


def runs_dir(given: str | os.PathLike[str] | None = None) -> Path:
    """Returns the runs folder: the one given, or else GPURUN_RUNS_DIR, or else ./runs."""
    folder = given or os.environ.get("GPURUN_RUNS_DIR") or "runs"
    return Path(folder).expanduser().absolute()


def create(root: Path, name: str) -> Path:
    """Makes a new, empty run folder. Its name starts at random, so a few letters pick it out."""
    with making_a_folder_in(root):
        while True:
            folder = root / f"{secrets.token_hex(3)}-{slug(name)}"
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder


def slug(name: str) -> str:
    """Returns an experiment's name as its runs' ids end with it."""
    # Under a locale other than UTF-8, a file's name cannot have every letter.
    encoding = sys.getfilesystemencoding()
    name = name.encode(encoding, "replace").decode(encoding)
    return re.sub(r"[^\w-]+", "-", name)[:40].strip("-") or "run"


@contextmanager
def making_a_folder_in(root: Path) -> Iterator[None]:
    """Makes the runs folder, and explains a failure to make a run's folder inside the block."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"cannot make a run folder in {root}: {error.strerror}. "
            f"Choose another with {spelling.option('runs_dir')} or GPURUN_RUNS_DIR."
        ) from error


def is_generated(run_id: str) -> bool:
    """Whether an id starts with the random letters that `create` gives it."""
    return bool(re.match(r"[0-9a-f]{6}-", run_id))


def is_half_removed(folder: Path) -> bool:
    return bool(re.match(re.escape(HALF_REMOVED) + r"[0-9a-f]{8}-", folder.name))


def half_removed_in(root: Path) -> list[Path]:
    """Returns what is left of runs whose removal was cut short."""
    return sorted(filter(is_half_removed, root.glob(f"{HALF_REMOVED}*")))


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP_FILE).exists()


def trial_folder(sweep: Path, number: int) -> Path:
    return sweep / f"{sweep.name}.{number}"


def find_trial(sweep: Path, number: int) -> Path:
    """Returns a trial's folder, which keeps its old name when the sweep's folder is renamed."""
    usual = trial_folder(sweep, number)
    if usual.exists():
        return usual
    return next(sweep.glob(f"*.{number}"), usual)


def read_sweep(folder: Path) -> SweepRecord:
    return read_record(folder / SWEEP_FILE, SweepRecord)


def read(folder: Path) -> RunOrSweep:
    """Reads the record of a run or of a sweep as it is now, in order to show it."""
    if not is_sweep(folder):
        return RunFolder(folder).latest()
    record = read_sweep(folder)
    if record.status == "running":
        with suppress(OSError):
            since_saved = time.time() - (folder / SWEEP_FILE).stat().st_mtime
            record.seconds.total = round(record.seconds.total + max(0.0, since_saved), 3)
    if record.status in ("running", "interrupted"):
        for trial in record.trials:
            _bring_up_to_date(trial, folder)
    return record


def _bring_up_to_date(trial: Trial, sweep: Path) -> None:
    """Reads a trial's own folder, since its sweep hears of it only when its job ends."""
    folder = sweep / trial.id
    if trial.status in ENDED or folder.parent != sweep or not holds_record(folder):
        return
    # A damaged trial is reported when the sweep is resumed.
    with suppress(InputError):
        run = RunFolder(folder).latest()
        trial.update_from(run)
        if run.status == "running":
            trial.steps = run.steps
            trial.progress = run.progress


def is_running(record: RunOrSweep) -> bool:
    """Whether any process works on what `read` gave. A trial may outlive its sweep's process."""
    if record.status == "running":
        return True
    trials = record.trials if isinstance(record, SweepRecord) else []
    # A resume has the lock for seconds before it writes the record.
    return any(trial.status == "running" for trial in trials) or locks.is_held(Path(record.path))


def holds_record(folder: Path) -> bool:
    """Whether it is the folder of a run or a sweep, and `rm` has not begun on it."""
    if is_half_removed(folder) or is_half_removed(folder.parent):
        return False
    try:
        return RunFolder(folder).exists() or is_sweep(folder)
    except (OSError, ValueError):
        return False


def _is_a_run(folder: Path) -> bool:
    """Whether the folder holds a record, or a history whose record is lost."""
    return holds_record(folder) or os.path.exists(RunFolder(folder).history_file)  # noqa: PTH110


def _folders(root: Path) -> list[Path]:
    try:
        return [
            folder for folder in root.iterdir() if _is_a_run(folder) and not is_half_removed(folder)
        ]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot list the runs in {root}: {error.strerror}") from error


def listing(root: Path) -> tuple[list[RunOrSweep], list[str]]:
    """Returns the records, oldest first, and the reason for each folder that was left out."""
    records = []
    problems = []
    for folder in _folders(root):
        try:
            records.append(read(folder))
        except InputError as error:
            problems.append(str(error))
    return sorted(records, key=lambda record: record.created), problems


def find(root: Path, reference: str) -> Path:
    """Returns the folder that an id, a unique prefix of one, a path or `last` stands for."""
    folder = locate(root, reference)
    if folder in (root / reference, Path(reference)):
        return folder.resolve()
    return folder


def locate(root: Path, reference: str) -> Path:
    """Finds a folder as `find` does, and leaves its path as it is, even if that is a link's."""
    if not reference:
        raise InputError("RUN is empty. Give an id, a folder, or `last`.")
    if reference == "last":
        return _find_last(root)
    for folder in (root / reference, Path(reference)):
        if holds_record(folder):
            return folder
    sweep, _, number = reference.rpartition(".")
    if sweep and re.fullmatch(r"[0-9]{1,9}", number):
        trial = find_trial(find(root, sweep), int(number))
        if holds_record(trial):
            return trial
    return _find_by_prefix(root, reference)


def find_run(root: Path, reference: str) -> RunFolder:
    """Finds a run as `find` does, and refuses a sweep."""
    folder = find(root, reference)
    if not is_sweep(folder):
        return RunFolder(folder)
    groups = read_sweep(folder).groups
    if groups and groups[0].run:
        advice = f"the best is {groups[0].run}"
    else:
        command = spelling.either(shell="`gpurun runs --trials`", python="gpurun.runs(trials=True)")
        advice = f"{command} lists them"
    raise InputError(f"{folder.name} is a sweep. Name one of its trials: {advice}.")


def _find_last(root: Path) -> Path:
    records, problems = listing(root)
    for problem in problems:
        warn(f"`last` passes over a run that may be the latest: {problem}")
    if not records:
        command = spelling.either(shell="`gpurun exp FILE`", python="gpurun.run")
        raise InputError(f"there are no runs in {root}. {command} makes one.")
    return Path(records[-1].path)


def _find_by_prefix(root: Path, reference: str) -> Path:
    names = [folder.name for folder in _folders(root)]
    matches = sorted(name for name in names if name.startswith(reference))
    if len(matches) > 1:
        raise InputError(f"{reference!r} fits several runs: {', '.join(matches[:10])}")
    if matches:
        return root / matches[0]
    if names:
        # The user may have given the experiment's name, with which its runs' ids end.
        of_that_name = [name for name in names if name.endswith(f"-{reference}")]
        advice = suggest(reference, of_that_name or names)
    else:
        advice = "That folder has none."
    raise InputError(f"there is no run {reference!r} in {root}. {advice}")


def settings_of(record: RunOrSweep) -> Json:
    """Returns a run's experiment, or a sweep's with all the values of its varied keys."""
    if isinstance(record, RunRecord):
        return record.experiment
    if not record.plan:
        return {}
    grids = []
    for grid in migrations.upgrade_plan(record.plan)["grids"]:
        stored = grid["source"]
        overrides = tuple(
            Override(each["key"], each["value"], folder="") for each in stored["overrides"]
        )
        grids.append((Source("", "", stored["document"], overrides), grid["space"]))
    return sweep_choices(grids)


def sweep_choices(grids: Iterable[tuple[Source, Json]]) -> Json:
    """Returns a sweep's experiment by dotted key, with a list of all that a varied key may be.

    Each grid is a source and the keys that it varies.
    """
    found: dict[str, list[Any]] = {}
    for source, varied in grids:
        fixed = leaving_out(flatten(source.merged()), "sweep", *varied)
        for key, value in (fixed | varied).items():
            if value not in found.setdefault(key, []):
                found[key].append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in found.items()}
