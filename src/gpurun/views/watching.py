"""Follows running runs and sweeps by reading their folders: on a screen, or in plain lines."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TextIO

from gpurun.contract import messages
from gpurun.contract.errors import InputError, Interrupted
from gpurun.store import catalog, locks
from gpurun.store.records import ENDED, Metrics, RunOrSweep, SweepRecord, Trial
from gpurun.views import listing, runs, text

_LOOK_EVERY_SECONDS = 1.0
_PLAIN_LINE_EVERY_SECONDS = 10.0
_BAR_WIDTH = 20
_INDENT = "  "


def watch(root: Path, references: Sequence[str], stream: TextIO) -> list[RunOrSweep]:
    """Shows the runs, or else all that are running, until they have ended. Returns the records."""
    if references:
        folders = dict.fromkeys(catalog.find(root, reference) for reference in references)
        records = [catalog.read(folder) for folder in folders]
    else:
        records = list(filter(catalog.is_running, listing.records_in(root, trials=False)))
    if not records:
        messages.note(f"Nothing is running in {root}.")
        return []
    is_a_screen = stream.isatty() and os.environ.get("TERM") != "dumb"
    display = _screen if is_a_screen else _plain_lines
    try:
        with display(stream) as show:
            show(records)
            while any(map(catalog.is_running, records)):
                time.sleep(_LOOK_EVERY_SECONDS)
                records = [each for each in map(_read_again, records) if each]
                show(records)
    except KeyboardInterrupt:
        raise Interrupted("Stopped watching. The runs go on.") from None
    return records


def _read_again(record: RunOrSweep) -> RunOrSweep | None:
    """Reads a record anew, or returns None if its run has gone. A shared disk may fail once."""
    folder = Path(record.path)
    try:
        # The first reading has given the warnings.
        with messages.Inbox():
            return catalog.read(folder)
    except InputError as error:
        if locks.is_held(folder):
            return record
        messages.warn(f"no longer watching {record.id}: {error}")
        return None


# What there is to say


class _Entry(NamedTuple):
    """A run, a sweep, or running trials of one setting."""

    name: str
    status: str
    share_done: float | None = None
    position: str = ""
    metrics: Mapping[str, float | None] = {}
    trials: Sequence["_Entry"] = ()
    settings: Sequence[str] = ()
    """A trial's, each as key=value."""

    @property
    def full_name(self) -> str:
        return ", ".join([*self.settings, self.name])


def _entry_of(record: RunOrSweep) -> _Entry:
    if isinstance(record, SweepRecord):
        return _sweep_entry(record)
    if record.progress:
        share = runs.share_done(record.steps, record.progress)
        position = runs.position(record.steps, record.progress)
        metrics = {"loss": record.progress.loss} | record.metrics
        return _Entry(record.id, record.status, share, position, metrics)
    if record.status == "running":
        return _Entry(record.id, record.status)
    position = f"{record.steps:,} steps in {text.duration(record.seconds.total)}"
    if record.error:
        position += f": {record.error.splitlines()[0]}"
    return _Entry(record.id, record.status, None, position, record.metrics)


def _sweep_entry(record: SweepRecord) -> _Entry:
    total = max(1, len(record.trials), _budgeted_trials(record))
    ended = sum(trial.status in ENDED for trial in record.trials)
    failed = sum(trial.status == "failed" for trial in record.trials)
    running = [trial for trial in record.trials if trial.status == "running"]
    position = f"{ended:,}/{total:,} trials ended"
    if failed:
        position += f" ({failed:,} failed)"
    if running:
        position += f", {len(running):,} running"
    share = None
    if record.status == "running":
        share = (ended + sum(map(_share_done, running))) / total
    if share:
        seconds_left = record.seconds.total * (1 - share) / share
        position += f", about {text.duration(round(seconds_left))} left"
    best: Metrics = {}
    if record.status == "finished" and record.best:
        best = {f"best mean {record.metric}": record.best.mean}
    return _Entry(record.id, record.status, share, position, best, _trial_entries(record))


def _budgeted_trials(record: SweepRecord) -> int:
    """Returns how many trials a search will have. Its record lists only those chosen so far."""
    match record.plan:
        case {"budget": int(budget), "grids": [{"seeds": int(seeds)}]}:
            return budget * seeds
    return 0


def _share_done(trial: Trial) -> float:
    if not trial.progress:
        return 0.0
    return min(1.0, (trial.steps or 0) / max(1, trial.progress.total_steps))


def _trial_entries(record: SweepRecord) -> list[_Entry]:
    """Returns an entry for each running trial, and one for a setting's stacked seeds."""
    together: dict[str, list[Trial]] = {}
    for trial in record.trials:
        if trial.status == "running":
            key = text.value(trial.settings) if trial.engine == "stacked" else trial.id
            together.setdefault(key, []).append(trial)
    return [
        _trials_entry(trials, trials[0].metric or record.metric) for trials in together.values()
    ]


def _trials_entry(trials: Sequence[Trial], metric: str) -> _Entry:
    """Sums up trials that run together. It shows no test metric, which one might choose by."""
    first = trials[0]
    seeds = f"seed {first.seed}"
    if len(trials) > 1:
        seeds = f"mean of {len(trials):,} seeds"
    settings = [text.settings({key: value}) for key, value in first.settings.items()]
    if not first.progress:
        return _Entry(seeds, "running", settings=settings)
    paces = [trial.progress for trial in trials if trial.progress]
    metrics = {"loss": _mean([pace.loss for pace in paces])}
    if metric in first.metrics:
        metrics[metric] = _mean([trial.metrics.get(metric) for trial in trials])
    steps = first.steps or 0
    share = runs.share_done(steps, first.progress)
    position = runs.position(steps, first.progress)
    return _Entry(seeds, "running", share, position, metrics, settings=settings)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return fmean(known)


def _scores(entry: _Entry) -> list[str]:
    return [f"{name} {text.number(value)}" for name, value in entry.metrics.items()]


def _details(entry: _Entry) -> str:
    return "; ".join(filter(None, [entry.position, ", ".join(_scores(entry))])) or "starting"


def running_trials(record: SweepRecord) -> list[str]:
    """Returns a line for each of a sweep's running trials, or for each stack of them."""
    return [f"{entry.full_name}: {_details(entry)}" for entry in _trial_entries(record)]


# Plain lines

Show = Callable[[Sequence[RunOrSweep]], None]


@contextmanager
def _plain_lines(stream: TextIO) -> Iterator[Show]:
    """Prints a run's lines when its status changes, and now and then while it runs."""
    printed: dict[str, tuple[object, float]] = {}

    def show(records: Sequence[RunOrSweep]) -> None:
        for record in records:
            is_running = catalog.is_running(record)
            state = (record.status, is_running)
            printed_state, printed_at = printed.get(record.path, (None, 0.0))
            is_due = time.monotonic() - printed_at >= _PLAIN_LINE_EVERY_SECONDS
            if state != printed_state or (is_due and is_running):
                printed[record.path] = (state, time.monotonic())
                print(_as_plain_lines(record), file=stream, flush=True)

    yield show


def _as_plain_lines(record: RunOrSweep) -> str:
    entry = _entry_of(record)
    lines = [f"{entry.name} {entry.status}: {_details(entry)}"]
    if isinstance(record, SweepRecord):
        lines += [_INDENT + line for line in running_trials(record)]
    return "\n".join(map(_on_one_line, lines))


def _on_one_line(line: str) -> str:
    return text.printable(line).replace("\n", "\\n")


# A screen


@contextmanager
def _screen(stream: TextIO) -> Iterator[Show]:
    """Draws the runs in place, and leaves the last picture standing."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(file=stream), auto_refresh=False) as live:

        def show(records: Sequence[RunOrSweep]) -> None:
            width, height = shutil.get_terminal_size()
            live.update(Text("\n".join(frame(records, width, height - 1))), refresh=True)

        yield show


def frame(records: Sequence[RunOrSweep], width: int, height: int) -> list[str]:
    """Lays the runs out within a screen. Where they don't fit, each gets fewer lines."""
    entries = [_entry_of(record) for record in records]
    blocks = [_block(entry, width) for entry in entries]
    most = min(height, max(map(len, blocks), default=1))
    while most > 1 and sum(min(len(block), most) for block in blocks) > height:
        most -= 1
    lines: list[str] = []
    for block in blocks:
        lines += _first_lines(block, most)
    return _first_lines(lines, height)


def _first_lines(lines: Sequence[str], count: int) -> list[str]:
    """Returns at most so many lines. From three on, the last tells of those that are left out."""
    if len(lines) <= count or count < 3:
        return list(lines[:count])
    return [*lines[: count - 1], f"{_INDENT}... {len(lines) - count + 1:,} more lines"]


def _block(entry: _Entry, width: int, indent: str = "") -> list[str]:
    """Returns an entry's lines: its name with a bar, its position, its metrics and its trials."""
    state = entry.status
    if entry.share_done is not None:
        filled = int(entry.share_done * _BAR_WIDTH)
        bar = "#" * filled + "-" * (_BAR_WIDTH - filled)
        state = f"{bar} {int(entry.share_done * 100):3}%"
    room = width - len(state) - 2
    inner = indent + _INDENT
    name = entry.full_name
    settings_lines = []
    if len(indent + name) > room:
        name = entry.name
        settings_lines = _flowed(entry.settings, inner, width)
    lines = [_fitted(f"{_fitted(indent + name, room, pad=True)}  {state}", width), *settings_lines]
    if entry.position:
        lines.append(_fitted(inner + entry.position, width))
    lines += _flowed(_scores(entry), inner, width)
    for trial in entry.trials:
        lines += _block(trial, width, inner)
    return lines


def _fitted(line: str, width: int, pad: bool = False) -> str:
    """Cuts the middle out of a line that is too wide, since names differ most at their ends."""
    from rich.cells import cell_len, set_cell_size

    line = _on_one_line(line)
    width = max(width, 5)
    if cell_len(line) > width:
        start = set_cell_size(line, (width - 3) // 2)
        end = set_cell_size(line[::-1], width - 3 - cell_len(start))[::-1]
        return f"{start}...{end}"
    if pad:
        return set_cell_size(line, width)
    return line


def _flowed(pieces: Sequence[str], indent: str, width: int) -> list[str]:
    """Puts as many pieces on each line as fit."""
    from rich.cells import cell_len

    lines: list[str] = []
    for piece in map(_on_one_line, pieces):
        if lines and cell_len(f"{lines[-1]}  {piece}") <= width:
            lines[-1] += f"  {piece}"
        else:
            lines.append(_fitted(indent + piece, width))
    return lines
