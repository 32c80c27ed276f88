"""A run that is built and ready to step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gpurun.callbacks.dispatch import Callbacks
from gpurun.callbacks.monitors import EarlyStop, PlateauHistory, ReduceOnPlateau, Score, Scores
from gpurun.callbacks.profiling import Profiler
from gpurun.checks.answers import Probe
from gpurun.config.experiment import Experiment
from gpurun.contract.messages import Inbox
from gpurun.data.batch_source import BatchSource
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.engines.engine import Engine
from gpurun.evaluation.evaluator import Evaluation, Evaluator
from gpurun.optim.learner import Learner, Stateful
from gpurun.optim.progress import LossBuffer, Progress, diverged
from gpurun.runtime.randomness import RandomState
from gpurun.runtime.runtime import Runtime
from gpurun.setup.setup import Setup
from gpurun.setup.stored import Trace
from gpurun.start_from.leaks import Leak
from gpurun.training.timetable import Timetable
from gpurun.usercode.copies import CodeSnapshot


class Origin(NamedTuple):
    """Where a run's code and first weights come from."""

    code: CodeSnapshot
    trace: Trace
    leaks: Mapping[str, Leak]
    """By split. Only a new run looks for them."""


@dataclass(kw_only=True)
class Training:
    """Everything that `fit` steps, and that a checkpoint holds."""

    experiment: Experiment
    """As the user gave it. `setup` has what was decided since."""
    runtime: Runtime
    setup: Setup
    origin: Origin
    files: Mapping[str, bytes]
    """What the model and the data set keep in the run."""
    loaded: LoadedData
    check_rows: Any
    """The batch whose answers each save keeps. None if no row can be stored."""
    batch_source: BatchSource
    timetable: Timetable
    splits: Mapping[str, Split]
    """The ones to score: validation and test, where the data has them."""
    unseen: Mapping[str, Split]
    """Of those that repeat training rows, the other rows. They are scored at the end."""
    learner: Learner
    engine: Engine
    threads: int
    """How many torch gets once the run starts. The runtime puts the earlier number back."""
    evaluator: Evaluator
    callbacks: Callbacks
    scores: Scores
    followed: Sequence[Score]
    """By early stopping and by a plateau."""
    early_stop: EarlyStop | None
    plateau: ReduceOnPlateau | PlateauHistory | None
    profiler: Profiler | None
    progress: Progress
    inbox: Inbox
    """The run's messages that are not yet shown. Whoever steps the run listens with it."""
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    evaluate_seconds: float = 0.0
    null_metrics: set[str] = field(default_factory=set)
    """Those that the run has given a reason for."""

    def __post_init__(self) -> None:
        self.losses = LossBuffer(self.batch_source, self.progress)
        self._has_started = False
        self._restored: Mapping[str, Any] | None = None

    @property
    def total_steps(self) -> int:
        return self.timetable.total_steps

    @property
    def took_last_step(self) -> bool:
        return self.timetable.is_over(self.progress.step) or self.progress.stopped_by is not None

    @property
    def is_done(self) -> bool:
        return self.took_last_step and self.progress.unscored is None

    @property
    def reported_split(self) -> str | None:
        """The split that the baseline and the worst rows are of."""
        return next((name for name in ("test", "validation") if name in self.evaluations), None)

    @property
    def probe(self) -> Probe:
        """Asks the model for its outputs, and for its loss in training mode."""
        return Probe(
            model=self.learner.model,
            device=self.runtime.device,
            precision=self.learner.precision,
            learner=self.learner,
        )

    @property
    def checkpointed(self) -> dict[str, Stateful]:
        """All that a resumed run needs. New state gets a name here, and nothing else."""
        named = {
            **self.learner.checkpointed,
            **self.batch_source.checkpointed,
            "progress": self.progress,
            "early_stop": self.early_stop,
            "plateau": self.plateau,
            "callbacks": self.callbacks,
            # Last, since restoring the others may draw.
            "random": RandomState(self.runtime.generators, self.runtime.ranks),
        }
        return {name: each for name, each in named.items() if each}

    def start(self) -> None:
        """Sets the threads and calls on_start: once, and again after each `load_state_dict`."""
        if self._has_started:
            return
        self._has_started = True
        restored = self._restored
        self._restored = None
        torch.set_num_threads(self.threads)
        self.callbacks.start()
        # What on_start does to the model, it has done before the checkpoint too.
        if restored:
            for name, each in self.learner.checkpointed.items():
                each.load_state_dict(restored[name])

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, with the live tensors. Every rank must call this at the same step."""
        self.losses.settle()
        parameters = list(self.learner.parameters.values())
        if parameters and not nn.utils.get_total_norm(parameters, float("inf")).isfinite():
            step = self.progress.step
            raise diverged(f"the weights are no longer finite after step {step}", step=step)
        return {name: each.state_dict() for name, each in self.checkpointed.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.losses.settle()
        for name, each in self.checkpointed.items():
            # Whether features are kept may differ from one resume to the next.
            if name != "frozen_body" or name in state:
                each.load_state_dict(state[name])
        # Kept no longer than needed, as it is as large as the model and the optimizer together.
        self._restored = state if self.callbacks.may_change_the_model else None
        self._has_started = False
