"""Writes a run's record, history and checkpoints, and shows its progress."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from gpurun.callbacks.dispatch import CallbackFailed, Rebuilt
from gpurun.checks.first_evaluation import check_saving
from gpurun.contract import secrets
from gpurun.contract.errors import Error
from gpurun.model.building import has_given_weights
from gpurun.model.state import extras_of, go_back_to, untrained_tensors
from gpurun.optim.progress import Diverged
from gpurun.process.context import Observer
from gpurun.process.explain import explain
from gpurun.process.signals import Stop
from gpurun.runner import divergence, summaries, worst_rows
from gpurun.runner.baseline import baseline
from gpurun.runner.timing import Stopwatch
from gpurun.runner.trackers import Trackers
from gpurun.store import catalog, checkpoints, frozen_weights, locks, media, saving
from gpurun.store import progress as progress_file
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, MemoryUse, Metrics, RunRecord, is_by_steps
from gpurun.training.loop import Event, evaluate, final_weights
from gpurun.training.training import Training
from gpurun.usercode import copies, trained_modules


class Recorder:
    """Keeps a run's folder up to date. Entering starts the run, and an exception fails it.

    Every rank has one, and only the leader's writes.
    """

    def __init__(
        self, training: Training, folder: RunFolder, record: RunRecord, began: float
    ) -> None:
        """Prepares to record a run in its folder.

        `began` is when this process began to set the run up, by `time.perf_counter`.
        """
        runtime = training.runtime
        self.training = training
        self.folder = folder
        self.record = record
        self.stop_signal = 0
        """The number of the signal that all ranks have agreed to stop for."""
        self._ranks = runtime.ranks
        self._writes = runtime.ranks.leads
        self._observer = runtime.context.observer if self._writes else Observer()
        self._cleanup = ExitStack()
        self._is_stepping = False
        self._frozen_digests: set[str] = set()
        """Of the tensors that the latest checkpoint refers to, and does not hold."""

        self._stopwatch = Stopwatch(training, record, began)
        self._save_at = 0.0
        self._progress_timer = progress_file.Timer()

        trackers = training.experiment.trackers if self._writes else ()
        with training.inbox:
            self.trackers = Trackers(trackers, runtime.context.silent_trackers)

    @classmethod
    def create(
        cls, training: Training, origin: Json, began: float, path: Path | None = None
    ) -> Self:
        """Makes a new run's folder and its recorder: at `path`, or else among the runs."""
        runtime = training.runtime
        if runtime.ranks.leads and not path:
            path = catalog.create(runtime.context.runs_dir, training.experiment.name)
        leaders_path = runtime.ranks.gather(path or Path())[0]
        folder = RunFolder(leaders_path)
        place = {"id": folder.path.name, "path": str(folder.path)}
        record = RunRecord.model_validate(summaries.new_record(training).as_json() | origin | place)
        recorder = cls(training, folder, record, began)
        with ExitStack() as cleanup:
            if runtime.ranks.leads:
                cleanup.callback(locks.acquire(folder.path).release)
                folder.write_files({**training.origin.code.files, **training.files})
                with training.inbox:
                    copies.warn_of_secrets(training.origin.code.files)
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
            self._remember_lent_model()
            if self.training.profiler:
                self.training.profiler.write_trace(self.folder.path)
            if isinstance(error, Exception | SystemExit):
                explained = self.fail(error)
                self._wait_for_trackers()
                explained.add_line(f"The run so far is in {self.folder.path}")
                raise explained from explained.__cause__
            if not error:
                self._wait_for_trackers()

    def _remember_lent_model(self) -> None:
        """Lets a later run of the caller's module know which rows it has been trained on."""
        training = self.training
        if training.experiment.loader.objects.in_place and training.progress.step:
            # A GPU that has had a fault refuses to be read.
            with suppress(RuntimeError):
                trained_modules.remember(training.learner.model, self.folder.path)

    def _wait_for_trackers(self) -> None:
        """Lets the trackers catch up, now that the run is saved, and records a failure of one."""
        stop = self.training.batch_source.stop
        self.trackers.wait(lambda: self.record.status == "interrupted" or bool(stop.signal_number))
        if self.trackers.warnings:
            with suppress(Error):
                self._write_record()

    def _start(self) -> None:
        training = self.training
        self._update_record("running")
        self._observer.started(
            self.record, training.total_steps, training.timetable.epochs, training.losses.latest
        )
        self._remove_progress()
        self._write_record()
        self._tell_trackers("start")
        training.start()
        self._write_callbacks_logs()
        is_before_first_step = training.total_steps and not training.progress.step
        if is_before_first_step and has_given_weights(training.experiment):
            # From here on, resuming no longer needs the weights that it started from.
            self.save()
        self._is_stepping = True
        self.start_clock()

    # Timing

    def start_clock(self, sharing: int = 1) -> None:
        """Counts time as training's, and toward the next save. `sharing` runs step together."""
        self._stopwatch.start(sharing)
        self._save_at = time.monotonic() + self.training.experiment.train.checkpoint_every_seconds

    def stop_clock(self) -> None:
        """Adds the time since `start_clock` to the record's."""
        self._stopwatch.stop()

    # Between steps

    @contextmanager
    def heeding(self, stop: Stop) -> Iterator[None]:
        """Lets a stop request end the wait for data. The run is then interrupted, not failed."""
        source = self.training.batch_source
        if self._ranks.size == 1:
            source.stop = stop
        try:
            yield
        except Exception as error:
            explained = explain(error)
            is_stopped = source.stop.signal_number and self._is_whole_after(explained)
            if not is_stopped or isinstance(explained, CallbackFailed):
                raise
            self.stop_signal = stop.signal_number

    def observe(self, event: Event, stop: Stop) -> None:
        """Logs the step and saves when due. All ranks come to the same `stop_signal`."""
        self.log(event)
        if self._progress_timer.is_due():
            self._progress_timer.restart(self.write_progress())
        if event.step == 1 and self.training.experiment.may_have_odd_state:
            check_saving(self.training.learner)
        self.stop_signal, is_save_due = self._ranks.largest(
            stop.signal_number, time.monotonic() >= self._save_at
        )
        if is_save_due and not (self.stop_signal or self.training.is_done):
            self.save()
            self.start_clock()

    def log(self, event: Event) -> None:
        """Stores and shows what a step has logged, and raises if a callback failed in it."""
        run = self.training.callbacks.run
        shown = event.metrics
        if event.metrics:
            shown = self._write_logs(event)
        elif run.logged_scalars or run.logged_media:
            self._write_logs(event)
        self._observer.stepped(event.step, event.epoch, shown)
        self.training.callbacks.raise_failure()

    def _write_callbacks_logs(self) -> None:
        training = self.training
        self._write_logs(Event(training.progress.step, training.callbacks.run.epoch, metrics={}))

    def _write_logs(self, event: Event) -> Metrics:
        """Stores the metrics with what the callbacks have logged, and returns all the numbers."""
        scalars, texts_and_images = self.training.callbacks.run.take_logged()
        metrics = event.metrics | scalars
        self._take_messages()
        if self._writes and metrics:
            self.folder.append_history(event.step, event.epoch, metrics)
            finite = {name: value for name, value in metrics.items() if value is not None}
            self.trackers.call("log", event.step, finite)
        if self._writes and texts_and_images:
            texts_and_images = [(name, secrets.masked(item)) for name, item in texts_and_images]
            media.write(self.folder, event.step, texts_and_images)
            for name, item in texts_and_images:
                method = "log_text" if isinstance(item, str) else "log_images"
                self.trackers.call(method, event.step, name, item)
        return metrics

    def write_progress(self) -> float:
        """Tells other processes how far the run is. Returns the seconds that the writing took."""
        if not self._writes or self.training.is_done:
            return 0.0
        return self._stopwatch.write_progress(self.folder.path)

    def _remove_progress(self) -> None:
        if self._writes:
            progress_file.remove(self.folder.path)

    def save(self, status: str = "running") -> None:
        """Writes a checkpoint and the record."""
        self.stop_clock()
        began = time.perf_counter()
        # A resume takes the recorded engine, which must be the one for the next step.
        self.training.engine.notice_changes()
        self._write_checkpoint()
        self._write_status(status, began)

    # The end

    def close(self) -> RunRecord:
        """Finishes the run, or saves it as interrupted if it has steps left."""
        if self.training.is_done:
            self._finish()
        else:
            self.save("interrupted")
        return self.record

    def _finish(self) -> None:
        training = self.training
        self.stop_clock()
        began = time.perf_counter()
        if training.total_steps:
            self._write_checkpoint()
        self._is_stepping = False
        if not training.total_steps:
            self.log(Event(step=0, epoch=0, metrics=evaluate(training)))
        with final_weights(training) as best:
            self._write_model(best)
            if self._writes:
                self._write_results()
        self._write_callbacks_logs()
        training.callbacks.raise_failure()
        if self._writes:
            saving.remove(self.folder.path / checkpoints.PREVIOUS)
        self._write_status("finished", began)

    def _write_model(self, best: tuple[int, int] | None) -> None:
        """Writes the model as the run's result. `best` is early stopping's epoch and step."""
        if best:
            self.record.best_epoch, step = best
            if is_by_steps(self.record.experiment):
                self.record.best_step = step
        training = self.training
        # On every rank, since a model may exchange values between them.
        check = replace(training.probe, learner=None).record(training.check_rows)
        if not self._writes:
            return
        self._keep_new_code()
        model = training.learner.model
        self.record.weights_sha256 = checkpoints.save_final(
            self.folder, model.state_dict(), extras_of(model), check
        )

    def _write_results(self) -> None:
        training = self.training
        untrained = untrained_tensors(training.learner.model)
        frozen_weights.drop_if_among(self.folder.path, self._frozen_digests, untrained)
        self.record.predictions = summaries.truth_table(training)
        self.record.baseline = baseline(training)
        evaluation = worst_rows.evaluation_part(training)
        if evaluation:
            self.folder.write_part("evaluation", evaluation)

    def fail(self, cause: BaseException) -> Error:
        """Records the failure, if the disk still takes that, and returns it explained."""
        error = explain(cause)
        self._stopwatch.stop(time.perf_counter)
        # A queued kernel's fault surfaces in some later call, often under another name. Among
        # ranks the wait for it might never end.
        if self._ranks.size == 1:
            fault = self.training.runtime.device.fault()
            if fault:
                error = explain(fault)
        if isinstance(error, Diverged):
            error = divergence.with_rows(error, self.training)
            self._keep_best_weights(error)
        is_whole = self._is_whole_after(error)
        if is_whole:
            self._save_despite(error)
        self.record.error = str(error)
        with suppress(Error):
            self._write_status("failed", time.perf_counter())
        if is_whole:
            # torchrun ends every rank once one exits, so all wait until the leader has saved.
            self._ranks.gather(None)
        return error

    def _keep_best_weights(self, error: Error) -> None:
        """Makes early stopping's best weights the result of a run that has diverged."""
        training = self.training
        best = training.early_stop
        if not (best and best.weights):
            return
        with suppress(Exception):
            go_back_to(training.learner.model, best.weights, "its best weights")
            self._write_model((best.epoch, best.step))
            training.progress.metrics = best.metrics
            error.add_line(
                f"Its best weights, of epoch {best.epoch}, are saved for `predict` and start_from."
            )

    def _is_whole_after(self, error: Error) -> bool:
        """Whether the run's state is still fit to save.

        Most failures may have left a step half done, or have reached only this rank.
        """
        training = self.training
        if not self._is_stepping or isinstance(error, Diverged | Rebuilt):
            return False
        if isinstance(error, CallbackFailed):
            return True
        was_evaluating = training.progress.unscored is not None
        is_between_steps = was_evaluating or training.batch_source.has_failed
        return is_between_steps and self._ranks.size == 1

    def _save_despite(self, error: Error) -> None:
        """Tries to write a checkpoint, and then adds to the error how to go on from it."""
        if isinstance(error, CallbackFailed):
            self.training.progress.unscored = None
            advice = "`resume` does not repeat that call."
        else:
            where = ""
            if self.training.origin.code.files:
                where = ", if it is code in the run's copy in code/"
            advice = f"`predict` and start_from can use it. To resume, first mend the cause{where}."
        with suppress(Exception):
            self._write_checkpoint()
            error.add_line(f"The run is saved. {advice}")

    # The checkpoint and the record

    def _write_checkpoint(self) -> None:
        training = self.training
        state = training.state_dict() | {"conditions": summaries.conditions(training)}
        state["check"] = training.probe.record(training.check_rows)
        if self._writes:
            self._keep_new_code()
            untrained = untrained_tensors(training.learner.model)
            self._frozen_digests = checkpoints.save(self.folder, state, untrained)

    def _keep_new_code(self) -> None:
        """Copies the modules that the run has imported since the last save, as `forward` may."""
        folder = self.folder.path
        files = self.training.experiment.snapshot().files
        new = {name: content for name, content in files.items() if not (folder / name).exists()}
        if new:
            self.folder.write_files(new)
            copies.warn_of_secrets(new)
            self.record.code_sha256 = copies.digest(copies.read_kept(folder))

    def _write_status(self, status: str, began: float) -> None:
        """Writes the record with this status. The time since `began` counts toward its total."""
        self._stopwatch.add_to_total(began)
        self._update_record(status)
        self._write_record()
        if status != "running":
            self._remove_progress()
            self._tell_trackers("finish")
            self._take_messages()

    def _tell_trackers(self, method: str) -> None:
        if self.training.experiment.trackers:
            self.trackers.call(method, self.record.without_secrets())

    def _update_record(self, status: str) -> None:
        training = self.training
        progress = training.progress
        device = training.runtime.device

        record = self.record
        record.status = status
        record.stopped_by = progress.stopped_by
        record.device = device.describe()
        record.engine = training.engine.name
        record.threads = training.threads
        record.ranks = self._ranks.size
        record.epochs = training.callbacks.run.finished_epochs
        record.steps = progress.step
        record.metrics = progress.metrics
        record.versions = record.versions | summaries.versions(training)
        record.seconds = self._stopwatch.take_seconds()
        if training.profiler:
            record.profile = training.profiler.seconds
        # After a fault, a device may refuse even this question.
        if status != "failed" and progress.step >= min(1, training.total_steps):
            memory = device.memory()
            peak = int(max(memory.peak_bytes, record.memory.peak_bytes))
            record.memory = MemoryUse(allocated_bytes=int(memory.allocated_bytes), peak_bytes=peak)

    def _take_messages(self) -> None:
        """Shows and records what the run's parts have had to say since the last call."""
        for message in self.training.inbox.take():
            self._observer.show(message)
            if message.text not in self.record.notes:
                self.record.notes.append(message.text)

    def _write_record(self) -> None:
        self._take_messages()
        if self._writes:
            self.folder.write_record(self.record)
