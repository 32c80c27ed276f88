"""Inside a contender's process: the product's own loop, some steps at a time."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch

from gpurun.config.resolve import resolve
from gpurun.config.source import Source
from gpurun.contract.errors import InputError
from gpurun.data.batches import forward, mapped, split_batch
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runtime.runtime import open_runtime
from gpurun.setup.loading import load_for_new_run
from gpurun.store.checkpoints import pack, unpack
from gpurun.training.build import build
from gpurun.training.loop import evaluate, fit

# Enough for the graph engine's warm-up, capture and checked replays.
WARM_UP_STEPS = 12


class Contender:
    def __init__(self, source: Source, context: RunContext) -> None:
        experiment = resolve(source, context.registry)
        self._cleanup = ExitStack()
        began = time.perf_counter()
        runtime = self._cleanup.enter_context(open_runtime(experiment, context))
        self._clock = runtime.device.clock
        self._startup = {"context": self._clock() - began}
        # Reading the files is the same work for every contender, so it is left out.
        with explaining(InputError, experiment.label):
            load_for_new_run(experiment, runtime)
        began = self._clock()
        self._training = training = build(experiment, runtime)
        self._cleanup.enter_context(training.inbox)
        training.start()
        self._startup["build_and_transfer"] = self._clock() - began
        self._trains = experiment.trains
        if self._trains and training.is_done:
            raise InputError("a callback stops the run before its first step")
        tensors, self._values = pack(training.state_dict())
        self._tensors = {name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}
        scored = training.splits.values()
        self._rows = training.batch_source.split if self._trains else next(iter(scored))
        self._restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _restart(self, evaluates: bool = False) -> None:
        """Back to the first step. Evaluation is usually timed apart."""
        training = self._training
        # Copies, since an optimizer or a callback may keep what it is given.
        training.load_state_dict(unpack(mapped(torch.clone, self._tensors), self._values))
        training.start()
        self._loop: Iterator[object] = fit(training, evaluates) if self._trains else self._infer()

    def _infer(self) -> Iterator[object]:
        training = self._training
        training.learner.model.eval()
        size, ranks = training.batch_source.batching.size, training.runtime.ranks
        for _, data in training.batch_source.in_order(self._rows, size, ranks):
            with torch.no_grad():
                output = forward(training.learner.model, split_batch(data)[0])
            yield [output]

    def _loss(self) -> float | None:
        """On the first rows, in full precision and without dropout: it shows only the weights."""
        learner = replace(self._training.learner, precision="fp32")
        if not learner.objective.can_score:
            return None
        evaluator = replace(self._training.evaluator, learner=learner, by_workers=False)
        size = self._rows.batch_size(self._training.batch_source.batching.size)
        # Whole batches, on which a state or a model may count.
        count = min(len(self._rows), self._rows.chunk_size(256))
        first_rows = self._rows.subset(torch.arange(count - count % size or count))
        return evaluator(first_rows).metrics.get("loss")

    def warm_up(self) -> dict[str, Any]:
        """Returns what is known of this contender before the timed turns."""
        training = self._training
        first_loss = self._loss()
        self._restart()
        body_seconds = self._time_frozen_body()
        warming = self.time_steps(1)
        step_rows = training.batch_source.rows(0)
        warming += self.time_steps(WARM_UP_STEPS - 1)
        loss = self._loss() if self._trains else first_loss
        steps = 2
        while (seconds := self.time_steps(steps)) < 0.05:
            steps *= 4
        self._startup["warm_up"] = max(0.0, warming - WARM_UP_STEPS * seconds / steps)
        evaluating = self._time_evaluations() if self._trains else 0.0
        self._restart()
        source, rows = training.batch_source, self._rows.length or len(self._rows)
        batches = math.ceil(rows / self._rows.batch_size(source.batching.size))
        if self._trains and source.is_regular:
            rows = sum(map(source.rows, range(source.steps_per_epoch or 0)))
            rows = rows * training.total_steps // (source.steps_per_epoch or 1)
        elif self._trains:
            rows = step_rows * training.total_steps
        return {
            "device": training.runtime.device.describe().as_json(),
            "engine": training.engine.name if self._trains else "inference",
            "threads": torch.get_num_threads(),
            "data_fingerprint": training.loaded.fingerprint,
            "steps": training.total_steps or batches,
            "rows": rows,
            "startup_seconds": self._startup,
            "evaluate_seconds": evaluating + body_seconds,
            "step_seconds": seconds / steps,
            "first_loss": first_loss,
            "loss": loss,
        }

    def _time_frozen_body(self) -> float:
        """Its one pass is most of such a run, so it counts as work, not as start-up."""
        source, began = self._training.batch_source, self._clock()
        if not source.frozen_body:
            return 0.0
        for split in (source.split, *self._training.splits.values()):
            next(source.to_score(split, 1, by_workers=True))
        return self._clock() - began

    def _time_evaluations(self) -> float:
        training = self._training
        self._restart()
        times: list[float] = []
        while len(times) < 3 and sum(times) < 1:
            began = self._clock()
            evaluate(training)
            times.append(self._clock() - began)
        return min(times) * training.timetable.scorings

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
        self._restart(evaluates=True)
        if body := self._training.batch_source.frozen_body:
            body.forget()
        began = self._clock()
        for _ in self._loop:
            pass
        return self._clock() - began

    def peak_bytes(self) -> int:
        return self._training.runtime.device.memory().peak_bytes
