"""Writes a run's record, history and checkpoints, and shows its progress."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from gpurun.callbacks.dispatch import CallbackFailed, Rebuilt
from gpurun.checks.code_edits import note_the_end
from gpurun.checks.first_evaluation import check_saving
from gpurun.contract.errors import Error
from gpurun.model.building import has_given_weights
from gpurun.model.state import loose_buffers
from gpurun.optim.progress import Diverged
from gpurun.process.context import Observer
from gpurun.process.explain import explain
from gpurun.process.signals import Stop
from gpurun.runner import summaries, worst_rows
from gpurun.runner.baseline import baseline
from gpurun.runner.trackers import Trackers
from gpurun.store import catalog, checkpoints, locks, media, saving, tensors
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, MemoryUse, Metrics, RunRecord, Seconds, is_by_steps
from gpurun.training.loop import Event, evaluate, final_weights
from gpurun.training.training import Training


class Recorder:
    """A context manager: entering starts the run, and an exception marks it as failed.

    Every rank has one, and only the leader's writes.
    """

    def __init__(
        self, training: Training, folder: RunFolder, record: RunRecord, began: float
    ) -> None:
        """`began` is when this process began to set the run up, by `time.perf_counter`."""
        self.training, self.folder, self.record = training, folder, record
        self.stop_signal = 0
        self._ranks, self._clock = training.runtime.ranks, training.runtime.device.clock
        self._writes = self._ranks.leads
        self._observer = training.runtime.context.observer if self._writes else Observer()
        self._seconds, setup = record.seconds.as_json(), self._clock() - began
        self._seconds["setup"] += setup
        self._seconds["total"] += setup
        trackers = training.experiment.trackers if self._writes else ()
        with training.inbox:
            self._trackers = Trackers(trackers, training.runtime.generators)
        self._cleanup = ExitStack()
        self._timed_since: float | None = None
        self._sharing = 1
        self._save_at = 0.0
        self._is_stepping = False

    @classmethod
    def create(
        cls, training: Training, origin: Json, began: float, path: Path | None = None
    ) -> Self:
        """For a new run, in `path` or else in a new folder among the runs."""
        runtime = training.runtime
        if runtime.ranks.leads and not path:
            path = catalog.create(runtime.context.runs_dir, training.experiment.name)
        folder = RunFolder(runtime.ranks.gather(path or Path())[0])
        place = {"id": folder.path.name, "path": str(folder.path)}
        record = RunRecord.model_validate(summaries.new_record(training).as_json() | origin | place)
        recorder = cls(training, folder, record, began)
        with ExitStack() as cleanup:
            if runtime.ranks.leads:
                cleanup.callback(locks.acquire(folder.path).release)
                folder.write_files({**training.origin.code.files, **training.files})
                folder.write_experiment(record.experiment)
                folder.write_part("data", summaries.data_part(training))
            recorder._cleanup = cleanup.pop_all()
        return recorder

    def __enter__(self) -> Self:
        with self.training.inbox, ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.training.inbox, self._cleanup:
            self.training.batch_source.close()
            self._observer.ended()
            if self.training.profiler:
                self.training.profiler.write_trace(self.folder.path)
            if isinstance(error, Exception | SystemExit):
                explained = self.fail(error)
                explained.add_line(f"The run so far is in {self.folder.path}")
                raise explained from explained.__cause__

    def _start(self) -> None:
        training = self.training
        self._update("running")
        self._observer.started(
            self.record, training.total_steps, training.timetable.epochs, training.losses.latest
        )
        self._write_record()
        self._trackers.call("start", self.record.as_json())
        training.start()
        self._write_logged(training.progress.step, training.callbacks.run.epoch, {})
        is_fresh = training.total_steps and not training.progress.step
        if is_fresh and has_given_weights(training.experiment):
            # From here on, resuming no longer needs the weights that it started from.
            self.save()
        self._is_stepping = True
        self.start_clock()

    def start_clock(self, sharing: int = 1) -> None:
        """Counts time as training's, and toward the next save. `sharing` runs step together."""
        self._timed_since, self._sharing = self._clock(), sharing
        self._save_at = time.monotonic() + self.training.experiment.train.checkpoint_every_seconds

    def stop_clock(self, clock: Callable[[], float] | None = None) -> None:
        if self._timed_since is not None:
            seconds = ((clock or self._clock)() - self._timed_since) / self._sharing
            training_seconds = max(0.0, seconds - self.training.evaluate_seconds)
            self._seconds["train"] += training_seconds
            self._seconds["total"] += training_seconds + self.training.evaluate_seconds
            self._timed_since = None

    @contextmanager
    def heeding(self, stop: Stop) -> Iterator[None]:
        """After a stop request, data that fails to come ends the run as interrupted."""
        source = self.training.batch_source
        if self._ranks.size == 1:
            source.stop = stop
        try:
            yield
        except Exception as error:
            is_whole = self._is_whole_after(explained := explain(error))
            if not (source.stop.signal_number and is_whole) or isinstance(
                explained, CallbackFailed
            ):
                raise
            self.stop_signal = stop.signal_number

    def observe(self, event: Event, stop: Stop) -> None:
        """Logs the step and saves when due. All ranks come to the same `stop_signal`."""
        self.log(event)
        if event.step == 1 and self.training.experiment.may_have_odd_state:
            check_saving(self.training.learner)
        self.stop_signal, is_due = self._ranks.largest(
            stop.signal_number, time.monotonic() >= self._save_at
        )
        if is_due and not (self.stop_signal or self.training.is_done):
            self.save()
            self.start_clock()

    def log(self, event: Event) -> None:
        run = self.training.callbacks.run
        metrics = event.metrics
        if metrics or run.logged_scalars or run.logged_media:
            metrics = self._write_logged(*event)
        self._observer.stepped(event.step, event.epoch, metrics if event.metrics else {})
        self.training.callbacks.raise_failure()

    def _write_logged(self, step: int, epoch: int, metrics: Metrics) -> Metrics:
        """Stores the metrics with what the callbacks have logged, and returns the numbers."""
        scalars, items = self.training.callbacks.run.take_logged()
        metrics = metrics | scalars
        self._take_notes()
        if self._writes and metrics:
            self.folder.append_history(step, epoch, metrics)
            self._trackers.call("log", step, {k: v for k, v in metrics.items() if v is not None})
        if self._writes and items:
            media.write(self.folder, step, items)
            for name, item in items:
                method = "log_text" if isinstance(item, str) else "log_images"
                self._trackers.call(method, step, name, item)
        return metrics

    def close(self) -> RunRecord:
        """Finishes the run, or saves it as interrupted if it has steps left."""
        if not self.training.is_done:
            self.save("interrupted")
            self._note_live_code()
            return self.record
        self.stop_clock()
        training, began = self.training, time.perf_counter()
        if training.total_steps:
            self._checkpoint()
        self._is_stepping = False
        if not training.total_steps:
            self.log(Event(0, 0, evaluate(training)))
        with final_weights(training) as kept:
            if kept:
                self.record.best_epoch = kept[0]
                self.record.best_step = kept[1] if is_by_steps(self.record.experiment) else None
            if self._writes:
                self._write_results()
        self._write_logged(training.progress.step, training.callbacks.run.epoch, {})
        training.callbacks.raise_failure()
        self._note_live_code()
        if self._writes:
            saving.remove(self.folder.path / checkpoints.PREVIOUS)
        self._write_status("finished", began)
        return self.record

    def _note_live_code(self) -> None:
        if self._writes:
            note_the_end(self.folder, self.training.experiment, self.training.learner.model)

    def _write_results(self) -> None:
        training, record = self.training, self.record
        weights = training.learner.model.state_dict()
        record.weights_sha256 = tensors.save(self.folder.weights_file, weights)
        if buffers := loose_buffers(training.learner.model):
            tensors.save(self.folder.path / checkpoints.BUFFERS, buffers)
        record.predictions = summaries.truth_table(training)
        record.baseline = baseline(training)
        if part := worst_rows.evaluation_part(training):
            self.folder.write_part("evaluation", part)

    def save(self, status: str = "running") -> None:
        self.stop_clock()
        began = time.perf_counter()
        # A resume takes the recorded engine, which must be the one for the next step.
        self.training.engine.notice_changes()
        self._checkpoint()
        self._write_status(status, began)

    def fail(self, cause: BaseException) -> Error:
        """Records the failure, if the disk still takes that, and returns it explained."""
        error, alone = explain(cause), self._ranks.size == 1
        self.stop_clock(time.perf_counter)
        # A queued kernel's fault surfaces in some later call, often under another name. Among
        # ranks the wait might never end.
        if alone and (fault := self.training.runtime.device.fault()):
            error = explain(fault)
        if is_whole := self._is_whole_after(error):
            advice = self._how_to_mend()
            if isinstance(error, CallbackFailed):
                self.training.progress.unscored, advice = (
                    None,
                    "`resume` does not repeat that call.",
                )
            with suppress(Exception):
                self._checkpoint()
                error.add_line(f"The run is saved. {advice}")
        self.record.error = str(error)
        with suppress(Error):
            self._write_status("failed", time.perf_counter())
        if is_whole:
            # torchrun ends every rank once one exits, so all wait until the leader has saved.
            self._ranks.gather(None)
        return error

    def _is_whole_after(self, error: Error) -> bool:
        """Any other failure may have left a step half done, or have reached only this rank."""
        training = self.training
        if not self._is_stepping or isinstance(error, Diverged | Rebuilt):
            return False
        is_between_steps = (
            training.progress.unscored is not None or training.batch_source.has_failed
        )
        return isinstance(error, CallbackFailed) or (is_between_steps and self._ranks.size == 1)

    def _how_to_mend(self) -> str:
        where = (
            ", if it is code in the run's copy in code/" if self.training.origin.code.files else ""
        )
        return f"`predict` and start_from can use it. To resume, first mend the cause{where}."

    def _checkpoint(self) -> None:
        state = self.training.state_dict() | {"conditions": summaries.conditions(self.training)}
        if self._writes:
            checkpoints.save(self.folder, state)

    def _write_status(self, status: str, began: float) -> None:
        self._seconds["total"] += time.perf_counter() - began
        self._update(status)
        self._write_record()
        if status != "running":
            self._trackers.call("finish", self.record.as_json())
            self._take_notes()

    def _update(self, status: str) -> None:
        training, progress, record = self.training, self.training.progress, self.record
        self._seconds["evaluate"] += training.evaluate_seconds
        training.evaluate_seconds = 0.0
        record.status, record.stopped_by = status, progress.stopped_by
        record.device, record.engine = training.runtime.device.describe(), training.engine.name
        record.threads, record.ranks = training.threads, self._ranks.size
        record.epochs = training.callbacks.run.finished_epochs
        record.steps, record.metrics = progress.step, progress.metrics
        record.seconds = Seconds(**{name: round(s, 4) for name, s in self._seconds.items()})
        record.profile = training.profiler.seconds if training.profiler else record.profile
        # After a fault, a device may refuse even this question.
        if status != "failed" and progress.step >= min(1, training.total_steps):
            memory = training.runtime.device.memory()
            peak = int(max(memory.peak_bytes, record.memory.peak_bytes))
            record.memory = MemoryUse(allocated_bytes=int(memory.allocated_bytes), peak_bytes=peak)

    def _take_notes(self) -> None:
        """Shows and records what the run's parts have had to say since the last call."""
        for message in self.training.inbox.take():
            self._observer.show(message)
            if message.text not in self.record.notes:
                self.record.notes.append(message.text)

    def _write_record(self) -> None:
        self._take_notes()
        if self._writes:
            self.folder.write_record(self.record)
