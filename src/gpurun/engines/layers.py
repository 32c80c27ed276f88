"""Recognises a stack of Linear and activation layers by what a static model computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gpurun.engines import Declined
from gpurun.engines.static import STOCK_MODULES, check_static
from gpurun.training.batch_source import BatchSource
from gpurun.training.batches import split_batch
from gpurun.training.learner import Learner
from gpurun.training.ties import tied_views

aten = torch.ops.aten


@dataclass(frozen=True)
class Activation:
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]
    """(gradient, input, output) -> the input's gradient."""


@dataclass
class Layer:
    weight: str
    bias: str | None
    activations: list[Activation] = field(default_factory=list, repr=False)
    calls: list[str] = field(default_factory=list)
    """The activations' names and arguments, by which two models' layers compare."""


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
    """Follows one tensor through the model. Any call that leaves the chain is declined."""

    def __init__(self, inputs: Tensor, names: dict[int, str]) -> None:
        super().__init__()
        self.current, self.names = inputs, names
        self.layers: list[Layer] = []
        self.ends_in_log_softmax = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.removesuffix("_")
        if name == "dropout" and not kwargs.get("p", args[1] if len(args) > 1 else 0.5):
            name = "contiguous"
        result = args[0] if name == "dropout" else func(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if not args or args[0] is not self.current:
            raise Declined("the model is not one chain of layers")
        self._add(name, args, kwargs, result)
        self.current = result
        return result

    def _add(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        rows = self.current.shape[0]
        if name in ("flatten", "view", "reshape", "contiguous", "squeeze"):
            if result.ndim and result.shape[0] == rows and result.dtype == self.current.dtype:
                return
        elif self.ends_in_log_softmax or self.current.ndim != 2:
            pass
        elif name == "linear" and not kwargs:
            weight, bias = (*args[1:], None)[:2]
            if id(weight) not in self.names or (bias is not None and id(bias) not in self.names):
                raise Declined("some weights are frozen")
            if args[1].ndim != 2 or (bias is not None and bias.shape != args[1].shape[:1]):
                raise Declined("a weight or a bias is broadcast")
            self.layers.append(Layer(self.names[id(weight)], self.names.get(id(bias))))
            return
        elif name == "log_softmax":
            self.ends_in_log_softmax = kwargs.get("dim", (*args[1:], None)[0]) in (1, -1)
            if self.ends_in_log_softmax and not kwargs.get("dtype"):
                return
        elif self.layers and (activation := _activation(name, args[1:], kwargs)):
            self.layers[-1].activations.append(activation)
            self.layers[-1].calls.append(f"{name}{args[1:]}{kwargs}")
            return
        raise Declined(f"the model uses {name.strip('_')}, not only Linear layers and activations")


def recognise(learner: Learner, batch_source: BatchSource) -> list[Layer]:
    """The model's layers, if the whole step can be written without autograd."""
    loss = learner.objective.built_in
    if loss is None:
        raise Declined("the loss is not a built-in one")
    if loss.class_weights is not None or loss.ignore_index is not None:
        raise Declined("the loss has class weights or an ignored label")
    if learner.precision in ("bf16", "fp16"):
        raise Declined(f"the precision is {learner.precision}")
    if batch_source.ranks.size > 1:
        raise Declined("the run has several ranks")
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
    used = [name for layer in recorder.layers for name in (layer.weight, layer.bias) if name]
    if len(set(used)) < len(used) or tied_views(learner.model):
        raise Declined("some weights are tied")
    if set(used) != set(learner.parameters):
        raise Declined("some weights are not used")
    # log_softmax changes neither of these two losses.
    if recorder.ends_in_log_softmax != (loss.name == "nll") and loss.name != "cross-entropy":
        raise Declined(f"the loss {loss.name} does not suit the last layer")
    return recorder.layers


def _record(learner: Learner, inputs: Tensor) -> _Recorder:
    recorder = _Recorder(inputs, {id(p): name for name, p in learner.parameters.items()})
    # In eval mode, so that a BatchNorm on the way learns nothing from these rows.
    learner.model.eval()
    try:
        with torch.no_grad(), recorder:
            output = learner.model(inputs)
    except RuntimeError as error:
        raise Declined("the model takes only some batch sizes") from error
    finally:
        learner.model.train()
    if output is not recorder.current or output.ndim > 2:
        raise Declined("the model is not one chain of layers")
    return recorder
