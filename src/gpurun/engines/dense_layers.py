"""Recognises a stack of simple layers by what a static model computes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gpurun.data.batch_source import BatchSource
from gpurun.data.batches import split_batch
from gpurun.engines import Declined
from gpurun.engines.static_models import STOCK_MODULES, check_static
from gpurun.model.ties import tied_views
from gpurun.optim.learner import Learner

aten = torch.ops.aten
_WITH_EFFECTS = ("dropout", "dropout2d", "batch_norm")


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Tensor], Tensor] = field(repr=False)
    backward: Callable[[Tensor, Tensor, Tensor], Tensor] = field(repr=False)
    """(gradient, input, output) -> the input's gradient."""
    call: str = ""
    """Its name and arguments."""


@dataclass(frozen=True)
class Affine:
    weight: str
    bias: str | None


@dataclass(frozen=True)
class Dropping:
    share: float


@dataclass(frozen=True)
class Normalizing:
    weight: str | None
    bias: str | None
    momentum: float
    eps: float
    running: tuple[Tensor | None, Tensor | None] = field(repr=False)
    counter: Tensor | None = field(repr=False)


Layer = Affine | Activation | Dropping | Normalizing
"""Two models' layers compare by their `repr`."""


def _activation(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Activation | None:
    match name:
        case "relu":
            relu = aten.threshold_backward.default
            return Activation(torch.relu, lambda g, x, y: relu(g, y, 0))
        case "tanh":
            return Activation(torch.tanh, lambda g, x, y: aten.tanh_backward.default(g, y))
        case "sigmoid":
            return Activation(torch.sigmoid, lambda g, x, y: aten.sigmoid_backward.default(g, y))
        case "silu":
            return Activation(F.silu, lambda g, x, y: aten.silu_backward.default(g, x))
        case "gelu":
            how = keywords.get("approximate", "none")
            return Activation(
                lambda x: F.gelu(x, approximate=how),
                lambda g, x, y: aten.gelu_backward.default(g, x, approximate=how),
            )
        case "leaky_relu":
            slope = arguments[0] if arguments else keywords.get("negative_slope", 0.01)
            return Activation(
                lambda x: F.leaky_relu(x, slope),
                lambda g, x, y: aten.leaky_relu_backward.default(g, x, slope, False),
            )
        case "elu":
            alpha = arguments[0] if arguments else keywords.get("alpha", 1.0)
            return Activation(
                lambda x: F.elu(x, alpha),
                lambda g, x, y: aten.elu_backward.default(g, alpha, 1, 1, False, x),
            )
    return None


class _Recorder(TorchFunctionMode):
    """Follows one tensor through the model as it trains, but draws and learns nothing.

    Any call that leaves the chain is declined.
    """

    def __init__(self, inputs: Tensor, learner: Learner) -> None:
        super().__init__()
        self.current, self.layers = inputs, list[Layer]()
        self.ends_in_log_softmax = False
        self._names = {id(p): name for name, p in learner.parameters.items()}
        norms = [m for m in learner.model.modules() if isinstance(m, nn.BatchNorm1d)]
        self._counters = {id(m.running_mean): m.num_batches_tracked for m in norms}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        is_next = bool(args) and args[0] is self.current
        if name == "add_" and any(args[0] is counter for counter in self._counters.values()):
            return args[0]
        if not is_next and name.endswith("_") and not name.endswith("__"):
            raise Declined("the model is not one chain of layers")
        if is_next and func in (F.dropout, F.batch_norm):
            given = inspect.signature(func).bind(*args, **kwargs)
            given.apply_defaults()
            (self._drop if func is F.dropout else self._normalize)(**given.arguments)
            keeps = given.arguments.get("inplace")
            self.current = self.current if keeps else self.current.clone()
            return self.current
        result = args[0] if name in _WITH_EFFECTS else func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if not is_next:
            raise Declined("the model is not one chain of layers")
        self._add(name.removesuffix("_"), args, kwargs, result)
        self.current = result
        return result

    def _add(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        rows = self.current.shape[0]
        if name in ("flatten", "view", "reshape", "contiguous", "squeeze"):
            if result.ndim and result.shape[0] == rows and result.dtype == self.current.dtype:
                return
        elif not self._takes_a_layer:
            pass
        elif name == "linear" and not kwargs:
            weight, bias = (*args[1:], None)[:2]
            weight_name, bias_name = self._name(weight), self._name(bias)
            if args[1].ndim != 2 or (bias is not None and bias.shape != args[1].shape[:1]):
                raise Declined("a weight or a bias is broadcast")
            assert weight_name
            self.layers.append(Affine(weight_name, bias_name))
            return
        elif name == "log_softmax":
            self.ends_in_log_softmax = kwargs.get("dim", (*args[1:], None)[0]) in (1, -1)
            if self.ends_in_log_softmax and not kwargs.get("dtype"):
                return
        elif self.layers and (activation := _activation(name, args[1:], kwargs)):
            self.layers.append(replace(activation, call=f"{name}{args[1:]}{kwargs}"))
            return
        raise _unknown(name)

    @property
    def _takes_a_layer(self) -> bool:
        return self.current.ndim == 2 and not self.ends_in_log_softmax

    def _name(self, parameter: Tensor | None) -> str | None:
        if parameter is not None and id(parameter) not in self._names:
            raise Declined("some weights are frozen")
        return self._names.get(id(parameter))

    def _drop(self, p: float, training: bool, **others: Any) -> None:
        if p and training:
            if not self._takes_a_layer or type(p) not in (int, float):
                raise _unknown("dropout")
            self.layers.append(Dropping(p))

    def _normalize(self, training: bool, momentum: float, eps: float, **given: Any) -> None:
        running = given["running_mean"], given["running_var"]
        if not (self._takes_a_layer and training and id(running[0]) in self._counters):
            raise _unknown("batch_norm")
        names = self._name(given["weight"]), self._name(given["bias"])
        counter = None if running[0] is None else self._counters[id(running[0])]
        self.layers.append(Normalizing(*names, momentum, eps, running, counter))


def _unknown(name: str) -> Declined:
    return Declined(f"the model uses {name.strip('_')}, not only simple layers on flat rows")


def recognise(learner: Learner, batch_source: BatchSource) -> list[Layer]:
    """The model's layers, if the whole step can be written without autograd."""
    loss = learner.objective.built_in
    assert loss
    check_static(learner.model)
    batches = batch_source.batches(0)
    inputs = split_batch(batches[0].data)[0]
    if len(batches) > 1:
        raise Declined("train.accumulate is above 1")
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        raise Declined("the input is not one tensor of floats")
    # Several sizes: a reshape can suit one by accident, and `forward` can read the size.
    is_stock = all(type(module) in STOCK_MODULES for module in learner.model.modules())
    sizes = {2, 3} if is_stock else {2, 3, batch_source.rows(0), batch_source.rows(-1)}
    recorder, *others = (_record(learner, inputs.new_zeros((n, *inputs.shape[1:]))) for n in sizes)
    if any(repr(other.layers) != repr(recorder.layers) for other in others):
        raise Declined("the model depends on the size of the batch")
    weighted = [layer for layer in recorder.layers if isinstance(layer, Affine | Normalizing)]
    used = [name for layer in weighted for name in (layer.weight, layer.bias) if name]
    if len(set(used)) < len(used) or tied_views(learner.model):
        raise Declined("some weights are tied")
    if set(used) != set(learner.parameters):
        raise Declined("some weights are not used")
    kinds = set(map(type, recorder.layers))
    if Normalizing in kinds and min(batch_source.rows(0), batch_source.rows(-1)) < 2:
        raise Declined("BatchNorm gets a batch of one row")
    if Normalizing in kinds and getattr(batch_source.split, "collate", None):
        raise Declined("a collate function may leave BatchNorm a batch of one row")
    if isinstance(recorder.layers[0], Dropping) and not inputs.is_contiguous():
        raise Declined("dropout gets transposed inputs")
    # log_softmax changes neither of these two losses.
    if recorder.ends_in_log_softmax != (loss.name == "nll") and loss.name != "cross-entropy":
        raise Declined(f"the loss {loss.name} does not suit the last layer")
    return recorder.layers


def _record(learner: Learner, inputs: Tensor) -> _Recorder:
    recorder = _Recorder(inputs, learner)
    try:
        with torch.no_grad(), recorder:
            output = learner.model(inputs)
    except RuntimeError as error:
        raise Declined("the model takes only some batch sizes") from error
    if output is not recorder.current or output.ndim > 2:
        raise Declined("the model is not one chain of layers")
    return recorder
