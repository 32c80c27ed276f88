"""A run as it goes, on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from gpurun.process.context import Observer
from gpurun.store.records import RunRecord, Trial, is_by_steps
from gpurun.views import runs, text

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECONDS = 0.2


class Terminal(Observer):
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: Progress | None = None
        self._first_step = self._total_steps = self._total_epochs = 0
        self._began = self._redraw_at = 0.0
        self._is_by_steps = self._has_bar = False
        self._after_start: tuple[int, float] | None = None
        self._latest: tuple[int, int] | None = None

    def _say(self, line: str) -> None:
        # A closed pipe or terminal must not cost the run.
        with suppress(OSError):
            if self._bar:
                self._bar.console.out(line, highlight=False)
            else:
                print(line, file=sys.stderr, flush=True)

    def note(self, message: str) -> None:
        if not self._quiet:
            self._say(text.wrapped(message, "  "))

    def warn(self, message: str) -> None:
        self._say(text.wrapped(f"Warning: {message}", "  "))

    def started(
        self,
        record: RunRecord,
        total_steps: int,
        total_epochs: int,
        loss: Callable[[], float | None],
    ) -> None:
        self._loss, self._is_by_steps = loss, is_by_steps(record.experiment)
        self._first_step, self._total_steps = record.steps, total_steps
        self._total_epochs, self._began = total_epochs, time.perf_counter()
        device = record.device
        rows = runs.row_counts(record)
        resumed = f", from step {record.steps:,}" if record.steps else ""
        self.note(f"{record.id} on {device.id} ({device.name}){resumed}")
        self.note(f"{record.parameters:,} parameters; rows: {rows}; engine: {record.engine}")
        self._has_bar = bool(total_steps) and not self._quiet and self._open_bar()

    def _open_bar(self) -> bool:
        if not sys.stderr.isatty():
            return False
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn

        self._bar = Progress(
            "{task.description}",
            BarColumn(None),
            TaskProgressColumn(),
            "{task.fields[pace]}",
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            expand=True,
        )
        self._task = self._bar.add_task("", total=self._total_steps, pace="")
        self._bar.start()
        return True

    def stepped(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        self._latest = step, epoch
        if step == self._first_step + 1:
            # It may have compiled, or run a frozen body, which says nothing of the steps to come.
            self._after_start = step, time.perf_counter()
        if metrics and not self._quiet:
            self._show(step, epoch, metrics)
        if self._has_bar and time.perf_counter() >= self._redraw_at:
            pace = self._pace(step)
            if (loss := self._loss()) is not None:
                pace = f"loss {text.number(loss)}, {pace}"
            self._draw(step, self._total_steps, self._title(step, epoch), pace)
            self._redraw_at = time.perf_counter() + _REDRAW_SECONDS

    def _draw(self, done: int, total: int, title: str, detail: str) -> None:
        assert self._bar
        with suppress(OSError):
            self._bar.update(
                self._task, completed=done, description=title, pace=detail, refresh=True
            )

    def _title(self, step: int, epoch: int) -> str:
        if self._total_epochs and not self._is_by_steps:
            return f"epoch {epoch}/{self._total_epochs}"
        return f"step {step}/{self._total_steps}" if self._total_steps else "scored"

    def _show(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        recent = {k[7:]: v for k, v in metrics.items() if k.startswith("recent_")}
        rest = scores_in(metrics)
        if any(name.startswith("train_") for name in rest) or (rest and not recent):
            self._say(text.metrics(self._title(step, epoch), rest))
        elif recent:
            pace = "" if self._bar else f"  {self._pace(step)}"
            self._say(text.metrics(f"  step {step}/{self._total_steps}", recent | rest) + pace)

    def _pace(self, step: int) -> str:
        first, began = self._first_step, self._began
        if self._after_start and step > self._after_start[0]:
            first, began = self._after_start
        rate = (step - first) / max(1e-9, time.perf_counter() - began)
        left = text.duration(round(max(0, self._total_steps - step) / rate))
        return (
            f"{rate:,.0f} steps/s, {left} left"
            if rate >= 10
            else f"{rate:.2g} steps/s, {left} left"
        )

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        self.note(f"{ended}/{total}  {trial_line(trials, metric)}")

    def ended(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
        self._bar, self._has_bar = None, False


def scores_in(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    return {k: v for k, v in metrics.items() if k.partition("_")[0] not in ("lr", "recent")}


def trial_line(trials: Sequence[Trial], metric: str) -> str:
    first = trials[0]
    if len(trials) > 1:
        counts = Counter(trial.status for trial in trials)
        result = ", ".join(f"{count} {status}" for status, count in counts.items())
    elif first.status == "finished":
        result = f"seed {first.seed}: {text.number(first.metrics.get(metric))}"
    else:
        result = f"seed {first.seed}: {first.status}"
    return "  ".join(filter(None, (text.settings(first.settings), result)))
