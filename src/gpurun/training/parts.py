"""Builds the parts of a Training around its model: batches, learner, engine and evaluator."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from gpurun.callbacks.building import make_callback, make_monitors
from gpurun.callbacks.dispatch import Callbacks, Named
from gpurun.callbacks.monitors import Scores
from gpurun.callbacks.profiling import Profiler
from gpurun.callbacks.run_view import RunView
from gpurun.checks import answers, conflicts, first_evaluation
from gpurun.config.experiment import Experiment
from gpurun.contract import spelling
from gpurun.contract.callback import Callback
from gpurun.contract.copies import Array
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, note, warn
from gpurun.data import sources
from gpurun.data.batch_source import BatchSource, Feed, Preparer
from gpurun.data.kinds.split import CPU, NoHoldOut, Split
from gpurun.data.loading import LoadedData
from gpurun.data.preprocessing import Preprocessor
from gpurun.engines import choice, layout
from gpurun.engines.dense import Dense
from gpurun.engines.eager import Eager, Phase
from gpurun.engines.engine import Engine
from gpurun.engines.own_step import OwnStep
from gpurun.engines.static_models import is_static
from gpurun.evaluation.building import make_metrics, needed_classes
from gpurun.evaluation.evaluator import Evaluator
from gpurun.model import functions
from gpurun.model.building import float_type
from gpurun.model.carried import Carried
from gpurun.optim import building
from gpurun.optim.learner import Learner
from gpurun.optim.named_optimizers import DEFAULT
from gpurun.optim.progress import Progress
from gpurun.runtime.randomness import derive
from gpurun.runtime.runtime import Runtime
from gpurun.setup.deciding import Prepared
from gpurun.setup.feature_cache import find_frozen_body
from gpurun.setup.setup import train_settings
from gpurun.setup.stored import ResumedRun
from gpurun.setup.validation import of_remaining_rows, training_splitter
from gpurun.training.timetable import Timetable
from gpurun.training.training import Origin, Training

StepFunction = Callable[..., Any]

_DENSE_ENGINES = ("dense", "stacked")
# A stack of layers needs little memory a row, and its products are quicker on many.
_DENSE_EVALUATION_ROWS = 512
# Seeds times rows times parameters. Below this a second thread gains nothing, and on a busy machine
# waiting for it can make a step a hundred times slower.
_LEAST_WORK_TO_SHARE = 4_000_000
# With fewer, a step takes as long as reading the weights does.
_FEWEST_ROWS_OF_WORK = 16


class Parts:
    """Holds what is settled once the model is ready. Each method builds one part from that."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        loaded: LoadedData,
        prepared: Prepared,
        splits: Mapping[str, Split],
        seeds: int,
        resumed: ResumedRun | None = None,
    ) -> None:
        self.experiment = experiment
        self.runtime = runtime
        self.loaded = loaded
        self.prepared = prepared
        self.splits = splits
        self.seeds = seeds
        self.resumed = resumed
        self.setup = prepared.setup
        self.settings = train_settings(experiment, prepared.setup.settings)
        self.model = prepared.first_batch.model
        self.objective = prepared.first_batch.objective

    def assemble(
        self, origin: Origin, inbox: Inbox, callbacks: Sequence[Callback], profile: bool = False
    ) -> Training:
        experiment = self.experiment
        runtime = self.runtime
        named = [make_callback(part) for part in experiment.callbacks]
        writers = [each for each in named if not each.callback.reads_only]
        orders_masks = not writers and self._use_channels_last()
        source, others = self._batches(has_writers=bool(writers))
        scored = others if experiment.is_scored else {}
        step_function = self._step_function()
        learner = self._learner(source, step_function, orders_masks)
        conflicts.check_step(experiment, learner, self.loaded.splits, runtime.ranks.size)
        profiler = Profiler(runtime, self._total_steps(source)) if profile else None
        engine = self._engine(learner, source, step_function, writers, profiler)
        evaluator = self._evaluator(learner, source, engine, scored)
        self._explain_missing_scores(others, evaluator)
        scores = Scores(
            experiment=experiment,
            splits=scored,
            metrics=evaluator.metrics,
            scalars=evaluator.scalar_names,
        )
        early_stop, plateau, followed = make_monitors(experiment, learner, scores)
        progress = Progress()
        metric_names = [metric.name for metric in evaluator.metrics]
        view = RunView(learner, source, others, progress, metric_names, self._draw_folds)
        view.chosen_by = {score.name: score.key for score in reversed(followed)}
        core = [each for each in (plateau, profiler, *callbacks) if each]
        is_monitored = bool(early_stop or plateau)
        runtime.generators.seed(0)
        first_rows = replace(self.prepared.first_batch.rows, split=self.splits["train"])
        check_rows = answers.choose_rows(first_rows)
        runtime.generators.seed(derive(experiment.seed, "training", runtime.ranks.rank))
        return Training(
            experiment=experiment,
            runtime=runtime,
            setup=self.setup,
            origin=origin,
            files={**self.loaded.files, **self.prepared.model_files},
            loaded=self.loaded,
            check_rows=check_rows,
            batch_source=source,
            timetable=Timetable(self.settings, experiment.trains, source, is_monitored),
            splits=scored,
            unseen=self._unseen_rows(scored),
            learner=learner,
            engine=engine,
            threads=self._threads(learner, source, engine),
            evaluator=evaluator,
            callbacks=Callbacks(
                view,
                runtime,
                experiment.seed,
                core,
                named,
                scheduled=learner.optimizers.scheduled,
                holds_to_promises=not experiment.has_old_rules,
            ),
            scores=scores,
            followed=followed,
            early_stop=early_stop,
            plateau=plateau,
            profiler=profiler,
            progress=progress,
            inbox=inbox,
        )

    def _explain_missing_scores(self, others: Mapping[str, Split], evaluator: Evaluator) -> None:
        """Says why a run will give no scores, where its user is likely to expect some."""
        experiment = self.experiment
        if others and not (experiment.is_scored or experiment.callbacks):
            note(f"The {' and '.join(others)} rows are not scored: name a train.loss or objective.")
        metrics = evaluator.metrics
        has_accuracy = any(metric.name == "accuracy" for metric in metrics)
        is_warned = any(metric.is_asked_for for metric in metrics)
        has_plain_loss = self.objective.loss is not None or self.objective.is_models_loss
        if others or is_warned or not (has_accuracy and has_plain_loss and experiment.dataset.code):
            return
        text = (
            "No accuracy is given: the data has only training rows. Name its test rows too, as in "
            'dataset = {train = "a.py:train_loader", test = "a.py:test_loader"}'
        )
        with suppress(NoHoldOut):
            conflicts.check_hold_out(experiment, self.splits["train"])
            text += ", or hold some out with train.validation = 0.1"
        note(f"{text}.")

    def _draw_folds(self, count: int) -> Array:
        """Returns the part of each row that the run trains on."""
        train = self.prepared.given_splits["train"]
        splitter = training_splitter(self.experiment, self.loaded, train, self.setup.info)
        splitter = of_remaining_rows(splitter, self.setup.held_out)
        return splitter.parts(count, self.experiment.seed, b"parts")

    def _unseen_rows(self, scored: Mapping[str, Split]) -> dict[str, Split]:
        """Returns the other rows of each split that repeats some training rows."""
        if not self.experiment.trains:
            return {}
        unseen = {}
        for name, is_trained in self.loaded.repeats.trained_on.items():
            if name in scored and not is_trained.all():
                others = self.splits[name].subset(torch.from_numpy(~is_trained))
                unseen[name] = others.at_most(len(scored[name]), self.objective.takes_state)
        return unseen

    def _use_channels_last(self) -> bool:
        """Returns whether the layout that the model is given would change dropout's masks."""
        return layout.use_channels_last(
            self.model,
            self.objective,
            first_batch=self.prepared.first_batch.rows.on_device,
            experiment=self.experiment,
            settings=self.settings,
            runtime=self.runtime,
        )

    def _batches(self, has_writers: bool) -> tuple[BatchSource, dict[str, Split]]:
        """Returns the source of the training batches, and the other splits."""
        experiment = self.experiment
        runtime = self.runtime
        spec = self.setup.preprocess
        others = sources.on_device(self.splits, spec, runtime.device)
        train = others.pop("train")
        batching = sources.choose_batching(train, self.settings, self.model, runtime.ranks.size)
        plan = sources.plan_source(train, batching, experiment, self.settings, self.setup.info)
        others = self._to_score(train, others, batching.size)
        scored = others if experiment.is_scored else {}
        preprocessor = Preprocessor(spec, float_type(experiment))
        preparer = Preparer(preprocessor, experiment.preprocess, experiment.seed, runtime.device)
        frozen_body = None
        # A run that began without kept features goes on so, since they may round differently.
        if not self.resumed or self.resumed.trace.keeps_features:
            frozen_body = find_frozen_body(
                experiment,
                runtime,
                self.model,
                self.objective,
                {**scored, "train": train},
                prepare=preparer,
                steps_per_epoch=plan.steps_per_epoch,
                is_data_deterministic=self.loaded.data.deterministic,
                has_writers=has_writers,
            )
        feed = Feed(
            batching=batching,
            preparer=preparer,
            settings=self.settings,
            seed=experiment.seed,
            runtime=runtime,
            frozen_body=frozen_body,
            numbers_rows=self.objective.takes_rows,
        )
        return plan.build(feed), others

    def _to_score(
        self, train: Split, others: dict[str, Split], batch_size: int
    ) -> dict[str, Split]:
        """Returns the splits to score, each cut to train.evaluate_batches."""
        splits = others
        if not self.experiment.trains and not others:
            # A copy, which the source does not take for its own.
            splits = {"train": replace(train)}
        batches = self.settings.evaluate_batches
        if not batches:
            return splits
        return {
            name: split.at_most(batches * split.batch_size(batch_size), self.objective.takes_state)
            for name, split in splits.items()
        }

    def _total_steps(self, source: BatchSource) -> int:
        return self.settings.total_steps(source.steps_per_epoch)

    def _step_function(self) -> StepFunction | None:
        part = self.experiment.step_function
        if not (part and self.experiment.trains):
            return None
        device = self.runtime.device.torch_device
        like = torch.zeros((), dtype=float_type(self.experiment), device=device)
        return functions.make_function("train.step_function", part, self.setup.data_info, like)

    def _learner(
        self, source: BatchSource, step_function: StepFunction | None, orders_masks: bool
    ) -> Learner:
        experiment = self.experiment
        trained: dict[str, torch.Tensor] = {}
        if experiment.trains:
            trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if experiment.trains and not trained:
            problem = "it has nothing to train. Remove [train] to only evaluate it."
            raise InputError(problem, key="model")
        schedule_for = building.schedule_maker(experiment, source, self._total_steps(source))
        self._warn_of_a_short_run(source)
        fused = self.runtime.device.backend.fused_optimizers
        optimizers = building.make_optimizers(experiment, self.model, trained, fused, schedule_for)
        unused = building.unused_keys(experiment)
        if unused and DEFAULT not in optimizers.by_name:
            warn(f"optimizer.{unused[0]} is not used: every parameter is under [optimizers].")
        if optimizers.first.needs_closure and source.steps_per_epoch != 1:
            warn(
                f"{experiment.optimizer.name} expects the same rows at every step. "
                'Set train.batch_size = "all".'
            )
        takes_state = self.objective.takes_state
        if step_function:
            takes_state = functions.takes("state", step_function, positional=3)
        carried = Carried(source.device) if takes_state and experiment.trains else None
        return Learner(
            model=self.model,
            objective=self.objective,
            parameters=trained,
            optimizers=optimizers,
            carried=carried,
            device=source.device,
            precision=self.settings.precision,
            clip_norm=self.settings.clip_norm,
            orders_masks=orders_masks,
        )

    def _warn_of_a_short_run(self, source: BatchSource) -> None:
        experiment = self.experiment
        settings = self.settings
        steps = self._total_steps(source)
        if (experiment.scheduling.warmup_steps or 0) >= max(1, steps):
            warn(f"The run's {steps:,} steps end before its warm-up does.")
        if not settings.steps or steps > (source.steps_per_epoch or steps):
            return
        short = "The run ends within its first epoch, so"
        if building.counts_epochs(experiment):
            warn(f"{short} the scheduler never acts: {building.to_count_steps(experiment)}.")
        has_patience = settings.early_stop or building.is_plateau(experiment)
        if has_patience and not settings.evaluate_every_steps:
            warn(f"{short} no patience can run out: set train.evaluate_every_steps.")

    def _engine(
        self,
        learner: Learner,
        source: BatchSource,
        step_function: StepFunction | None,
        writers: Sequence[Named],
        profiler: Profiler | None,
    ) -> Engine:
        steps = self._total_steps(source)
        phase: Phase = profiler.phase if profiler else nullcontext
        if step_function:
            return OwnStep(step_function, learner, source, steps, phase)
        if profiler:
            profile = spelling.switch("profile")
            note(f"{profile} uses the eager engine, whose step has separate parts.")
            return Eager(learner, source, phase)
        wanted = self.settings.engine
        if not self.experiment.trains or source.frozen_body or self._has_been_eager():
            wanted = "eager"
        job = choice.Job(
            settings=self.settings,
            learner=learner,
            batch_source=source,
            device=self.runtime.device,
            steps=steps,
            seeds=self.seeds,
            writers=writers,
        )
        return choice.choose(wanted, job)

    def _has_been_eager(self) -> bool:
        """Whether "auto" gave this run the eager engine on this device before it was stopped.

        Another engine may since have learnt to run it, and would round differently.
        """
        if not self.resumed or self.settings.engine != "auto":
            return False
        record = self.resumed.record
        was_auto = record.experiment["train"]["engine"] == "auto"
        is_same_device = record.device == self.runtime.device.describe()
        return was_auto and record.engine == "eager" and is_same_device

    def _threads(self, learner: Learner, source: BatchSource, engine: Engine) -> int:
        """Returns how many threads to train with: one for a tiny model, unless it has had more."""
        usual = torch.get_num_threads()
        if engine.name not in _DENSE_ENGINES or self.experiment.device.threads:
            return usual
        record = self.resumed.record if self.resumed else None
        if record and record.engine == engine.name and record.threads > 1:
            return usual
        rows = max(source.rows(0), _FEWEST_ROWS_OF_WORK)
        parameters = sum(parameter.numel() for parameter in learner.parameters.values())
        return 1 if self.seeds * rows * parameters < _LEAST_WORK_TO_SHARE else usual

    def _evaluator(
        self, learner: Learner, source: BatchSource, engine: Engine, scored: Mapping[str, Split]
    ) -> Evaluator:
        """Builds the evaluator, and tries both an evaluation and a save."""
        experiment = self.experiment
        decoder = self.setup.metric_decoder
        info = self.setup.data_info
        train = self.splits["train"]
        if info.task == "regression" or decoder.task == "classification":
            # Soft or one-hot labels may show that they are classes only once the loss is tried.
            info = replace(info, task=decoder.task)
        metrics = make_metrics(experiment, self.runtime.context.registry, info)
        has_modes = isinstance(engine, Dense) and engine.has_modes
        is_in_memory = all(split.is_in_memory for split in (source.split, *scored.values()))
        # Otherwise a row's score may depend on its batch, as a Dataset's random draws do.
        is_simple = engine.name in _DENSE_ENGINES and is_in_memory and not has_modes
        batch_size = source.batching.size
        if is_simple:
            batch_size = max(batch_size, _DENSE_EVALUATION_ROWS)
        is_on_device = self.runtime.device.torch_device != CPU
        evaluator = Evaluator(
            learner=learner,
            batch_source=source,
            decoder=decoder,
            metrics=metrics,
            labels_a_row=info.outputs if info.task == "multi-label" else 0,
            needed_classes=needed_classes(metrics, train, self.setup.data_info, self.objective),
            runtime=self.runtime,
            seed=experiment.seed,
            batch_size=batch_size,
            may_enlarge=is_on_device and bool(self.objective.built_in) and is_static(self.model),
            target_shift=(self.setup.preprocess.target_mean or [0.0])[0],
            is_plain=is_simple and not experiment.metrics,
        )
        first_evaluation.check_saving(learner)
        return first_evaluation.with_computable_metrics(
            evaluator, scored, self.setup.doubt, is_resumed=bool(self.resumed)
        )
