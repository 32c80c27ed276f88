"""Builds a Training from an experiment, and checks it. Writes nothing."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from gpurun.assembly import description, leaks, lineage, loading, parts, probe, rehearsal, settling
from gpurun.assembly.modelling import ModelBuilder, as_the_model_sees, float_type
from gpurun.assembly.outputs import Decoders, OutputReader
from gpurun.assembly.preprocess import fit_preprocessing
from gpurun.assembly.start_from import EarlierRun, load_first_weights
from gpurun.contract.callback import Callback
from gpurun.contract.errors import InputError
from gpurun.engines import Declined, choice, layout
from gpurun.engines.eager import Eager
from gpurun.engines.static import is_static
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.usercode import CodeSnapshot, snapshot
from gpurun.process.explain import explaining
from gpurun.training.batch_source import BatchSource, scaling_device
from gpurun.training.callbacks import Callbacks
from gpurun.training.decoding import Decoder
from gpurun.training.evaluation import Evaluator
from gpurun.training.learner import Learner
from gpurun.training.model_state import untouched
from gpurun.training.objective import Objective
from gpurun.training.preprocessing import Preprocessor, PreprocessSpec
from gpurun.training.profiling import Profiler
from gpurun.training.progress import Progress
from gpurun.training.randomness import derive
from gpurun.training.run_view import RunView
from gpurun.training.runtime import Runtime
from gpurun.training.splits import CPU, LoadedData, Split, TensorSplit
from gpurun.training.training import Engine, Leak, Training

_DENSE_ENGINES = ("dense", "stacked")
# A stack of layers needs little memory a row, and its products are quicker on many.
_DENSE_EVALUATION_ROWS = 512
# Seeds times rows times parameters. Below this a second thread gains nothing, and on a busy machine
# waiting for it can make a step a hundred times slower.
_LEAST_WORK_TO_SHARE = 750_000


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
    with explaining(InputError, experiment.label):
        earlier = resumed or EarlierRun.find(experiment, runtime.context.runs_dir)
        code = snapshot(experiment.code_files)
        builder = _Builder(experiment, runtime, loading.load(experiment, runtime, earlier), earlier)
        experiment, loaded, info = builder.experiment, builder.loaded, builder.info
        warn = builder.warnings.append
        model, objective, spec, decoders = builder.working_model()
        if not resumed:
            builder.start_from(model, code)
        traced = lineage.trace(experiment, loaded, builder.splits, model, decoders, earlier, warn)
        named = [parts.make_callback(p, warn) for p in experiment.callbacks]
        writers = [each.name for each in named if not each.callback.reads_only]
        orders_masks = not writers and builder.lay_out(model, objective, spec)
        batch_source, splits = builder.batches(model, spec)
        learner = builder.learner(model, objective, batch_source, orders_masks)
        total_steps = experiment.train.epochs * batch_source.steps_per_epoch
        profiler = Profiler(runtime, total_steps) if profile else None
        engine = builder.engine(learner, batch_source, seeds, writers, profiler)
        evaluator = builder.evaluator(learner, batch_source, decoders.for_metrics, engine)
        builder.notes += rehearsal.rehearse(evaluator, splits, decoders.doubt, bool(resumed), warn)
        early_stop, plateau = settling.monitors(experiment, learner, splits, evaluator.metrics)
        progress, names = Progress(), [metric.name for metric in evaluator.metrics]
        run = RunView(learner, batch_source, splits, progress, experiment.train.batch_size, names)
        core = [each for each in (plateau, early_stop, profiler, *callbacks) if each]
        runtime.generators.seed(derive(experiment.seed, "training", runtime.ranks.rank))
        return Training(
            experiment=experiment,
            runtime=runtime,
            code=code,
            loaded=loaded,
            info=as_the_model_sees(info, spec),
            batch_source=batch_source,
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
            notes=builder.notes,
            warnings=builder.warnings,
        )


class _Builder:
    """The steps of `build`, which gather the notes and warnings for the user."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        loaded: LoadedData,
        earlier: EarlierRun | None,
    ) -> None:
        self.notes = [*experiment.notes, *runtime.notes, *loaded.data.notes]
        self.warnings: list[str] = []
        self.leaks: dict[str, Leak] = {}
        registry = runtime.context.registry
        experiment, info = settling.settle(experiment, registry, loaded, earlier, self.notes.append)
        self.experiment, self.runtime, self.loaded, self.info = experiment, runtime, loaded, info
        self.settings, self.device, self.earlier = experiment.train, runtime.device, earlier
        self.reader = OutputReader(
            experiment, info, earlier.decoder if earlier else None, bool(loaded.data.task)
        )
        self.splits = splits = dict(loaded.splits)
        if self.settings.validation and "validation" in splits:
            self.notes.append("train.validation is not used: the data has validation rows.")
        elif share := self.settings.validation:
            held = description.hold_out(splits["train"], share, info, experiment.seed)
            splits["train"], splits["validation"] = held

    def working_model(self) -> tuple[nn.Module, Objective, PreprocessSpec, Decoders]:
        experiment, info, warn = self.experiment, self.info, self.warnings.append
        train = self.splits["train"]
        spec = fit_preprocessing(experiment, self.loaded.data, info, train, self.earlier, warn)
        like = torch.zeros((), dtype=float_type(experiment), device=self.device.torch_device)
        objective = parts.make_objective(experiment, info, train, like)
        model_builder = ModelBuilder(experiment, self.runtime, info, objective, train, self.reader)
        model, spec, tried = model_builder.working_model(spec)
        objective, output = tried.objective, tried.scored.output
        if spec.flatten and not experiment.preprocess.flatten:
            self.notes.append(
                f"The model takes flat rows, so each {info.input_shape} is flattened."
            )
        decoders = self.reader.decoders(model, tried, model_builder.sample_on_host(spec), warn)
        decoder = decoders.for_predictions
        if isinstance(output, Tensor) and decoder.gives_labels and decoder.task == info.task:
            output = decoder.arranged(output)
            self.splits = probe.check_labels(
                self.splits, info, objective, output, decoders.padding, warn
            )
        if decoders.padding is not None:
            if decoders.padding != objective.ignored:
                self.notes.append(
                    f"The loss skips the label {decoders.padding}, so the metrics do."
                )
            objective = replace(objective, ignored=decoders.padding)
        if experiment.model.code and not objective.function:
            sample = model_builder.sample(spec)
            probe.check_repeatable(model, objective, sample, self.runtime.generators, warn)
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        if is_trainable and not (experiment.trains or experiment.start_from):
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
            self.warnings += lineage.other_coding(earlier, self.loaded, self.info)

    def lay_out(self, model: nn.Module, objective: Objective, spec: PreprocessSpec) -> bool:
        """Returns whether dropout must then be made to draw its usual masks."""
        experiment, settings, optimizer = self.experiment, self.settings, self.experiment.optimizer
        suits_device = settings.precision in self.device.backend.channels_last
        if settings.engine == "eager" or not suits_device or not layout.could_gain(model):
            return False
        train = self.splits["train"]
        sample = ModelBuilder(
            experiment, self.runtime, self.info, objective, train, self.reader
        ).sample
        try:
            if not (optimizer.core_name or optimizer.name.startswith("torch.optim")):
                raise Declined(f"the optimizer {optimizer.name} may take a `.view` of a weight")
            with untouched(objective.module):
                reorders = layout.use_channels_last(
                    model, lambda trial: objective(trial, sample(spec)).scalars["loss"]
                )
        except Declined as reason:
            self.notes.append(f"The convolutions miss a faster layout: {reason}.")
            return False
        return reorders and settings.engine != "compile"

    def batches(
        self, model: nn.Module, spec: PreprocessSpec
    ) -> tuple[BatchSource, dict[str, Split]]:
        """The training batches, and the splits to score."""
        splits = dict(self._on_device(spec))
        normalizes = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        batch_source = BatchSource(
            splits.pop("train"),
            Preprocessor(spec, float_type(self.experiment)),
            self.experiment,
            self.runtime,
            smallest_batch=2 * self.runtime.ranks.size if normalizes else 1,
        )
        if not self.experiment.trains and not splits:
            splits["train"] = batch_source.split
        return batch_source, splits

    def _on_device(self, spec: PreprocessSpec) -> dict[str, Split]:
        splits, device = self.splits, self.device
        held = [split for split in splits.values() if isinstance(split, TensorSplit)]
        if scaling_device(spec, device) == CPU or not held:
            return splits
        unmoved = [split for split in held if device.torch_device not in split.moved]
        sizes = {id(tensor): tensor.nbytes for split in unmoved for tensor in split.tensors}
        free = device.memory().free_bytes
        if free is not None and sum(sizes.values()) > free // 2:
            self.notes.append("The data would fill the device, so it is sent a batch at a time.")
            return splits
        return {n: s.to(device) if isinstance(s, TensorSplit) else s for n, s in splits.items()}

    def learner(
        self, model: nn.Module, objective: Objective, batch_source: BatchSource, orders_masks: bool
    ) -> Learner:
        experiment, per_epoch = self.experiment, batch_source.steps_per_epoch
        parameters: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad and experiment.trains
        }
        if experiment.trains and not parameters:
            raise InputError("model: it has nothing to train. Remove [train] to only evaluate it.")
        schedule = parts.make_schedule(experiment, per_epoch, self.settings.epochs)
        fused = self.device.backend.fused_optimizers
        return Learner(
            model=model,
            objective=objective,
            parameters=parameters,
            optimizer=parts.make_optimizer(
                experiment.optimizer, model, parameters, schedule, fused
            ),
            schedule=schedule,
            device=self.device.torch_device,
            precision=self.settings.precision,
            clip_norm=self.settings.clip_norm,
            orders_masks=orders_masks,
        )

    def engine(
        self,
        learner: Learner,
        batch_source: BatchSource,
        seeds: int,
        writers: Sequence[str],
        profiler: Profiler | None,
    ) -> Engine:
        """Also settles the threads. The runtime puts their count back."""
        if profiler:
            self.notes.append("--profile uses the eager engine, whose step has separate parts.")
            return Eager(learner, batch_source, profiler.phase)
        wanted = self.settings.engine if self.experiment.trains else "eager"
        engine = choice.choose(wanted, learner, batch_source, self.device, seeds, writers)
        work = seeds * batch_source.rows(0) * sum(p.numel() for p in learner.parameters.values())
        is_tiny = engine.name in _DENSE_ENGINES and work < _LEAST_WORK_TO_SHARE
        if is_tiny and not self.experiment.device.threads:
            torch.set_num_threads(1)
        return engine

    def evaluator(
        self, learner: Learner, batch_source: BatchSource, decoder: Decoder, engine: Engine
    ) -> Evaluator:
        is_dense = engine.name in _DENSE_ENGINES
        is_in_memory = isinstance(batch_source.split, TensorSplit)
        is_on_device = self.device.torch_device != CPU
        # Soft labels look like amounts until the loss is tried.
        info = (
            replace(self.info, task=decoder.task) if self.info.task == "regression" else self.info
        )
        return Evaluator(
            learner=learner,
            batch_source=batch_source,
            decoder=decoder,
            metrics=parts.make_metrics(self.experiment, self.runtime.context.registry, info),
            runtime=self.runtime,
            seed=self.experiment.seed,
            batch_size=max(self.settings.batch_size, _DENSE_EVALUATION_ROWS if is_dense else 0),
            may_enlarge=(
                is_on_device and bool(learner.objective.built_in) and is_static(learner.model)
            ),
            target_shift=(batch_source.preprocessor.spec.target_mean or [0.0])[0],
            is_plain=is_dense and is_in_memory and not self.experiment.metrics,
        )
