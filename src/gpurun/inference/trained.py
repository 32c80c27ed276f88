"""A finished run's model, rebuilt without its training data. This runs the code the run names."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from gpurun.checks import code_edits
from gpurun.config.experiment import Experiment
from gpurun.config.resolve import resolve
from gpurun.config.source import open_source
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.model.building import float_type, import_model, make_model, model_files
from gpurun.model.decoding import Decoder, logits_of
from gpurun.model.state import restore_weights
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runtime.randomness import Generators
from gpurun.start_from.weights import EarlierRun
from gpurun.store import checkpoints
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json
from gpurun.training import user_parts
from gpurun.usercode.live import NAMED_IN_TRAIN, LiveObjects

_FOR_TRAINING = (
    *("device", "trackers", "callbacks", "optimizer", "optimizers", "scheduler"),
    *NAMED_IN_TRAIN,
)


@dataclass(frozen=True, kw_only=True)
class Trained:
    folder: RunFolder
    experiment: Experiment
    model: nn.Module
    info: DataInfo
    spec: PreprocessSpec
    decoder: Decoder
    stored: Json
    """data.json."""

    @property
    def dtype(self) -> torch.dtype:
        return float_type(self.experiment)

    @property
    def target_names(self) -> list[str]:
        option = self.experiment.dataset.arguments.get("target")
        return self.stored.get("target_names") or ([option] if isinstance(option, str) else [])

    def preprocessor(self, from_raw: bool) -> Preprocessor:
        """Not `from_raw`, it takes pixels as floats from 0 to 1, as other tools give them."""
        # Resizing keeps within the range that a divisor implies.
        divisor = 1.0 if self.spec.divisor and self.spec.resize else None
        return Preprocessor(
            self.spec if from_raw else replace(self.spec, divisor=divisor), self.dtype
        )


def open_trained(
    folder: RunFolder, context: RunContext, objects: LiveObjects | None = None
) -> Trained:
    record = folder.record()
    source = open_source(folder.experiment_file)
    # The machine that uses a model need not have the device or the plugins that trained it.
    kept = {key: value for key, value in source.document.items() if key not in _FOR_TRAINING}
    if "train" in kept:
        kept["train"] = {k: v for k, v in kept["train"].items() if k not in _FOR_TRAINING}
    source = replace(source, document=kept, is_stored=True, objects=objects or LiveObjects())
    experiment = resolve(source, context.registry)
    generators = Generators()
    with explaining(InputError, record.id), generators.preserved():
        weights = checkpoints.weights(folder)
        stored = EarlierRun(folder, record, folder.data())
        import_model(experiment, generators)
        model = make_model(experiment, stored.info, generators, model_files(experiment, stored))
        if source.objects.by_name:
            # It may hold a module of the caller's, which must keep its own weights.
            model = user_parts.copy_of(model)
        model.cpu()
        digests = code_edits.digests(experiment, model, parts=False)
        code_edits.check(stored.data.get("live_code"), digests, experiment)
        restore_weights(model, weights, "the run's weights")
        return Trained(
            folder=folder,
            experiment=experiment,
            model=model.eval(),
            info=stored.info,
            spec=stored.spec,
            decoder=stored.decoder,
            stored=stored.data,
        )


class _Around:
    """Hooks rather than a wrapper, so that the model keeps its class and its state_dict's keys."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor

    def before(self, model: nn.Module, arguments: tuple[Any, ...]) -> Any:
        return self.preprocessor.to(arguments[0].device)(arguments[0]), *arguments[1:]

    def after(self, model: nn.Module, arguments: Any, output: Any) -> Any:
        has_units = self.preprocessor.spec.target_mean is not None
        return self.preprocessor.in_target_units(logits_of(output)) if has_units else output


def with_preprocessing(trained: Trained) -> nn.Module:
    preprocessor = trained.preprocessor(from_raw=False)
    if preprocessor.spec != PreprocessSpec():
        around = _Around(preprocessor)
        trained.model.register_forward_pre_hook(around.before)
        trained.model.register_forward_hook(around.after)
    return trained.model
