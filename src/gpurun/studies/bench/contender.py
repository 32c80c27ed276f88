"""Inside a contender's process: the product's own loop, a stretch at a time."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch

from gpurun.assembly import loading
from gpurun.assembly.stage import staged
from gpurun.contract.errors import InputError
from gpurun.experiment.resolve import resolve
from gpurun.experiment.source import Source
from gpurun.experiment.usercode import Loader
from gpurun.explain import explaining
from gpurun.host import Host
from gpurun.runner.starting import assemble_from_start
from gpurun.training import snapshots
from gpurun.training.batches import forward, parts
from gpurun.training.loop import fit, score
from gpurun.training.randomness import Generators

# Enough for the graph engine's warm-up, capture and checked replays.
WARM_UP_STEPS = 12


class Contender:
    def __init__(self, source: Source, host: Host) -> None:
        experiment = resolve(source, host.registry)
        self._cleanup = ExitStack()
        began = time.perf_counter()
        stage = self._cleanup.enter_context(staged(experiment, host))
        self._clock = stage.placement.clock
        self._startup = {"context": self._clock() - began}
        # Reading the files is the same work for every contender, so it is left out.
        with explaining(InputError, experiment.label):
            loaded = loading.load(experiment, Loader(), Generators(stage.placement), host)
        began = self._clock()
        self._training = training = assemble_from_start(experiment, stage).training
        self._startup["build_and_transfer"] = self._clock() - began
        self._fingerprint, self._trains = loaded.fingerprint, experiment.trains
        tensors, self._values = snapshots.take(training)
        self._tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        self._whole = training.splits, training.plateau, training.early_stop
        self._rows = (
            next(iter(training.splits.values())) if not self._trains else training.feed.split
        )
        self._restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _restart(self, whole: bool = False) -> None:
        """Back to the first step. Unless `whole`, without evaluation, which is timed apart."""
        training = self._training
        snapshots.restore(training, self._tensors, self._values)
        training.splits, training.plateau, training.early_stop = (
            self._whole if whole else ({}, None, None)
        )
        self._loop: Iterator[object] = fit(training) if self._trains else self._infer()

    def _infer(self) -> Iterator[object]:
        training = self._training
        training.learner.model.eval()
        for _, data in training.feed.in_order(self._rows, training.settings.batch_size):
            with torch.no_grad():
                output = forward(training.learner.model, parts(data)[0])
            yield [output]

    def _loss(self) -> float | None:
        """On the first rows, in full precision and without dropout: it shows only the weights."""
        learner, evaluate = self._training.learner, self._training.evaluate
        precision, learner.precision = learner.precision, "fp32"
        try:
            return evaluate(self._rows.subset(torch.arange(min(len(self._rows), 256)))).metrics.get(
                "loss"
            )
        finally:
            learner.precision = precision

    def warm_up(self) -> dict[str, Any]:
        """Returns what is known of this contender before the timed turns."""
        training = self._training
        first_loss = self._loss()
        self._restart()
        warming = self.time_steps(WARM_UP_STEPS)
        loss = self._loss() if self._trains else first_loss
        steps = 2
        while (seconds := self.time_steps(steps)) < 0.05:
            steps *= 4
        self._startup["warm_up"] = max(0.0, warming - WARM_UP_STEPS * seconds / steps)
        evaluating = self._time_evaluations() if self._trains else 0.0
        self._restart()
        batches = math.ceil(len(self._rows) / training.settings.batch_size)
        return {
            "device": training.placement.describe(),
            "engine": training.engine.name if self._trains else "inference",
            "threads": torch.get_num_threads(),
            "data_fingerprint": self._fingerprint,
            "steps": training.total_steps or batches,
            "rows": len(self._rows) * max(1, training.epochs),
            "startup_seconds": self._startup,
            "evaluate_seconds": evaluating,
            "step_seconds": seconds / steps,
            "first_loss": first_loss,
            "loss": loss,
        }

    def _time_evaluations(self) -> float:
        training = self._training
        self._restart(whole=True)
        times: list[float] = []
        while len(times) < 3 and sum(times) < 1:
            training.evaluate_seconds = 0.0
            score(training)
            times.append(training.evaluate_seconds)
        every = (
            1
            if training.plateau or training.early_stop
            else training.settings.evaluate_every_epochs
        )
        return min(times) * math.ceil(training.epochs / every)

    def time_steps(self, count: int) -> float:
        """A run that is shorter than `count` starts again, off the clock."""
        seconds, began = 0.0, self._clock()
        while count:
            if next(self._loop, None) is not None:
                count -= 1
            elif self._trains:
                seconds += self._clock() - began
                self._restart()
                began = self._clock()
            else:
                self._loop = self._infer()
        return seconds + self._clock() - began

    def time_run(self) -> float:
        self._restart(whole=True)
        began = self._clock()
        for _ in self._loop:
            pass
        return self._clock() - began

    def peak_bytes(self) -> int:
        return self._training.placement.memory().peak_bytes
