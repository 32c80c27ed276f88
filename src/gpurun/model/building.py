"""Builds the model under the run's seed, and shows that it works on the data."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gpurun.checks import first_batch
from gpurun.config.experiment import Experiment
from gpurun.contract.component import load_callable
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError, RunError, TooLarge
from gpurun.data.batches import mapped
from gpurun.data.kept_files import KeptFiles
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.data.splits import Split
from gpurun.model.objective import Objective
from gpurun.model.ties import keeping_ties, tied_views
from gpurun.process.explain import is_out_of_memory
from gpurun.runtime.randomness import Generators
from gpurun.runtime.runtime import Runtime
from gpurun.setup.outputs import OutputReader, Tried, model_output
from gpurun.start_from.weights import EarlierRun

_CHUNK = 256


def float_type(experiment: Experiment) -> torch.dtype:
    return torch.float64 if experiment.train.precision == "fp64" else torch.float32


def import_model(experiment: Experiment, generators: Generators) -> None:
    """First of all the user's code: a model that the file makes at once gets its weights here."""
    # The file may draw the data as well, which the folds of a cross-validation must share.
    generators.seed(experiment.data_seed if experiment.dataset.code else experiment.seed)
    experiment.loader.start_afresh()
    if experiment.model.code:
        experiment.model.code.module()


def has_given_weights(experiment: Experiment) -> bool:
    """By start_from, or in a module of the caller's."""
    code = experiment.model.code
    is_instance = code and code.is_live and isinstance(code.load(), nn.Module)
    return bool(experiment.start_from or is_instance)


def model_files(experiment: Experiment, earlier: EarlierRun | None) -> KeptFiles:
    folder = earlier.folder if earlier and earlier.has(experiment.model) else None
    return KeptFiles(
        "model", folder, earlier.has_weights if earlier else bool(experiment.start_from)
    )


def make_model(
    experiment: Experiment,
    info: DataInfo,
    generators: Generators,
    files: KeptFiles,
    room: int | None = None,
) -> nn.Module:
    """The same model each time, random constants included. `room` is the free memory."""
    generators.seed(experiment.seed)
    with _within(room), files.context(experiment.seed) as context:
        model = experiment.model.build(info, **experiment.model.asks_for(context))
    if not isinstance(model, nn.Module):
        raise InputError(
            f"{experiment.model.name} gave {model!r:.60}, not a torch.nn.Module", key="model"
        )
    # Or the first step would add to the gradients of the caller's last one.
    model.zero_grad()
    tied = {name for group in tied_views(model) for name in group}
    for name, parameter in model.named_parameters():
        # Fused optimizers silently misread a parameter that is a slice of something larger.
        if not (nn.parameter.is_lazy(parameter) or parameter.is_contiguous() or name in tied):
            parameter.data = parameter.data.clone()
    if float_type(experiment) == torch.float64:
        with keeping_ties(model):
            model.double()
    return model


@contextmanager
def _within(room: int | None) -> Iterator[None]:
    """Stops before the weights are first written, when the system would kill the process."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: Any) -> None:
        if room and not nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes
            _check_room(sum(sizes.values()), room, "its weights alone need")

    handle = nn.modules.module.register_module_parameter_registration_hook(count)
    fills = room and torch.are_deterministic_algorithms_enabled()
    try:
        with _CheckedEmpty(room) if fills else nullcontext():
            yield
    finally:
        handle.remove()


class _CheckedEmpty(TorchFunctionMode):
    """Deterministic torch fills an empty tensor, so its size must be checked before it is made."""

    def __init__(self, room: int | None) -> None:
        super().__init__()
        self._room = room

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and args and str(kwargs.get("device")) != "meta":
            needed = func(*args, dtype=kwargs.get("dtype"), device="meta").nbytes
            _check_room(needed, self._room, "its weights alone need")
        return func(*args, **kwargs)


def _check_room(needed: int, room: int | None, what: str) -> None:
    if room is not None and needed > room:
        raise TooLarge(
            f"it is too large for memory: {what} at least {needed / 2**30:.1f} GiB, and "
            f"{room / 2**30:.1f} GiB are free. Make it smaller.",
            key="model",
        )


def as_the_model_sees(info: DataInfo, spec: PreprocessSpec) -> DataInfo:
    shape = spec.resized(info.input_shape)
    return replace(info, input_shape=(math.prod(shape),) if spec.flatten else shape)


@dataclass(frozen=True)
class ModelBuilder:
    """Builds the model on the device, and finds the form of input that it works on."""

    experiment: Experiment
    runtime: Runtime
    info: DataInfo
    objective: Objective
    train: Split
    reader: OutputReader
    files: KeptFiles

    def sample(self, spec: PreprocessSpec, copies: int = 1) -> Any:
        return mapped(self.runtime.device.send, self.sample_on_host(spec, copies))

    def sample_on_host(self, spec: PreprocessSpec, copies: int = 1) -> Any:
        size, train = self.experiment.train.batch_size, self.experiment.train
        # The user's code may then count on full batches.
        is_full = isinstance(size, int) and (train.drop_last or self.objective.takes_state)
        rows = self.train.take(self.train.rows[: size if is_full else 3].repeat(copies))
        return Preprocessor(spec, float_type(self.experiment)).batch(rows)

    def working_model(
        self, spec: PreprocessSpec, warn: Callable[[str], None]
    ) -> tuple[nn.Module, PreprocessSpec, Tried]:
        """Tutorial models often expect the script around them to flatten the images."""
        try:
            return self._probed(spec, warn)
        except Exception as error:
            undecided = self.experiment.preprocess.flatten is None
            is_unrelated = is_out_of_memory(error) or isinstance(error, RunError)
            if not undecided or len(self.info.input_shape) < 2 or is_unrelated:
                raise
            try:
                return self._probed(replace(spec, flatten=True), warn, error)
            except InputError as flat_error:
                raise (error if isinstance(error, InputError) else flat_error) from None
            except Exception:
                raise error from None

    def _probed(
        self, spec: PreprocessSpec, warn: Callable[[str], None], first: Exception | None = None
    ) -> tuple[nn.Module, PreprocessSpec, Tried]:
        """`first` is the error on images, which stands if the model refuses flat rows outright."""
        experiment, room = self.experiment, self.runtime.device.memory().free_bytes
        info = as_the_model_sees(self.info, spec)
        try:
            model = make_model(experiment, info, self.runtime.generators, self.files, room)
        except InputError as refusal:
            if first and not isinstance(refusal, TooLarge):
                raise first from None
            raise
        if (prepare := experiment.model.component.prepare) and not self.files.restoring:
            if self.train.length is None:
                raise InputError(
                    f"{experiment.model.name} needs training rows that end", key="model"
                )
            preprocessor = Preprocessor(spec, float_type(experiment))
            with torch.no_grad():
                load_callable(prepare)(model, map(preprocessor.batch, self.train.chunks(_CHUNK)))
        held = first_batch.held_in_eval_mode(model)
        if first_batch.has_lazy_layers(model):
            if not self.objective.can_score:
                raise InputError(
                    "its lazy layers get their shapes from a first call, and a step "
                    "function is never tried. Name a train.loss or train.objective too.",
                    key="model",
                )
            # On the CPU, so that they get the same weights on every device.
            if self.objective.function:
                first_batch.try_batch(model.cpu(), self.objective, self.sample_on_host(spec))
            else:
                model_output(model.cpu(), self.sample_on_host(spec))
        first_batch.check_state(model)
        if experiment.trains:
            # Each trained weight has a gradient, and Adam keeps two more numbers for it.
            copies = 4 if "adam" in experiment.optimizer.name.lower() else 2
            needed = sum(p.nbytes * (copies if p.requires_grad else 1) for p in model.parameters())
            _check_room(needed, room, "training it needs")
        with keeping_ties(model):
            for tensor in (*model.parameters(), *model.buffers()):
                if (conformed := self.runtime.device.conform(tensor)) is not tensor:
                    tensor.data = conformed.detach()
            model.to(self.runtime.device.torch_device)
        tried = self.reader.try_model(model, self.objective, lambda: self.sample(spec))
        if experiment.trains and (switched := held - first_batch.held_in_eval_mode(model)):
            warn(
                f"The frozen {min(switched)} was made in eval mode, and model.train() takes it out "
                "of that. To keep it so, override the model's `train` and call its `eval` there."
            )
        return model, spec, tried
