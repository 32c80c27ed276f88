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
# These would draw random numbers or change running statistics, so they are never run.
_WITH_EFFECTS = ("dropout", "dropout2d", "batch_norm")
_RESHAPES = ("flatten", "view", "reshape", "contiguous", "squeeze")
_NOT_A_CHAIN = "the model is not one chain of layers"


@dataclass(frozen=True)
class ActivationLayer:
    """An activation function and its derivative."""

    forward: Callable[[Tensor], Tensor] = field(repr=False)
    backward: Callable[[Tensor, Tensor, Tensor], Tensor] = field(repr=False)
    """(gradient, input, output) -> the input's gradient."""
    call: str = ""
    """Its name and arguments."""


@dataclass(frozen=True)
class LinearLayer:
    """A linear layer, by the names of its parameters."""

    weight: str
    bias: str | None


@dataclass(frozen=True)
class DropoutLayer:
    probability: float


@dataclass(frozen=True, kw_only=True)
class BatchNormLayer:
    """A BatchNorm1d, with its parameters by name and its buffers themselves."""

    weight: str | None
    bias: str | None
    momentum: float
    eps: float
    running_mean: Tensor | None = field(repr=False)
    running_var: Tensor | None = field(repr=False)
    counter: Tensor | None = field(repr=False)


Layer = LinearLayer | ActivationLayer | DropoutLayer | BatchNormLayer
"""Two models' layers compare by their `repr`."""


def recognise(learner: Learner, batch_source: BatchSource) -> list[Layer]:
    """Returns the model's layers if the step can be written without autograd, or declines."""
    check_static(learner.model)
    batches = batch_source.batches(0)
    inputs = split_batch(batches[0].data)[0]
    if len(batches) > 1:
        raise Declined("train.accumulate is above 1")
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        raise Declined("the input is not one tensor of floats")
    recorder = _record_at_several_sizes(learner, batch_source, inputs)
    layers = recorder.layers
    _check_each_weight_is_used_once(layers, learner)
    if any(isinstance(layer, BatchNormLayer) for layer in layers):
        _check_batches_suit_batch_norm(batch_source)
    if isinstance(layers[0], DropoutLayer) and not inputs.is_contiguous():
        raise Declined("dropout gets transposed inputs")
    loss = learner.objective.built_in
    assert loss
    # nll needs a log_softmax at the end, and cross-entropy is the same with or without one.
    needs_log_softmax = loss.name == "nll"
    if loss.name != "cross-entropy" and recorder.ends_in_log_softmax != needs_log_softmax:
        raise Declined(f"the loss {loss.name} does not suit the last layer")
    return layers


def _record_at_several_sizes(
    learner: Learner, batch_source: BatchSource, inputs: Tensor
) -> "_Recorder":
    """Records the layers, and checks that they are the same for several batch sizes.

    A reshape can suit one size by accident, and `forward` can read the size.
    """
    sizes = {2, 3}
    if not all(type(module) in STOCK_MODULES for module in learner.model.modules()):
        sizes.add(batch_source.rows(0))
        sizes.add(batch_source.rows(-1))
    row_shape = inputs.shape[1:]
    first, *others = [_record(learner, inputs.new_zeros((size, *row_shape))) for size in sizes]
    if any(repr(other.layers) != repr(first.layers) for other in others):
        raise Declined("the model depends on the size of the batch")
    return first


def _record(learner: Learner, inputs: Tensor) -> "_Recorder":
    recorder = _Recorder(inputs, learner)
    try:
        with torch.no_grad(), recorder:
            output = learner.model(inputs)
    except RuntimeError as error:
        raise Declined("the model takes only some batch sizes") from error
    if output is not recorder.current or output.ndim > 2:
        raise Declined(_NOT_A_CHAIN)
    return recorder


def _check_each_weight_is_used_once(layers: list[Layer], learner: Learner) -> None:
    used = []
    for layer in layers:
        if isinstance(layer, LinearLayer | BatchNormLayer):
            used += [name for name in (layer.weight, layer.bias) if name]
    if len(set(used)) < len(used) or tied_views(learner.model):
        raise Declined("some weights are tied")
    if set(used) != set(learner.parameters):
        raise Declined("some weights are not used")


def _check_batches_suit_batch_norm(batch_source: BatchSource) -> None:
    if min(batch_source.rows(0), batch_source.rows(-1)) < 2:
        raise Declined("BatchNorm gets a batch of one row")
    if getattr(batch_source.split, "collate", None):
        raise Declined("a collate function may leave BatchNorm a batch of one row")


class _Recorder(TorchFunctionMode):
    """Follows one tensor through the model as it trains, but draws and learns nothing.

    Any call that leaves the chain is declined.
    """

    def __init__(self, inputs: Tensor, learner: Learner) -> None:
        super().__init__()
        self.current = inputs
        """The end of the chain so far."""
        self.layers: list[Layer] = []
        self.ends_in_log_softmax = False
        self._names = {id(parameter): name for name, parameter in learner.parameters.items()}
        self._counters: dict[int, Tensor | None] = {}
        """Each BatchNorm1d's count of batches, by the id of its running mean."""
        for module in learner.model.modules():
            if isinstance(module, nn.BatchNorm1d):
                self._counters[id(module.running_mean)] = module.num_batches_tracked

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name == "add_" and any(args[0] is counter for counter in self._counters.values()):
            return args[0]
        continues_chain = bool(args) and args[0] is self.current
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and not continues_chain:
            raise Declined(_NOT_A_CHAIN)
        if continues_chain and func in (F.dropout, F.batch_norm):
            return self._record_without_running(func, args, kwargs)
        if name in _WITH_EFFECTS:
            result = args[0]
        else:
            result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if not continues_chain:
            raise Declined(_NOT_A_CHAIN)
        self._record_call(name.removesuffix("_"), args[1:], kwargs, result)
        self.current = result
        return result

    def _record_without_running(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Records a dropout or a BatchNorm, and returns a stand-in for its result."""
        call = inspect.signature(func).bind(*args, **kwargs)
        call.apply_defaults()
        if func is F.dropout:
            self._add_dropout(call.arguments["p"], call.arguments["training"])
        else:
            self._add_batch_norm(call.arguments)
        if not call.arguments.get("inplace"):
            self.current = self.current.clone()
        return self.current

    def _record_call(
        self, name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: Tensor
    ) -> None:
        """Records a call on the chain's end, or declines. `arguments` are those after the end."""
        rows = self.current.shape[0]
        if name in _RESHAPES:
            keeps_rows = result.ndim and result.shape[0] == rows
            if not keeps_rows or result.dtype != self.current.dtype:
                raise _unknown(name)
        elif not self._takes_a_layer:
            raise _unknown(name)
        elif name == "linear" and not keywords:
            self._add_linear(*arguments)
        elif name == "log_softmax":
            dimension = _first_argument("dim", arguments, keywords, default=None)
            if dimension not in (1, -1) or keywords.get("dtype"):
                raise _unknown(name)
            self.ends_in_log_softmax = True
        else:
            activation = _activation(name, arguments, keywords)
            if not self.layers or not activation:
                raise _unknown(name)
            self.layers.append(replace(activation, call=f"{name}{arguments}{keywords}"))

    @property
    def _takes_a_layer(self) -> bool:
        """Whether the chain ends in flat rows, to which another layer may be added."""
        return self.current.ndim == 2 and not self.ends_in_log_softmax

    def _name_of(self, parameter: Tensor | None) -> str | None:
        if parameter is None:
            return None
        if id(parameter) not in self._names:
            raise Declined("some weights are frozen")
        return self._names[id(parameter)]

    def _add_linear(self, weight: Tensor, bias: Tensor | None = None) -> None:
        weight_name = self._name_of(weight)
        bias_name = self._name_of(bias)
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise Declined("a weight or a bias is broadcast")
        assert weight_name
        self.layers.append(LinearLayer(weight=weight_name, bias=bias_name))

    def _add_dropout(self, probability: float, training: bool) -> None:
        if not (probability and training):
            return
        if not self._takes_a_layer or type(probability) not in (int, float):
            raise _unknown("dropout")
        self.layers.append(DropoutLayer(probability))

    def _add_batch_norm(self, arguments: dict[str, Any]) -> None:
        running_mean = arguments["running_mean"]
        is_of_a_module = id(running_mean) in self._counters
        if not (self._takes_a_layer and arguments["training"] and is_of_a_module):
            raise _unknown("batch_norm")
        counter = None
        if running_mean is not None:
            counter = self._counters[id(running_mean)]
        layer = BatchNormLayer(
            weight=self._name_of(arguments["weight"]),
            bias=self._name_of(arguments["bias"]),
            momentum=arguments["momentum"],
            eps=arguments["eps"],
            running_mean=running_mean,
            running_var=arguments["running_var"],
            counter=counter,
        )
        self.layers.append(layer)


def _unknown(name: str) -> Declined:
    return Declined(f"the model uses {name.strip('_')}, not only simple layers on flat rows")


def _first_argument(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any], default: Any
) -> Any:
    """Returns an argument that may be given in the first position, or by this name."""
    if arguments:
        return arguments[0]
    return keywords.get(name, default)


def _activation(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any]
) -> ActivationLayer | None:
    """Returns the activation function of this name, or None if there is no such one.

    In each derivative, `g` is the output's gradient, `x` the input and `y` the output.
    """
    match name:
        case "relu":
            relu_backward = aten.threshold_backward.default
            return ActivationLayer(torch.relu, lambda g, x, y: relu_backward(g, y, 0))
        case "tanh":
            tanh_backward = aten.tanh_backward.default
            return ActivationLayer(torch.tanh, lambda g, x, y: tanh_backward(g, y))
        case "sigmoid":
            sigmoid_backward = aten.sigmoid_backward.default
            return ActivationLayer(torch.sigmoid, lambda g, x, y: sigmoid_backward(g, y))
        case "silu":
            silu_backward = aten.silu_backward.default
            return ActivationLayer(F.silu, lambda g, x, y: silu_backward(g, x))
        case "gelu":
            approximate = keywords.get("approximate", "none")
            return ActivationLayer(
                lambda x: F.gelu(x, approximate=approximate),
                lambda g, x, y: aten.gelu_backward.default(g, x, approximate=approximate),
            )
        case "leaky_relu":
            slope = _first_argument("negative_slope", arguments, keywords, default=0.01)
            return ActivationLayer(
                lambda x: F.leaky_relu(x, slope),
                lambda g, x, y: aten.leaky_relu_backward.default(g, x, slope, False),
            )
        case "elu":
            alpha = _first_argument("alpha", arguments, keywords, default=1.0)
            return ActivationLayer(
                lambda x: F.elu(x, alpha),
                lambda g, x, y: aten.elu_backward.default(g, alpha, 1, 1, False, x),
            )
    return None
