"""Builds a Training from an experiment, and checks it. Writes nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpurun.callbacks.dispatch import Callbacks
from gpurun.callbacks.profiling import Profiler
from gpurun.callbacks.run_view import RunView
from gpurun.checks import conflicts, first_batch, first_evaluation
from gpurun.config.experiment import Experiment
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, Message
from gpurun.data import loading, sources
from gpurun.data.batch_source import BatchSource
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.data.splits import LoadedData, Split
from gpurun.engines import Declined, layout
from gpurun.model import functions
from gpurun.model.building import (
    ModelBuilder,
    as_the_model_sees,
    float_type,
    has_given_weights,
    model_files,
)
from gpurun.model.losses import is_over_labels
from gpurun.model.objective import Objective
from gpurun.model.state import untouched
from gpurun.optim.progress import Progress
from gpurun.process.explain import explaining
from gpurun.runtime.randomness import derive
from gpurun.runtime.runtime import Runtime
from gpurun.setup import feature_cache, loss, model_defaults, task
from gpurun.setup.outputs import Decoders, OutputReader
from gpurun.setup.scaling import fit_preprocessing
from gpurun.start_from import coding, leaks
from gpurun.start_from.weights import EarlierRun, load_first_weights
from gpurun.training.stepping import StepBuilder
from gpurun.training.timetable import Timetable
from gpurun.training.training import Leak, Training
from gpurun.usercode.loader import CodeSnapshot

_Working = tuple[nn.Module, Objective, PreprocessSpec, Decoders]


class _Made(NamedTuple):
    model: nn.Module
    spec: PreprocessSpec
    warnings: list[str]
    generators: dict[str, Tensor]


def build(
    experiment: Experiment,
    runtime: Runtime,
    *,
    resumed: EarlierRun | None = None,
    seeds: int = 1,
    callbacks: Sequence[Callback] = (),
    profile: bool = False,
) -> Training:
    """`resumed` is this run as it was stored, whose checkpoint will replace start_from.

    `seeds` counts those that may train together, this one included. `callbacks` are the caller's.
    """
    with explaining(InputError, experiment.label), Inbox() as inbox:
        earlier = resumed or EarlierRun.find(experiment, runtime.context.runs_dir)
        experiment = model_defaults.as_trained(experiment, earlier)
        code = experiment.snapshot()
        loaded = loading.load(experiment, runtime, earlier)
        builder, (model, objective, spec, decoders) = _begin(experiment, runtime, loaded, earlier)
        experiment, info, warn = builder.experiment, builder.info, builder.warnings.append
        note = builder.notes.append
        if not resumed:
            builder.start_from(model, code)
        traced = coding.trace(experiment, loaded, builder.splits, model, decoders, earlier, warn)
        named = [functions.make_callback(p, warn) for p in experiment.callbacks]
        writers = [each for each in named if not each.callback.reads_only]
        orders_masks = not writers and builder.lay_out(model, objective, spec)
        source, splits = builder.batches(model, objective, spec)
        steps = StepBuilder(experiment=experiment, runtime=runtime, info=info, source=source)
        learner = steps.learner(model, objective, orders_masks)
        conflicts.check_step(experiment, learner, loaded.splits, runtime.ranks.size)
        # A run that began without kept features goes on so, since they may round differently.
        if not resumed or resumed.data.get("keeps_features"):
            source.frozen_body = feature_cache.frozen_body(
                experiment, runtime, loaded, learner, source, splits, bool(writers), note
            )
        profiler = Profiler(runtime, steps.total_steps) if profile else None
        engine = steps.engine(
            learner, seeds, writers, profiler, resumed.record if resumed else None
        )
        evaluator = steps.evaluator(learner, decoders.for_metrics, engine, splits.values())
        builder.notes += first_evaluation.rehearse(
            evaluator, splits, decoders.doubt, bool(resumed), warn
        )
        early_stop, plateau = loss.monitors(experiment, learner, splits, evaluator.metrics)
        progress, names = Progress(), [metric.name for metric in evaluator.metrics]
        run = RunView(learner, source, splits, progress, names)
        core = [each for each in (plateau, early_stop, profiler, *callbacks) if each]
        runtime.generators.seed(derive(experiment.seed, "training", runtime.ranks.rank))
        inbox.waiting[:0] = [Message("note", t) for t in builder.notes] + [
            Message("warning", t) for t in builder.warnings
        ]
        return Training(
            experiment=experiment,
            runtime=runtime,
            code=code,
            files={**loaded.files, **builder.files.contents},
            loaded=loaded,
            info=as_the_model_sees(info, spec),
            batch_source=source,
            timetable=Timetable(experiment, source, is_monitored=bool(early_stop or plateau)),
            splits=splits,
            learner=learner,
            engine=engine,
            evaluator=evaluator,
            decoder=decoders.for_predictions,
            lineage=traced,
            leaks=builder.leaks,
            callbacks=Callbacks(run, runtime, experiment.seed, core, named),
            early_stop=early_stop,
            plateau=plateau,
            profiler=profiler,
            progress=progress,
            inbox=inbox,
        )


def _begin(
    experiment: Experiment, runtime: Runtime, loaded: LoadedData, earlier: EarlierRun | None
) -> tuple["_Builder", _Working]:
    """Spares a slow Dataset the pass that counts its classes, where the model has one output for
    each class in a sample. Any higher label is then an error, which the check of each batch finds.
    """
    first = None
    if sample := task.label_sample(experiment, loaded):
        # A fault is met again below, and told with the true count.
        with suppress(Exception):
            first = _Builder(experiment, runtime, loaded, earlier, sample)
            if first.info.task == "classification":
                working = first.working_model()
                if first.classes_put_out == first.info.outputs:
                    return first, working
        runtime.generators.seed(0)
    builder = _Builder(experiment, runtime, loaded, earlier, loaded)
    return builder, builder.working_model(first.made if first else None)


class _Builder:
    """The steps of `build`, which gather the notes and warnings for the user."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        loaded: LoadedData,
        earlier: EarlierRun | None,
        described: LoadedData,
    ) -> None:
        self.classes_put_out: int | None = None
        self.made: _Made | None = None
        self.notes = [*experiment.notes, *runtime.notes, *loaded.data.notes]
        self.warnings = list(loaded.warnings)
        self.leaks: dict[str, Leak] = {}
        registry = runtime.context.registry
        conflicts.check_data(experiment, loaded.splits, runtime.ranks.size)
        experiment = sources.follow_the_data(experiment, loaded.splits["train"], self.notes.append)
        sources.check_workers(experiment, loaded, self.notes.append, self.warnings.append)
        sources.check_streams(loaded.splits, self.warnings.append)
        experiment, info = loss.settle(experiment, registry, described, earlier, self.notes.append)
        experiment = model_defaults.for_the_data(experiment, loaded.data, info, self.notes.append)
        self.files = model_files(experiment, earlier)
        self.experiment, self.runtime, self.loaded, self.info = experiment, runtime, loaded, info
        self.settings, self.device, self.earlier = experiment.train, runtime.device, earlier
        self.reader = OutputReader(
            experiment, info, earlier.decoder if earlier else None, bool(loaded.data.task)
        )
        self.splits = task.with_validation(loaded.splits, experiment, info, self.notes.append)

    def _model_builder(self, objective: Objective) -> ModelBuilder:
        known = self.experiment, self.runtime, self.info
        return ModelBuilder(*known, objective, self.splits["train"], self.reader, self.files)

    def working_model(self, made: _Made | None = None) -> _Working:
        """A model that was `made` is kept: a second call of the user's code may give another."""
        experiment, info, warn = self.experiment, self.info, self.warnings.append
        train = self.splits["train"]
        said = list(made.warnings) if made else []
        data, earlier = self.loaded.data, self.earlier
        spec = (
            made.spec
            if made
            else fit_preprocessing(experiment, data, info, train, earlier, said.append)
        )
        like = torch.zeros((), dtype=float_type(experiment), device=self.device.torch_device)
        objective = functions.make_objective(experiment, info, train, like)
        if experiment.deterministic:
            objective = replace(objective, flattens_labels=is_over_labels(objective.loss))
        model_builder = self._model_builder(objective)
        if made:
            model = made.model
            tried = self.reader.try_model(model, objective, partial(model_builder.sample, spec))
            self.runtime.generators.restore(made.generators)
        else:
            model, spec, tried = model_builder.working_model(spec, said.append)
        self.made = _Made(model, spec, said, self.runtime.generators.state())
        self.warnings += said
        objective, output = tried.objective, tried.scored.output
        if spec.flatten and not experiment.preprocess.flatten:
            self.notes.append(
                f"The model takes flat rows, so each {info.input_shape} is flattened."
            )
        decoders = self.reader.decoders(model, tried, model_builder.sample_on_host(spec), warn)
        decoder = decoders.for_predictions
        if isinstance(output, Tensor) and decoder.gives_labels and decoder.task == info.task:
            output = decoder.arranged(output)
            self.classes_put_out = output.shape[1] if output.ndim > 1 else None
            self.splits = first_batch.check_labels(
                self.splits, info, objective, output, decoders.padding, warn
            )
        if decoders.padding is not None:
            if decoders.padding != objective.ignored:
                self.notes.append(
                    f"The loss skips the label {decoders.padding}, so the metrics do."
                )
            objective = replace(objective, ignored=decoders.padding)
        if experiment.model.code and objective.loss is not None:
            sample = model_builder.sample(spec)
            first_batch.check_repeatable(model, objective, sample, self.runtime.generators, warn)
        if objective.can_score and not (objective.built_in or train.has_whole_batches):
            first_batch.check_mean(
                model, objective, tried.scored, partial(model_builder.sample, spec), warn
            )
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        if is_trainable and not (experiment.trains or has_given_weights(experiment)):
            warn("There is no training and no start_from, so the weights are untrained.")
        promises_bits = experiment.trains and experiment.deterministic
        if promises_bits and (lost := self.device.backend.unsaved_state(model)):
            warn(f"If this run is stopped, it will not resume bit for bit: {lost}.")
        return model, objective, spec, decoders

    def start_from(self, model: nn.Module, code: CodeSnapshot) -> None:
        experiment, earlier, warn = self.experiment, self.earlier, self.warnings.append
        if experiment.start_from:
            load_first_weights(model, experiment.start_from, earlier, self.info, warn)
        self.warnings += leaks.tested_on_trained(experiment, self.loaded)
        if earlier:
            dataset = experiment.dataset.table(code.folders)
            self.leaks = leaks.warnings(earlier, experiment, dataset, self.loaded, self.splits)
            self.warnings += [leak.warning for leak in self.leaks.values()]
            self.warnings += coding.other_coding(earlier, self.loaded, self.info)

    def lay_out(self, model: nn.Module, objective: Objective, spec: PreprocessSpec) -> bool:
        """Returns whether dropout must then be made to draw its usual masks."""
        experiment, settings = self.experiment, self.settings
        suits_device = settings.precision in self.device.backend.channels_last
        is_plain = settings.engine == "eager" or experiment.step_function
        if is_plain or not suits_device or not layout.could_gain(model):
            return False
        sample = self._model_builder(objective).sample
        try:
            for each in (experiment.optimizer, *experiment.optimizers.values()):
                is_torchs = each.name.startswith("torch.optim") and "LBFGS" not in each.name
                if not (each.core_name or is_torchs):
                    raise Declined(f"the optimizer {each.name} may take a `.view` of a weight")
            with untouched(objective.module):
                reorders = layout.use_channels_last(
                    model, lambda trial: objective(trial, sample(spec)).scalars["loss"]
                )
        except Declined as reason:
            self.notes.append(f"The convolutions miss a faster layout: {reason}.")
            return False
        return reorders and settings.engine != "compile"

    def batches(
        self, model: nn.Module, objective: Objective, spec: PreprocessSpec
    ) -> tuple[BatchSource, dict[str, Split]]:
        """The training batches, and the splits to score."""
        experiment, note = self.experiment, self.notes.append
        splits = sources.on_device(self.splits, spec, self.device, note)
        train, preprocessor = splits.pop("train"), Preprocessor(spec, float_type(experiment))
        source = sources.make_source(
            train, preprocessor, model, self.info, experiment, self.runtime
        )
        if not experiment.trains and not splits:
            splits["train"] = replace(train)
        if splits and not experiment.is_scored:
            note(f"The {' and '.join(splits)} rows are not scored: name a train.loss or objective.")
            splits = {}
        size, most = source.batching.size, self.settings.evaluate_batches
        return source, sources.to_score(splits, size, most, objective.takes_state)
