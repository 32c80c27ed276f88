"""Inside a contender's process: times gpurun's own loop, some steps at a time."""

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
_SHORTEST_TIMING_SECONDS = 0.05
_ROWS_FOR_THE_LOSS = 256


class Contender:
    """A built run that can be timed again and again. One that does not train times inference."""

    def __init__(self, source: Source, context: RunContext) -> None:
        experiment = resolve(source, context.registry)
        self._trains = experiment.trains
        self._cleanup = ExitStack()
        began = time.perf_counter()
        runtime = self._cleanup.enter_context(open_runtime(experiment, context))
        self._clock = runtime.device.clock
        self._startup_seconds = {"context": self._clock() - began}

        # Reading the files is the same work for every contender, so it is left out.
        with explaining(InputError, experiment.label):
            load_for_new_run(experiment, runtime)
        began = self._clock()
        training = build(experiment, runtime)
        self._training = training
        self._cleanup.enter_context(training.inbox)
        training.start()
        self._startup_seconds["build_and_transfer"] = self._clock() - began
        if self._trains and training.is_done:
            raise InputError("a callback stops the run before its first step")

        tensors, self._first_values = pack(training.state_dict())
        self._first_tensors = {
            name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()
        }
        self._timed_split = training.batch_source.split
        if not self._trains:
            self._timed_split = next(iter(training.splits.values()))
        self._loop: Iterator[object]
        self._restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _restart(self, evaluates: bool = False) -> None:
        """Goes back to the first step. Evaluation is usually timed apart."""
        training = self._training
        # Copies, since an optimizer or a callback may keep what it is given.
        copies = mapped(torch.clone, self._first_tensors)
        training.load_state_dict(unpack(copies, self._first_values))
        training.start()
        if self._trains:
            self._loop = fit(training, evaluates)
        else:
            self._loop = self._infer()

    def _infer(self) -> Iterator[object]:
        """Yields after each batch's forward pass."""
        model = self._training.learner.model
        source = self._training.batch_source
        ranks = self._training.runtime.ranks
        model.eval()
        for _, data in source.in_order(self._timed_split, source.batching.size, ranks):
            inputs, _ = split_batch(data)
            with torch.no_grad():
                output = forward(model, inputs)
            yield [output]

    @property
    def _batch_size(self) -> int:
        return self._timed_split.batch_size(self._training.batch_source.batching.size)

    def _loss(self) -> float | None:
        """Returns the loss on the first rows.

        It is in full precision and without dropout, so that it shows only the weights.
        """
        learner = replace(self._training.learner, precision="fp32")
        if not learner.objective.can_score:
            return None
        evaluator = replace(self._training.evaluator, learner=learner, by_workers=False)
        split = self._timed_split
        count = min(len(split), split.chunk_size(_ROWS_FOR_THE_LOSS))
        if count > self._batch_size:
            # Whole batches, on which a state or a model may count.
            count -= count % self._batch_size
        return evaluator(split.subset(torch.arange(count))).metrics.get("loss")

    def warm_up(self) -> dict[str, Any]:
        """Returns what is known before the timed turns: a Cell's fields, and `step_seconds`."""
        training = self._training
        first_loss = self._loss()
        self._restart()
        evaluate_seconds = self._time_frozen_body()
        warm_up_seconds = self.time_steps(1)
        first_step_rows = training.batch_source.rows(0)
        warm_up_seconds += self.time_steps(WARM_UP_STEPS - 1)
        loss = first_loss
        if self._trains:
            loss = self._loss()
        step_seconds = self._time_one_step()
        self._startup_seconds["warm_up"] = max(0.0, warm_up_seconds - WARM_UP_STEPS * step_seconds)
        if self._trains:
            evaluate_seconds += self._time_evaluations()
        self._restart()

        split_rows = self._timed_split.length or len(self._timed_split)
        facts = {
            "device": training.runtime.device.describe().as_json(),
            "engine": "inference",
            "threads": torch.get_num_threads(),
            "data_fingerprint": training.loaded.fingerprint,
            "steps": training.total_steps or math.ceil(split_rows / self._batch_size),
            "rows": split_rows,
            "startup_seconds": self._startup_seconds,
            "evaluate_seconds": evaluate_seconds,
            "step_seconds": step_seconds,
            "first_loss": first_loss,
            "loss": loss,
        }
        if self._trains:
            facts["engine"] = training.engine.name
            facts["rows"] = self._count_trained_rows(first_step_rows)
        return facts

    def _count_trained_rows(self, first_step_rows: int) -> int:
        """Counts the rows of all the run's steps. Uneven epochs are judged by the first step."""
        source = self._training.batch_source
        total_steps = self._training.total_steps
        if not source.is_regular:
            return first_step_rows * total_steps
        epoch_rows = sum(map(source.rows, range(source.steps_per_epoch or 0)))
        return epoch_rows * total_steps // (source.steps_per_epoch or 1)

    def _time_one_step(self) -> float:
        """Takes ever more steps until they last long enough to time, and returns their mean."""
        steps = 2
        while True:
            seconds = self.time_steps(steps)
            if seconds >= _SHORTEST_TIMING_SECONDS:
                return seconds / steps
            steps *= 4

    def _time_frozen_body(self) -> float:
        """Times a frozen body's one pass, which is most of such a run and so is no start-up."""
        source = self._training.batch_source
        began = self._clock()
        if not source.frozen_body:
            return 0.0
        for split in (source.split, *self._training.splits.values()):
            next(source.to_score(split, 1, by_workers=True))
        return self._clock() - began

    def _time_evaluations(self) -> float:
        """Projects the seconds of all the run's evaluations from the quickest of a few."""
        self._restart()
        times: list[float] = []
        while len(times) < 3 and sum(times) < 1:
            began = self._clock()
            evaluate(self._training)
            times.append(self._clock() - began)
        return min(times) * self._training.timetable.scorings

    def time_steps(self, count: int) -> float:
        """Times the next steps. A run that is shorter than `count` starts again, off the clock."""
        seconds = 0.0
        began = self._clock()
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
        """Times the whole run, with its evaluations."""
        self._restart(evaluates=True)
        frozen_body = self._training.batch_source.frozen_body
        if frozen_body:
            frozen_body.forget()
        began = self._clock()
        for _ in self._loop:
            pass
        return self._clock() - began

    def peak_bytes(self) -> int:
        return self._training.runtime.device.memory().peak_bytes
