"""Shows a run as it goes, on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from gpurun.process.context import Observer
from gpurun.store.records import RunRecord, Trial, is_by_steps
from gpurun.views import runs, text

if TYPE_CHECKING:
    from rich.progress import Progress

_REDRAW_SECONDS = 0.2


class _Moment(NamedTuple):
    """When a step was reached."""

    step: int
    time: float


class Terminal(Observer):
    """Prints messages, metrics and a progress bar. With `quiet`, it prints only warnings."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._total_steps = 0
        self._total_epochs = 0
        self._is_by_steps = False
        self._start = _Moment(step=0, time=0.0)
        self._after_first_step: _Moment | None = None
        self._latest_step_and_epoch: tuple[int, int] | None = None
        self._bar: Progress | None = None
        self._has_bar = False
        self._redraw_at = 0.0

    def note(self, message: str) -> None:
        if not self._quiet:
            self._print(text.wrapped(message, indent="  "))

    def warn(self, message: str) -> None:
        self._print_warning(text.wrapped(f"Warning: {message}", indent="  "))

    def started(
        self,
        record: RunRecord,
        total_steps: int,
        total_epochs: int,
        loss: Callable[[], float | None],
    ) -> None:
        self._read_loss = loss
        self._is_by_steps = is_by_steps(record.experiment)
        self._total_steps = total_steps
        self._total_epochs = total_epochs
        self._start = _Moment(record.steps, time.perf_counter())
        heading = f"{record.id} on {record.device.id} ({record.device.name})"
        if record.steps:
            heading += f", from step {record.steps:,}"
        self.note(heading)
        rows = runs.row_counts(record)
        self.note(f"{record.parameters:,} parameters; rows: {rows}; engine: {record.engine}")
        self.note(runs.how_it_trains(record))
        self._has_bar = False
        if total_steps and not self._quiet:
            self._has_bar = self._open_bar()

    def stepped(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        self._latest_step_and_epoch = (step, epoch)
        if step == self._start.step + 1:
            # It may have compiled, or run a frozen body, which says nothing of the steps to come.
            self._after_first_step = _Moment(step, time.perf_counter())
        if metrics and not self._quiet:
            self._show_metrics(step, epoch, metrics)
        if self._has_bar and time.perf_counter() >= self._redraw_at:
            self._redraw(step, epoch)

    def trials_ended(self, trials: Sequence[Trial], ended: int, total: int, metric: str) -> None:
        self.note(f"{ended}/{total}  {trial_line(trials, metric)}")

    def ended(self) -> None:
        if self._bar:
            with suppress(OSError):
                self._bar.stop()
        self._bar = None
        self._has_bar = False

    def _print(self, line: str) -> None:
        # A closed pipe or terminal must not cost the run.
        with suppress(OSError):
            if self._bar:
                self._bar.console.out(line, highlight=False)
            else:
                print(line, file=sys.stderr, flush=True)

    def _print_warning(self, line: str) -> None:
        self._print(line)

    def _open_bar(self) -> bool:
        """Starts a progress bar if there is a terminal for it, and returns whether it did."""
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

    def _redraw(self, step: int, epoch: int) -> None:
        detail = self._pace(step)
        loss = self._read_loss()
        if loss is not None:
            detail = f"loss {text.number(loss)}, {detail}"
        title = self._title(step, epoch)
        self._draw_bar(done=step, total=self._total_steps, title=title, detail=detail)
        self._redraw_at = time.perf_counter() + _REDRAW_SECONDS

    def _draw_bar(self, *, done: int, total: int, title: str, detail: str) -> None:
        assert self._bar
        with suppress(OSError):
            self._bar.update(
                self._task, completed=done, description=title, pace=detail, refresh=True
            )

    def _title(self, step: int, epoch: int) -> str:
        if self._total_epochs and not self._is_by_steps:
            return f"epoch {epoch}/{self._total_epochs}"
        if self._total_steps:
            return f"step {step}/{self._total_steps}"
        return "scored"

    def _show_metrics(self, step: int, epoch: int, metrics: Mapping[str, float | None]) -> None:
        """Prints a line for an epoch or an evaluation, or an indented one for recent steps."""
        scores = scores_in(metrics)
        recent = {
            name.removeprefix("recent_"): value
            for name, value in metrics.items()
            if name.startswith("recent_")
        }
        has_train_scores = any(name.startswith("train_") for name in scores)
        if recent and not has_train_scores:
            line = text.metrics(f"  step {step}/{self._total_steps}", recent | scores)
            if not self._bar:
                line += f"  {self._pace(step)}"
            self._print(line)
        elif scores:
            self._print(text.metrics(self._title(step, epoch), scores))

    def _pace(self, step: int) -> str:
        """Returns the steps a second, and the time that is left at that rate."""
        since = self._start
        if self._after_first_step and step > self._after_first_step.step:
            since = self._after_first_step
        seconds = max(1e-9, time.perf_counter() - since.time)
        rate = (step - since.step) / seconds
        steps_left = max(0, self._total_steps - step)
        return text.pace(rate, steps_left / rate)


def scores_in(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    """Returns the metrics without the learning rates and the averages of recent steps."""
    return {
        name: value
        for name, value in metrics.items()
        if name.partition("_")[0] not in ("lr", "recent")
    }


def trial_line(trials: Sequence[Trial], metric: str) -> str:
    """Describes the outcome of one trial, or of several seeds of a setting that ran together."""
    first = trials[0]
    if len(trials) > 1:
        counts = Counter(trial.status for trial in trials)
        outcome = ", ".join(f"{count} {status}" for status, count in counts.items())
    elif first.status == "finished":
        outcome = f"seed {first.seed}: {text.number(first.metrics.get(first.metric or metric))}"
    else:
        outcome = f"seed {first.seed}: {first.status}"
    if first.settings:
        return f"{text.settings(first.settings)}  {outcome}"
    return outcome
