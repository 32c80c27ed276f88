"""Builds what takes a step and what scores it: the learner, the engine and the evaluator."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gpurun.callbacks.dispatch import Named
from gpurun.callbacks.profiling import Profiler
from gpurun.config.experiment import Experiment
from gpurun.contract import spelling
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note, warn
from gpurun.data.batch_source import BatchSource
from gpurun.data.splits import CPU, Split, TensorSplit
from gpurun.engines import choice
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Eager, Phase
from gpurun.engines.engine import Engine
from gpurun.engines.own_step import OwnStep
from gpurun.engines.static import is_static
from gpurun.evaluation.evaluator import Evaluator
from gpurun.model import functions
from gpurun.model.building import float_type
from gpurun.model.carried import Carried
from gpurun.model.decoding import Decoder
from gpurun.model.objective import Objective
from gpurun.optim import building
from gpurun.optim.learner import Learner
from gpurun.optim.named_optimizers import DEFAULT
from gpurun.runtime.runtime import Runtime
from gpurun.store.records import RunRecord
from gpurun.training.timetable import total_steps

_DENSE_ENGINES = ("dense", "stacked")
# A stack of layers needs little memory a row, and its products are quicker on many.
_DENSE_EVALUATION_ROWS = 512
# Seeds times rows times parameters. Below this a second thread gains nothing, and on a busy machine
# waiting for it can make a step a hundred times slower.
_LEAST_WORK_TO_SHARE = 4_000_000
# With fewer, a step takes as long as reading the weights does.
_FEWEST_ROWS_OF_WORK = 16


@dataclass(kw_only=True)
class StepBuilder:
    experiment: Experiment
    runtime: Runtime
    info: DataInfo
    source: BatchSource

    def __post_init__(self) -> None:
        experiment, self._function = self.experiment, None
        self.total_steps = total_steps(experiment.train, self.source.steps_per_epoch)
        if experiment.trains and (part := experiment.step_function):
            like = torch.zeros((), dtype=float_type(experiment), device=self.source.device)
            self._function = functions.make_function("train.step_function", part, self.info, like)

    def learner(self, model: nn.Module, objective: Objective, orders_masks: bool) -> Learner:
        experiment, source, step = self.experiment, self.source, self._function
        trained: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad and experiment.trains
        }
        if experiment.trains and not trained:
            raise InputError(
                "it has nothing to train. Remove [train] to only evaluate it.", key="model"
            )
        schedule_for = building.schedule_maker(experiment, source, self.total_steps)
        if (experiment.scheduling.warmup_steps or 0) >= max(1, self.total_steps):
            warn(f"The run's {self.total_steps:,} steps end before its warm-up does.")
        self._check_epoch_counters()
        fused = self.runtime.device.backend.fused_optimizers
        optimizers = building.make_optimizers(experiment, model, trained, fused, schedule_for)
        if DEFAULT not in optimizers.by_name and (idle := building.unused_keys(experiment)):
            warn(f"optimizer.{idle[0]} is not used: every parameter is under [optimizers].")
        if optimizers.first.needs_closure and source.steps_per_epoch != 1:
            warn(
                f"{experiment.optimizer.name} expects the same rows at every step. "
                'Set train.batch_size = "all".'
            )
        source.numbers_rows = objective.takes_rows
        has_state = functions.takes("state", step, positional=3) if step else objective.takes_state
        return Learner(
            model=model,
            objective=objective,
            parameters=trained,
            optimizers=optimizers,
            carried=Carried(source.device) if has_state and experiment.trains else None,
            device=source.device,
            precision=experiment.train.precision,
            clip_norm=experiment.train.clip_norm,
            orders_masks=orders_masks,
        )

    def _check_epoch_counters(self) -> None:
        experiment, train = self.experiment, self.experiment.train
        if not train.steps or train.steps > (self.source.steps_per_epoch or train.steps):
            return
        short = "The run ends within its first epoch, so"
        if building.counts_epochs(experiment):
            warn(f"{short} the scheduler never acts: {building.to_count_steps(experiment)}.")
        if not train.evaluate_every_steps and (train.early_stop or building.is_plateau(experiment)):
            warn(f"{short} no patience can run out: set train.evaluate_every_steps.")

    def engine(
        self,
        learner: Learner,
        seeds: int,
        writers: Sequence[Named],
        profiler: Profiler | None,
        resumed: RunRecord | None,
    ) -> Engine:
        """Also settles the threads. The runtime puts their count back."""
        experiment, source, device = self.experiment, self.source, self.runtime.device
        phase: Phase = profiler.phase if profiler else nullcontext
        if self._function:
            return OwnStep(self._function, learner, source, self.total_steps, phase)
        if profiler:
            eager = Eager(learner, source, phase)
            note(
                f"{spelling.switch('profile')} uses the eager engine, whose step "
                "has separate parts."
            )
            return eager
        wanted = experiment.train.engine if experiment.trains else "eager"
        then = resumed and (resumed.experiment["train"]["engine"], resumed.engine, resumed.device)
        if wanted == "auto" and then == ("auto", "eager", device.describe()):
            # Another engine may since have learnt to run it, and would round differently.
            wanted = "eager"
        if source.frozen_body:
            wanted = "eager"
        job = choice.Job(
            learner=learner,
            batch_source=source,
            device=device,
            steps=self.total_steps,
            seeds=seeds,
            writers=writers,
        )
        engine = choice.choose(wanted, job)
        rows = max(source.rows(0), _FEWEST_ROWS_OF_WORK)
        work = seeds * rows * sum(p.numel() for p in learner.parameters.values())
        is_tiny = engine.name in _DENSE_ENGINES and work < _LEAST_WORK_TO_SHARE
        had_threads = resumed and resumed.engine == engine.name and resumed.threads > 1
        if is_tiny and not (experiment.device.threads or had_threads):
            torch.set_num_threads(1)
        return engine

    def evaluator(
        self, learner: Learner, decoder: Decoder, engine: Engine, scored: Iterable[Split]
    ) -> Evaluator:
        batch_source = self.source
        has_modes = isinstance(engine, Dense) and engine.has_modes
        is_in_memory = all(isinstance(s, TensorSplit) for s in (batch_source.split, *scored))
        # Otherwise a row's score may depend on its batch, as a Dataset's random draws do.
        is_simple = engine.name in _DENSE_ENGINES and is_in_memory and not has_modes
        is_on_device = self.runtime.device.torch_device != CPU
        # Soft labels look like amounts until the loss is tried.
        info = (
            replace(self.info, task=decoder.task) if self.info.task == "regression" else self.info
        )
        return Evaluator(
            learner=learner,
            batch_source=batch_source,
            decoder=decoder,
            metrics=functions.make_metrics(self.experiment, self.runtime.context.registry, info),
            runtime=self.runtime,
            seed=self.experiment.seed,
            batch_size=max(batch_source.batching.size, _DENSE_EVALUATION_ROWS if is_simple else 0),
            may_enlarge=(
                is_on_device and bool(learner.objective.built_in) and is_static(learner.model)
            ),
            target_shift=(batch_source.preprocessor.spec.target_mean or [0.0])[0],
            is_plain=is_simple and not self.experiment.metrics,
        )
