"""One process's stretch of one run: writes down what the loop does."""

import functools
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import torch

from gpurun.assembly.assemble import Assembly
from gpurun.contract.errors import Error
from gpurun.experiment.experiment import Experiment
from gpurun.explain import explain
from gpurun.host import Host, Observer
from gpurun.runner import records
from gpurun.runner.trackers import Trackers
from gpurun.store import saving, tensors
from gpurun.store.folder import Record, RunFolder
from gpurun.training import snapshots
from gpurun.training.loop import Event, Metrics, conclude


def saving_together(experiment: Experiment, runs: int) -> AbstractContextManager[None]:
    """Not with trackers, which may read a run's files as soon as they hear of them."""
    return saving.batched(runs > 1 and not experiment.trackers)


class Session:
    def __init__(
        self, assembly: Assembly, folder: RunFolder, record: Record, host: Host, setup: float
    ) -> None:
        self.assembly, self.training = assembly, assembly.training
        self.folder, self.record = folder, record
        self.writes = self.training.feed.ranks.leads
        self.observer = host.observer if self.writes else Observer()
        self.error: Error | None = None
        self.is_hopeless: Callable[[int, Metrics], bool] | None = None
        """A search's say in whether the run goes on."""
        # Weakly, so that the run's tensors go with its last reference and wait for no collection.
        warn = functools.partial(Session.warn, weakref.proxy(self))
        self._trackers = Trackers(assembly.experiment.trackers if self.writes else (), warn)
        self._seconds = {**record["seconds"]}
        self._seconds["setup"] += setup
        self._seconds["total"] += setup
        self._noted = 0

    def note(self, text: str, show: Callable[[str], None] | None = None) -> None:
        if text not in self.record["notes"]:
            self.record["notes"].append(text)
        (show or self.observer.note)(text)

    def warn(self, text: str) -> None:
        self.note(text, self.observer.warn)

    def start(self) -> None:
        self.record |= {"id": self.folder.path.name, "path": str(self.folder.path)}
        self.record.pop("error", None)
        self._update("running")
        self.observer.started(self.record, self.training.total_steps, self.training.epochs)
        for text in self.assembly.notes:
            self.note(text)
        for text in self.assembly.warnings:
            self.warn(text)
        self._note_engine()
        self._write_record()
        self._trackers.call("start", self.record)

    def _note_engine(self) -> None:
        for text in self.training.engine.notes[self._noted :]:
            self.note(text)
            self._noted += 1

    def observe(self, event: Event) -> None:
        if event.metrics:
            self._log(event)
            if (
                self.is_hopeless
                and not self.training.is_done
                and self.is_hopeless(event.epoch, event.metrics)
            ):
                self.training.progress.stopped_by = "pruning"
        self.observer.stepped(*event)

    def _log(self, event: Event) -> None:
        self._note_engine()
        if self.writes:
            self.folder.append_history([event._asdict()])
        known = {name: value for name, value in event.metrics.items() if value is not None}
        self._trackers.call("log", event.step, known)

    def add_time(self, seconds: float) -> None:
        """Time spent in the loop since the last call, evaluation included."""
        evaluating, self.training.evaluate_seconds = self.training.evaluate_seconds, 0.0
        self._seconds["evaluate"] += evaluating
        self._seconds["train"] += max(0.0, seconds - evaluating)
        self._seconds["total"] += max(seconds, evaluating)

    def _checkpoint(self) -> None:
        state, values = snapshots.take(self.training)
        values["conditions"] = records.conditions(self.assembly) | {"torch": torch.__version__}
        if self.writes:
            tensors.save_checkpoint(self.folder, tensors.Checkpoint(state, values))

    def save(self, status: str = "running") -> None:
        began = time.perf_counter()
        self._checkpoint()
        self._close(status, began)

    def finish(self) -> None:
        training, record, began = self.training, self.record, time.perf_counter()
        if training.epochs:
            self._checkpoint()
        training.progress.metrics = conclude(training)
        self._seconds["evaluate"] += training.evaluate_seconds
        training.evaluate_seconds = 0.0
        if not training.epochs:
            self._log(Event(0, 0, training.progress.metrics))
        if training.best_weights:
            record["best_epoch"] = training.progress.best_epoch
        if self.writes:
            weights = training.learner.model.state_dict()
            record["weights_sha256"] = tensors.save(self.folder.weights_file, weights)
            if table := records.truth_table(self.assembly):
                record["predictions"] = table
            if part := records.evaluation_part(self.assembly):
                self.folder.write_part("evaluation", part)
            saving.remove(self.folder.path / tensors.PREVIOUS_CHECKPOINT)
        self._close("finished", began)

    def fail(self, error: Error) -> None:
        """Saves no checkpoint: the step may be half done. A full disk may refuse the record too."""
        # A queued kernel's fault surfaces in some later call, often under another name. Among
        # ranks the wait might never end.
        if self.training.feed.ranks.size == 1 and (fault := self.training.placement.fault()):
            error = explain(fault)
        self.error, self.record["error"] = error, str(error)
        with suppress(Error):
            self._close("failed", time.perf_counter())

    def _close(self, status: str, began: float) -> None:
        self._seconds["total"] += time.perf_counter() - began
        self._note_engine()
        self._update(status)
        self._write_record()
        if status != "running":
            self._trackers.call("finish", self.record)

    def _update(self, status: str) -> None:
        training, progress = self.training, self.training.progress
        self.record |= {
            "status": status,
            **records.conditions(self.assembly),
            "epochs": progress.step // training.feed.steps_per_epoch,
            "steps": progress.step,
            "metrics": progress.metrics,
            "seconds": {name: round(value, 4) for name, value in self._seconds.items()},
        }
        if progress.stopped_by:
            self.record["stopped_by"] = progress.stopped_by
        # After a fault, a device may refuse even this question.
        if status != "failed" and progress.step >= min(1, training.total_steps):
            memory = training.placement.memory()
            peak = max(memory.peak_bytes, self.record["memory"]["peak_bytes"])
            self.record["memory"] = {"allocated_bytes": memory.allocated_bytes, "peak_bytes": peak}

    def _write_record(self) -> None:
        if self.writes:
            self.folder.write_record(self.record)
