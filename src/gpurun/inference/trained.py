"""A finished run's model, rebuilt without its training data. This runs the code the run names."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gpurun.checks import same_model
from gpurun.checks.answers import Probe
from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table
from gpurun.contract.errors import InputError
from gpurun.data.loading import import_model
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.model import attributes
from gpurun.model.building import float_type, make_model
from gpurun.model.decoding import logits_of
from gpurun.model.state import go_back_to, restore_weights
from gpurun.model.ties import first_names
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runner.launch import resolve_stored
from gpurun.runtime.randomness import Generators
from gpurun.runtime.runtime import torch_defaults
from gpurun.setup.setup import ModelSetup
from gpurun.setup.stored import open_run
from gpurun.store import checkpoints
from gpurun.store.folder import RunFolder
from gpurun.training import user_parts
from gpurun.usercode import trained_modules
from gpurun.usercode.live import NAMED_IN_TRAIN, LiveObjects

_FOR_TRAINING = (
    *("device", "trackers", "callbacks", "optimizer", "optimizers", "scheduler"),
    *NAMED_IN_TRAIN,
)


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A run's model in eval mode on the CPU, with what the run decided."""

    folder: RunFolder
    experiment: Experiment
    model: nn.Module
    setup: ModelSetup
    attribute_names: list[str]
    """Of the plain tensors and the numbers that the run has given the model."""
    stored_rows: Any
    """The batch of training rows that the run has kept, after preprocessing, or None."""

    @property
    def dtype(self) -> torch.dtype:
        return float_type(self.experiment)

    @property
    def target_names(self) -> list[str]:
        if self.setup.target_names:
            return self.setup.target_names
        option = self.experiment.dataset.arguments.get("target")
        return [option] if isinstance(option, str) else []

    def preprocessor(self, from_raw: bool) -> Preprocessor:
        """Builds the run's preprocessing. Not `from_raw`, it takes pixels as floats from 0 to 1."""
        spec = self.setup.preprocess
        if not from_raw:
            # Resizing keeps within the range that a divisor implies.
            divisor = 1.0 if spec.divisor and spec.resize else None
            spec = replace(spec, divisor=divisor)
        return Preprocessor(spec, self.dtype)


def open_trained(
    folder: RunFolder, context: RunContext, objects: LiveObjects | None = None
) -> Trained:
    """Rebuilds a run's model by its Setup. `objects` are those that the run has no copy of."""
    record = folder.record()
    objects = objects or LiveObjects()
    source = folder.source(objects)
    source = replace(source, document=_without_training(source.document))
    experiment = resolve_stored(source, record, context)
    generators = Generators()
    with explaining(InputError, record.id), generators.preserved(), torch_defaults():
        same_model.warn_of_changes(record, experiment)
        learnt = checkpoints.learnt(folder)
        stored = open_run(folder)
        import_model(experiment, generators, device=None)
        files = stored.model_files(experiment.model)
        model = make_model(experiment, stored.setup.info, generators, files)
        if objects.by_name:
            # It may hold a module of the caller's, which must keep its own weights.
            model = user_parts.copy_of(model)
        model.cpu()
        restore_weights(model, learnt.latest, "the run's weights")
        probe = Probe(model=model, precision=experiment.train.precision)
        finding = same_model.compare(probe, learnt.check)
        same_model.report(finding, record, experiment, has_rows=learnt.check is not None)
        weights = learnt.weights(first_names(model))
        if learnt.best or learnt.scored:
            go_back_to(model, weights, "the run's weights")
        if finding.needs_first_numbers:
            attributes.reset_attributes(model)
        attributes.make_buffers(model)
        trained_modules.remember(model, folder.path)
    return Trained(
        folder=folder,
        experiment=experiment,
        model=model.eval(),
        setup=stored.setup,
        attribute_names=attributes.names_in(weights),
        stored_rows=(learnt.check or {}).get("rows"),
    )


def _without_training(document: Table) -> Table:
    """Drops the keys for training, since this machine may lack that device or those plugins."""
    kept = {key: value for key, value in document.items() if key not in _FOR_TRAINING}
    if "train" in kept:
        kept["train"] = _without_training(kept["train"])
    return kept


class _Around:
    """Preprocesses through hooks, so that the model keeps its class and its state_dict's keys."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor

    def before(self, model: nn.Module, arguments: tuple[Any, ...]) -> Any:
        return self.preprocessor.to(arguments[0].device)(arguments[0]), *arguments[1:]

    def after(self, model: nn.Module, arguments: Any, output: Any) -> Any:
        if self.preprocessor.spec.target_mean is None:
            return output
        return self.preprocessor.in_target_units(logits_of(output))


def with_preprocessing(trained: Trained) -> nn.Module:
    """Returns the model, set to take raw inputs and to answer in the target's units."""
    preprocessor = trained.preprocessor(from_raw=False)
    if preprocessor.spec != PreprocessSpec():
        around = _Around(preprocessor)
        trained.model.register_forward_pre_hook(around.before)
        trained.model.register_forward_hook(around.after)
    return trained.model
