"""Builds the model under the run's seed, and puts it on the device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.component import load_callable, takes_context
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError, TooLarge
from gpurun.contract.messages import warn
from gpurun.data.kept_files import KeptFiles
from gpurun.devices.active import ActiveDevice
from gpurun.model.attributes import note_as_built
from gpurun.model.first_call import FirstRows, model_output, try_batch
from gpurun.model.objective import Objective
from gpurun.model.ties import keeping_ties, tied_views
from gpurun.runtime.randomness import Generators

_ROWS_PREPARED_AT_ONCE = 256
_DRAWING = frozenset(("uniform_", "normal_", "kaiming_uniform_"))
_COMPARED_VALUES = 4
_LAYERS_WITH_A_MODE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def float_type(experiment: Experiment) -> torch.dtype:
    return torch.float64 if experiment.train.precision == "fp64" else torch.float32


def has_given_weights(experiment: Experiment) -> bool:
    """Whether the first weights come from start_from, or in a module of the caller's."""
    return bool(experiment.start_from) or is_an_instance(experiment.model)


def is_an_instance(model: Part) -> bool:
    """Whether the model is a module that the caller has made."""
    code = model.code
    return code is not None and code.is_live and isinstance(code.load(), nn.Module)


def make_model(
    experiment: Experiment,
    info: DataInfo,
    generators: Generators,
    files: KeptFiles,
    free_bytes: int | None = None,
) -> nn.Module:
    """Calls the model's `build`. It gives the same model each time, random constants included."""
    generators.seed(experiment.seed)
    draws = _RandomDraws()
    starts_afresh = experiment.trains and not files.restoring
    with _within(free_bytes), draws if starts_afresh else nullcontext():
        model = _call_build(experiment, info, files)
    if not isinstance(model, nn.Module):
        problem = f"{experiment.model.name} gave {model!r:.60}, not a torch.nn.Module"
        raise InputError(problem, key="model")
    if starts_afresh:
        draws.warn_of_frozen(model)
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
    note_as_built(model)
    return model


def _call_build(experiment: Experiment, info: DataInfo, files: KeptFiles) -> object:
    part = experiment.model
    if not (files.earlier or takes_context(load_callable(part.component.build))):
        # Making and removing the context's folder takes as long as building a small model.
        return part.build(info)
    with files.context(experiment.seed) as context:
        return part.build(info, **part.asks_for(context))


class _RandomDraws(TorchFunctionMode):
    """Notes the first values of each tensor that is filled at random inside."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: set[tuple[float, ...]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _DRAWING and _is_readable(result):
            self._drawn.add(_first_values(result))
        return result

    def warn_of_frozen(self, model: nn.Module) -> None:
        """Warns of frozen parameters that still hold such a draw, since nothing was loaded."""
        sizes = {}
        for name, weight in model.named_parameters():
            is_frozen = not weight.requires_grad and _is_readable(weight)
            if is_frozen and _first_values(weight) in self._drawn:
                sizes[name] = weight.numel()
        if sizes:
            warn(
                f"{sum(sizes.values()):,} frozen weights, such as {next(iter(sizes))}, are not "
                "pretrained: they were drawn at random. Load trained ones, or let them train."
            )


def _is_readable(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_meta and value.numel() > 0


def _first_values(tensor: Tensor) -> tuple[float, ...]:
    return tuple(tensor.detach().flatten()[:_COMPARED_VALUES].tolist())


def make_ready(
    model: nn.Module,
    experiment: Experiment,
    objective: Objective,
    rows: FirstRows,
    *,
    is_restoring: bool,
    free_bytes: int | None,
) -> None:
    """Lets a new model see the data, gives its lazy layers shapes, and moves it to the device.

    With `is_restoring`, stored weights will replace its own.
    """
    if not is_restoring:
        _prepare(model, experiment, rows)
    made_in_eval_mode = _frozen_in_eval_mode(model)
    _shape_lazy_layers(model, objective, rows)
    check_state(model)
    if experiment.trains:
        _check_room(_bytes_to_train(model, experiment), free_bytes, "training it needs")
    _move(model, rows.device)
    if objective.can_score:
        model.train()
    switched = made_in_eval_mode - _frozen_in_eval_mode(model)
    if experiment.trains and switched:
        warn(
            f"The frozen {min(switched)} was made in eval mode, and model.train() takes it out "
            "of that. To keep it so, override the model's `train` and call its `eval` there."
        )


def _prepare(model: nn.Module, experiment: Experiment, rows: FirstRows) -> None:
    """Shows all training rows to the model's `prepare`, if its component has one."""
    prepare = experiment.model.component.prepare
    if not prepare:
        return
    if rows.split.length is None:
        raise InputError(f"{experiment.model.name} needs training rows that end", key="model")
    with torch.no_grad():
        batches = map(rows.preprocessor.batch, rows.split.chunks(_ROWS_PREPARED_AT_ONCE))
        load_callable(prepare)(model, batches)


def _shape_lazy_layers(model: nn.Module, objective: Objective, rows: FirstRows) -> None:
    """Calls a model with lazy layers on the CPU, so that it gets the same weights everywhere."""
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return
    if not objective.can_score:
        raise InputError(
            "its lazy layers get their shapes from a first call, and a step function is never "
            "tried. Name a train.loss or train.objective too.",
            key="model",
        )
    if objective.function:
        try_batch(model.cpu(), objective, rows.on_host())
    else:
        model_output(model.cpu(), rows.on_host())


def check_state(model: nn.Module) -> None:
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputError(f"its state_dict holds {name}, which is not a tensor", key="model")
        if nn.parameter.is_lazy(value):
            raise InputError(f"the lazy {name} is never used, so it has no shape", key="model")


def _bytes_to_train(model: nn.Module, experiment: Experiment) -> int:
    # Each trained weight has a gradient, and Adam keeps two more numbers for it.
    more_copies = 3 if "adam" in experiment.optimizer.name.lower() else 1
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return weights + more_copies * trained


def _move(model: nn.Module, device: ActiveDevice) -> None:
    with keeping_ties(model):
        for tensor in (*model.parameters(), *model.buffers()):
            conformed = device.conform(tensor)
            if conformed is not tensor:
                tensor.data = conformed.detach()
        model.to(device.torch_device)


def _frozen_in_eval_mode(model: nn.Module) -> set[str]:
    """Names the layers that have a mode, within a frozen part in eval mode, such as a teacher."""
    names = set()
    for prefix, part in model.named_modules():
        if not prefix or part.training:
            continue
        weights = list(part.parameters())
        if not weights or any(weight.requires_grad for weight in weights):
            continue
        for name, layer in part.named_modules(prefix=prefix):
            if isinstance(layer, _LAYERS_WITH_A_MODE) and not layer.training:
                names.add(name)
    return names


@contextmanager
def _within(free_bytes: int | None) -> Iterator[None]:
    """Stops a model that is too large before its weights are written, which would kill us."""
    if not free_bytes:
        yield
        return
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: Any) -> None:
        if not nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes
            _check_room(sum(sizes.values()), free_bytes, "its weights alone need")

    with ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(count))
        if torch.are_deterministic_algorithms_enabled():
            stack.enter_context(_CheckedEmpty(free_bytes))
        yield


class _CheckedEmpty(TorchFunctionMode):
    """Checks an empty tensor's size before it is made, since deterministic torch fills it."""

    def __init__(self, free_bytes: int) -> None:
        super().__init__()
        self._free_bytes = free_bytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and args and str(kwargs.get("device")) != "meta":
            needed = func(*args, dtype=kwargs.get("dtype"), device="meta").nbytes
            _check_room(needed, self._free_bytes, "its weights alone need")
        return func(*args, **kwargs)


def _check_room(needed: int, free_bytes: int | None, what: str) -> None:
    if free_bytes is not None and needed > free_bytes:
        raise TooLarge(
            f"it is too large for memory: {what} at least {needed / 2**30:.1f} GiB, and "
            f"{free_bytes / 2**30:.1f} GiB are free. Make it smaller.",
            key="model",
        )
