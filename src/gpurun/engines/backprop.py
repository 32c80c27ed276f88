"""The forward and backward pass of a stack of layers, written out.

Activations are (rows, features). A leading dimension, where there is one, counts separate models.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.engines.dense_layers import Activation, Affine, Dropping, Layer, Normalizing
from gpurun.model.losses import Loss

_FEW_ROWS = 16
_MOST_JOINED_ROWS = 256
_LARGE_WEIGHT = 256 * 256


class Linear:
    """One layer's tensors and products."""

    def __init__(self, layer: Affine, parameters: Mapping[str, Tensor]) -> None:
        self.names = layer.weight, layer.bias
        self.weight = parameters[layer.weight].detach()
        self.bias = parameters[layer.bias].detach() if layer.bias else None
        self._transposed = self.weight.mT
        self._bias_row = None if self.bias is None else self.bias.unsqueeze(-2)
        self._has_one_output = self.weight.shape[-2] == 1
        many = self.weight.ndim == 3
        self._product = torch.bmm if many else torch.mm
        self._affine: Callable[..., Tensor] = torch.baddbmm if many else torch.addmm
        self._add_product = self.weight.baddbmm_ if many else self.weight.addmm_

    def forward(self, inputs: Tensor) -> Tensor:
        if self._bias_row is None:
            return self._product(inputs, self._transposed)
        return self._affine(self._bias_row, inputs, self._transposed)

    def backward(self, gradient: Tensor) -> Tensor:
        if self._has_one_output:
            return gradient * self.weight
        return self._product(gradient, self.weight)

    def store_gradients(self, gradient: Tensor, inputs: Tensor, into: Mapping[str, Tensor]) -> None:
        weight, bias = self.names
        self._product(gradient.mT, inputs, out=into[weight])
        if bias:
            torch.sum(gradient, -2, out=into[bias])

    def descend(self, gradient: Tensor, inputs: Tensor, lr: float) -> None:
        """Plain SGD, folded into the product, so that no gradient is ever stored."""
        self._add_product(gradient.mT, inputs, alpha=-lr)
        if self.bias is not None:
            self.bias.add_(gradient.sum(-2), alpha=-lr)


class BlockedLinear(Linear):
    """For a small batch through a large weight: each thread takes its own block of the weight."""

    def __init__(self, layer: Affine, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(layer, parameters)
        self._count = math.gcd(len(self.weight), torch.get_num_threads())
        self._blocks = self.weight.unflatten(0, (self._count, -1))

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = torch.bmm(inputs.expand(self._count, -1, -1), self._blocks.mT)
        output = pieces.transpose(0, 1).flatten(1)
        return output if self.bias is None else output.add_(self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        pieces = gradient.unflatten(1, (self._count, -1)).transpose(0, 1)
        return torch.bmm(pieces, self._blocks).sum(0)


@functools.cache
def _bernoulli_compares_uniforms() -> bool:
    """Some builds of torch draw it in another way."""
    one, other = (torch.Generator().manual_seed(0) for _ in range(2))
    drawn = torch.empty(1000).bernoulli_(0.7, generator=one).bool()
    compared = torch.rand(1000, dtype=torch.float64, generator=other) < 0.7
    return torch.equal(drawn, compared) and torch.equal(one.get_state(), other.get_state())


class Dropout:
    """Draws the masks that an eager step would."""

    def __init__(self, layer: Dropping) -> None:
        self._share, self._mask = layer.share, torch.empty(0)
        self._kept = torch.tensor(1 - layer.share, dtype=torch.float64)
        self._compares = layer.share < 1 and _bernoulli_compares_uniforms()

    def forward(self, inputs: Tensor) -> Tensor:
        # Not `ones_like`: draws go in the order of memory, and a blocked product may be transposed.
        if self._compares:
            # A third quicker than torch's own, which branches on each draw.
            draws = torch.rand(inputs.shape, dtype=torch.float64)
            self._mask = draws.lt_(self._kept).to(inputs.dtype).div_(self._kept)
        else:
            self._mask = torch.dropout_(inputs.new_ones(inputs.shape), self._share, True)
        return inputs * self._mask

    def backward(self, gradient: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
        return gradient.mul_(self._mask)


class BatchNorm:
    def __init__(self, layer: Normalizing, parameters: Mapping[str, Tensor]) -> None:
        self._layer, self._names = layer, (layer.weight, layer.bias)
        self._affine = [parameters[name].detach() if name else None for name in self._names]
        self._wanted = True, bool(layer.weight), bool(layer.bias)
        self._statistics: Sequence[Tensor] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        layer, (weight, bias) = self._layer, self._affine
        if layer.counter is not None:
            layer.counter.add_(1)
        output, *self._statistics = torch.native_batch_norm(
            inputs, weight, bias, *layer.running, True, layer.momentum, layer.eps
        )
        return output

    def backward(
        self, gradient: Tensor, inputs: Tensor, into: Mapping[str, Tensor] | None, lr: float
    ) -> Tensor:
        """Also stores its own gradients, or with nowhere to put them, descends."""
        saved = (self._affine[0], None, None, *self._statistics)
        found: Sequence[Tensor] = torch.ops.aten.native_batch_norm_backward.default(
            gradient, inputs, *saved, True, self._layer.eps, self._wanted
        )
        for name, parameter, own in zip(self._names, self._affine, found[1:], strict=True):
            if name and into is not None:
                into[name].copy_(own)
            elif parameter is not None:
                parameter.add_(own, alpha=-lr)
        return found[0]


Stage = Linear | Activation | Dropout | BatchNorm


def stage_for(layer: Layer, parameters: Mapping[str, Tensor], rows: int) -> Stage:
    """Chosen by shape, never by a timing, so that a seed always gives the same bits."""
    match layer:
        case Activation():
            return layer
        case Dropping():
            return Dropout(layer)
        case Normalizing():
            return BatchNorm(layer, parameters)
    weight, threads = parameters[layer.weight], torch.get_num_threads()
    # The blocks' results must be joined, which costs more with each row and each thread.
    pays = rows < _FEW_ROWS or (rows * threads <= _MOST_JOINED_ROWS and len(weight) % threads == 0)
    blocked = pays and weight.ndim == 2 and weight.numel() >= _LARGE_WEIGHT
    return (BlockedLinear if blocked else Linear)(layer, parameters)


def loss_and_gradient(loss: Loss, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss of each model, and its gradient. `target` is (rows, 1 or outputs)."""
    rows, features = output.shape[-2:]
    if loss.name in ("cross-entropy", "nll"):
        logs, smoothing = output.log_softmax(-1), loss.label_smoothing
        wanted = torch.full_like(logs, smoothing / features)
        wanted.scatter_(-1, target, 1 - smoothing + smoothing / features)
        picked = (logs * wanted) if smoothing else logs.gather(-1, target)
        return picked.sum((-2, -1)).div_(-rows), output.softmax(-1).sub_(wanted).div_(rows)
    if loss.name == "bce-with-logits":
        each = F.binary_cross_entropy_with_logits(output, target, reduction="none")
        return each.mean((-2, -1)), output.sigmoid().sub_(target).div_(features * rows)
    error = output - target
    if loss.name == "mse":
        return (error * error).mean((-2, -1)), error.mul_(2 / (features * rows))
    return error.abs().mean((-2, -1)), error.sign_().div_(features * rows)


class Backprop:
    """Fills `gradients`; without them, takes a step of plain SGD."""

    def __init__(self, stages: Sequence[Stage], gradients: dict[str, Tensor] | None) -> None:
        self._stages, self.gradients = stages, gradients
        self._first_trained = next(s for s in stages if isinstance(s, Linear | BatchNorm))

    def __call__(self, loss: Loss, inputs: Tensor, target: Tensor, lr: float) -> Tensor:
        """Returns the loss."""
        values = [inputs]
        for stage in self._stages:
            values.append(stage.forward(values[-1]))
        value, gradient = loss_and_gradient(loss, values[-1], target)
        for stage in reversed(self._stages):
            output = values.pop()
            if isinstance(stage, Linear):
                # Before the weights move.
                earlier = gradient if stage is self._first_trained else stage.backward(gradient)
                if self.gradients is None:
                    stage.descend(gradient, values[-1], lr)
                else:
                    stage.store_gradients(gradient, values[-1], self.gradients)
                gradient = earlier
            elif isinstance(stage, BatchNorm):
                gradient = stage.backward(gradient, values[-1], self.gradients, lr)
            else:
                gradient = stage.backward(gradient, values[-1], output)
            if stage is self._first_trained:
                break
        return value
