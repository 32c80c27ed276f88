"""The second phase of checking: the code, the data and the model, put together."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gpurun.assembly import description, loading, parts, probe
from gpurun.assembly.modelling import Fitting, as_the_model_sees, float_type
from gpurun.assembly.recipe import fit_recipe
from gpurun.assembly.stage import Stage
from gpurun.assembly.watches import make_watches
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.engines import choice, layout
from gpurun.engines.static import is_static
from gpurun.experiment.experiment import BuiltIn, Code, Experiment, Plugged
from gpurun.experiment.settings import LOSSES
from gpurun.experiment.usercode import Loader, Snapshot, snapshot
from gpurun.explain import explaining
from gpurun.store.tensors import load_weights as read_weights
from gpurun.training.evaluation import Evaluator
from gpurun.training.feed import Feed, scaling_device
from gpurun.training.learner import Learner, load_weights
from gpurun.training.loop import Training
from gpurun.training.objective import DEFAULT_LOSSES, Decoder, Objective
from gpurun.training.preprocessing import Preprocessor, Recipe
from gpurun.training.randomness import Generators, derive
from gpurun.training.schedules import Schedule
from gpurun.training.splits import CPU, Split, TensorSplit

# A stack of layers needs little memory a row, and its products are quicker on many.
_DENSE_EVALUATION_ROWS = 512
# Seeds times rows times parameters. Below this a second thread gains nothing, and on a busy machine
# waiting for it can make a step a hundred times slower.
_LEAST_WORK_TO_SHARE = 750_000


@dataclass(frozen=True, kw_only=True)
class Assembly:
    experiment: Experiment
    """With the loss filled in."""
    training: Training
    info: DataInfo
    """As the model got it."""
    loaded: loading.Loaded
    code: Snapshot
    notes: list[str]
    warnings: list[str]


def assemble(
    experiment: Experiment,
    stage: Stage,
    first_weights: Path | None = None,
    inherited: Recipe | None = None,
    seeds: int = 1,
) -> Assembly:
    """`inherited` has the scaling that earlier weights expect.

    `seeds` counts those that may train together with this one, itself included.
    """
    with explaining(InputError, experiment.label):
        return _Assembler(experiment, stage).assemble(first_weights, inherited, seeds)


class _Assembler:
    def __init__(self, experiment: Experiment, stage: Stage) -> None:
        self.experiment, self.stage = experiment, stage
        self.device, self.dtype = stage.placement.torch_device, float_type(experiment)
        self.generators = Generators(stage.placement)
        self.loader = Loader()
        self.notes = list(stage.notes)
        self.warnings: list[str] = []

    def assemble(
        self, first_weights: Path | None, inherited: Recipe | None, seeds: int
    ) -> Assembly:
        code, warn = snapshot(self.experiment.code_files), self.warnings.append
        loaded = loading.load(self.experiment, self.loader, self.generators, self.stage.host)
        self.notes += loaded.data.notes
        info, splits = self.describe(loaded)
        experiment, train = self.experiment, splits["train"]
        recipe = fit_recipe(experiment.preprocess, loaded.data, info, train, inherited)
        like = torch.zeros((), dtype=self.dtype, device=self.device)
        objective = parts.make_objective(experiment, self.loader, info, train, like)
        fitting = Fitting(experiment, self.loader, self.stage.placement, info, objective, train)
        model, recipe, scored = fitting.working_model(recipe)
        if recipe.flatten and not experiment.preprocess.flatten:
            self.notes.append(
                f"The model takes flat rows, so each {info.input_shape} is flattened."
            )
        decoder = probe.make_decoder(experiment, info, scored, warn)
        splits = probe.check_labels(splits, info, objective, scored.output, warn)
        if isinstance(experiment.model, Code) and not objective.function:
            probe.check_repeatable(model, objective, fitting.sample(recipe), self.generators, warn)
        del scored
        if first_weights:
            load_weights(model, read_weights(first_weights), f"start_from ({first_weights})")
        elif not experiment.trains and any(p.requires_grad for p in model.parameters()):
            warn("There is no [train] table and no start_from, so the weights are untrained.")
        backend, settings = self.stage.placement.backend, experiment.train
        if (
            experiment.trains
            and experiment.deterministic
            and (lost := backend.unsaved_state(model))
        ):
            warn(f"If this run is stopped, it will not resume bit for bit: {lost}.")
        if settings.engine != "eager" and settings.precision in backend.channels_last:
            why = layout.use_channels_last(
                model, lambda trial: objective(trial, fitting.sample(recipe)).scalars["loss"]
            )
            self.notes += [f"The convolutions miss a faster layout: {why}."] * bool(why)
        training = self.training(model, objective, recipe, splits, info, decoder, seeds)
        self.generators.seed(derive(experiment.seed, "training", self.stage.ranks.rank))
        return Assembly(
            experiment=experiment,
            training=training,
            info=as_the_model_sees(info, recipe),
            loaded=loaded,
            code=code,
            notes=self.notes,
            warnings=self.warnings,
        )

    def describe(self, loaded: loading.Loaded) -> tuple[DataInfo, dict[str, Split]]:
        """Also settles the loss, and holds out the validation rows."""
        experiment, splits = self.experiment, dict(loaded.splits)
        own = experiment.model.entry.component if isinstance(experiment.model, Plugged) else None
        loss = experiment.loss
        by_objective = experiment.objective or (own and own.objective and not loss)
        if not loss and not by_objective and own and own.loss:
            loss = BuiltIn(own.loss, LOSSES[own.loss]())
        info = description.describe(loaded.data, splits, loss)
        if not by_objective:
            description.require_target(info, splits["train"])
            usual = DEFAULT_LOSSES[info.task]
            self.experiment = replace(experiment, loss=loss or BuiltIn(usual, LOSSES[usual]()))
        if share := experiment.train.validation:
            if "validation" in splits:
                self.notes.append("train.validation is not used: the data has validation rows.")
            else:
                held = description.hold_out(splits["train"], share, info, experiment.seed)
                splits["train"], splits["validation"] = held
        return info, splits

    def on_device(self, splits: dict[str, Split], recipe: Recipe) -> dict[str, Split]:
        held = [split for split in splits.values() if isinstance(split, TensorSplit)]
        if scaling_device(recipe, self.stage.placement) == CPU or not held:
            return splits
        sizes = {id(t): t.nbytes for s in held if self.device not in s.moved for t in s.tensors}
        free = self.stage.placement.memory().free_bytes
        if free is not None and sum(sizes.values()) > free // 2:
            self.notes.append("The data would fill the device, so it is sent a batch at a time.")
            return splits
        placement = self.stage.placement
        return {n: s.to(placement) if isinstance(s, TensorSplit) else s for n, s in splits.items()}

    def learner(self, model: nn.Module, objective: Objective, feed: Feed) -> Learner:
        experiment, settings = self.experiment, self.experiment.train
        parameters: dict[str, Tensor] = {
            name: p for name, p in model.named_parameters() if p.requires_grad and experiment.trains
        }
        if experiment.trains and not parameters:
            raise InputError("model: it has nothing to train. Remove [train] to only evaluate it.")
        shape = experiment.scheduler.options if experiment.scheduler else None
        schedule = Schedule(shape, feed.steps_per_epoch, feed.steps_per_epoch * settings.epochs)
        fused = self.stage.placement.backend.fused_optimizers
        return Learner(
            model=model,
            objective=objective,
            parameters=parameters,
            optimizer=parts.make_optimizer(
                experiment.optimizer, self.loader, model, parameters, schedule, fused
            ),
            schedule=schedule,
            device=self.device,
            precision=settings.precision,
            clip_norm=settings.clip_norm,
        )

    def training(
        self,
        model: nn.Module,
        objective: Objective,
        recipe: Recipe,
        splits: dict[str, Split],
        info: DataInfo,
        decoder: Decoder,
        seeds: int,
    ) -> Training:
        experiment, settings, ranks = self.experiment, self.experiment.train, self.stage.ranks
        first = splits["train"]
        splits = self.on_device(splits, recipe)
        normalizes = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        feed = Feed(
            splits.pop("train"),
            Preprocessor(recipe, self.dtype),
            self.stage.placement,
            settings,
            experiment.preprocess,
            experiment.seed,
            ranks,
            smallest_batch=2 * ranks.size if normalizes else 1,
        )
        if not experiment.trains and not splits:
            splits = {"train": feed.split}
        learner = self.learner(model, objective, feed)
        wanted = settings.engine if experiment.trains else "eager"
        engine = choice.choose(wanted, learner, feed, self.stage.placement, seeds)
        is_dense = engine.name in ("dense", "stacked")
        work = seeds * feed.rows(0) * sum(p.numel() for p in learner.parameters.values())
        tiny = is_dense and work < _LEAST_WORK_TO_SHARE
        if tiny and not experiment.device.threads and torch.get_num_threads() > 1:
            # The stage puts the count back. The engine is made anew, as it plans by the threads.
            torch.set_num_threads(1)
            engine = choice.choose(wanted, learner, feed, self.stage.placement, seeds)
        metrics = parts.make_metrics(experiment, self.loader, info)
        return Training(
            settings=settings,
            epochs=settings.epochs if experiment.trains else 0,
            placement=self.stage.placement,
            learner=learner,
            feed=feed,
            engine=engine,
            splits=splits,
            evaluate=Evaluator(
                learner=learner,
                feed=feed,
                decoder=decoder,
                metrics=metrics,
                generators=self.generators,
                seed=experiment.seed,
                batch_size=max(settings.batch_size, _DENSE_EVALUATION_ROWS * is_dense),
                may_enlarge=self.device != CPU and bool(objective.built_in) and is_static(model),
                target_shift=(recipe.target_mean or [0.0])[0],
                is_plain=is_dense and isinstance(first, TensorSplit) and not experiment.metrics,
            ),
            plateau=(watches := make_watches(experiment, splits, metrics)).get("plateau"),
            early_stop=watches.get("early_stop"),
        )
