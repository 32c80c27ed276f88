"""Computes the forward and backward pass of a stack of layers, written out.

Activations are (rows, features). A leading dimension, where there is one, counts separate models.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from gpurun.engines.dense_layers import (
    ActivationLayer,
    BatchNormLayer,
    DropoutLayer,
    Layer,
    LinearLayer,
)
from gpurun.model.losses import Loss

_FEW_ROWS = 16
_MOST_JOINED_ROWS = 256
_LARGE_WEIGHT = 256 * 256


def _detached(parameters: Mapping[str, Tensor], name: str | None) -> Tensor | None:
    if name is None:
        return None
    return parameters[name].detach()


class Linear:
    """One linear layer's tensors and products."""

    def __init__(self, layer: LinearLayer, parameters: Mapping[str, Tensor]) -> None:
        self._weight_name = layer.weight
        self._bias_name = layer.bias
        self.weight = parameters[layer.weight].detach()
        self.bias = _detached(parameters, layer.bias)
        self._transposed = self.weight.mT
        self._bias_row = None
        if self.bias is not None:
            self._bias_row = self.bias.unsqueeze(-2)
        self._has_one_output = self.weight.shape[-2] == 1
        self._product: Callable[..., Tensor] = torch.mm
        self._product_plus_bias: Callable[..., Tensor] = torch.addmm
        self._add_product_to_weight: Callable[..., Tensor] = self.weight.addmm_
        has_several_models = self.weight.ndim == 3
        if has_several_models:
            self._product = torch.bmm
            self._product_plus_bias = torch.baddbmm
            self._add_product_to_weight = self.weight.baddbmm_

    def forward(self, inputs: Tensor) -> Tensor:
        if self._bias_row is None:
            return self._product(inputs, self._transposed)
        return self._product_plus_bias(self._bias_row, inputs, self._transposed)

    def backward(self, gradient: Tensor) -> Tensor:
        """Turns the output's gradient into the input's."""
        if self._has_one_output:
            return gradient * self.weight
        return self._product(gradient, self.weight)

    def store_gradients(self, gradient: Tensor, inputs: Tensor, into: Mapping[str, Tensor]) -> None:
        self._product(gradient.mT, inputs, out=into[self._weight_name])
        if self._bias_name:
            torch.sum(gradient, -2, out=into[self._bias_name])

    def descend(self, gradient: Tensor, inputs: Tensor, lr: float) -> None:
        """Takes a step of plain SGD, folded into the product, so that no gradient is stored."""
        self._add_product_to_weight(gradient.mT, inputs, alpha=-lr)
        if self.bias is not None:
            self.bias.add_(gradient.sum(-2), alpha=-lr)


class BlockedLinear(Linear):
    """Gives each thread its own block of the weight, for a small batch and a large weight."""

    def __init__(self, layer: LinearLayer, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(layer, parameters)
        self._block_count = math.gcd(len(self.weight), torch.get_num_threads())
        self._blocks = self.weight.unflatten(0, (self._block_count, -1))

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = torch.bmm(inputs.expand(self._block_count, -1, -1), self._blocks.mT)
        output = pieces.transpose(0, 1).flatten(1)
        if self.bias is not None:
            output.add_(self.bias)
        return output

    def backward(self, gradient: Tensor) -> Tensor:
        pieces = gradient.unflatten(1, (self._block_count, -1)).transpose(0, 1)
        return torch.bmm(pieces, self._blocks).sum(0)


@functools.cache
def _bernoulli_compares_uniforms() -> bool:
    """Whether `bernoulli_` compares uniform draws. Some builds of torch draw it in another way."""
    one = torch.Generator().manual_seed(0)
    other = torch.Generator().manual_seed(0)
    drawn = torch.empty(1000).bernoulli_(0.7, generator=one).bool()
    compared = torch.rand(1000, dtype=torch.float64, generator=other) < 0.7
    return torch.equal(drawn, compared) and torch.equal(one.get_state(), other.get_state())


class Dropout:
    """Draws the masks that an eager step would."""

    def __init__(self, layer: DropoutLayer) -> None:
        self._probability = layer.probability
        self._mask = torch.empty(0)
        self._kept_share = torch.tensor(1 - layer.probability, dtype=torch.float64)
        self._compares_uniforms = layer.probability < 1 and _bernoulli_compares_uniforms()

    def forward(self, inputs: Tensor) -> Tensor:
        # Not `ones_like`: draws go in the order of memory, and a blocked product may be transposed.
        if self._compares_uniforms:
            # A third quicker than torch's own, which branches on each draw.
            draws = torch.rand(inputs.shape, dtype=torch.float64)
            self._mask = draws.lt_(self._kept_share).to(inputs.dtype).div_(self._kept_share)
        else:
            self._mask = torch.dropout_(inputs.new_ones(inputs.shape), self._probability, True)
        return inputs * self._mask

    def backward(self, gradient: Tensor, inputs: Tensor, output: Tensor) -> Tensor:
        return gradient.mul_(self._mask)


class BatchNorm:
    """Calls the kernels that BatchNorm1d and its backward pass would."""

    def __init__(self, layer: BatchNormLayer, parameters: Mapping[str, Tensor]) -> None:
        self._layer = layer
        self._weight = _detached(parameters, layer.weight)
        self._bias = _detached(parameters, layer.bias)
        self._wanted_gradients = (True, bool(layer.weight), bool(layer.bias))
        """Whether the input's, the weight's and the bias's are needed."""
        self._batch_statistics: Sequence[Tensor] = ()

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self._layer
        if layer.counter is not None:
            layer.counter.add_(1)
        output, *self._batch_statistics = torch.native_batch_norm(
            inputs,
            self._weight,
            self._bias,
            layer.running_mean,
            layer.running_var,
            True,  # training
            layer.momentum,
            layer.eps,
        )
        return output

    def backward(
        self, gradient: Tensor, inputs: Tensor, into: Mapping[str, Tensor] | None, lr: float
    ) -> Tensor:
        """Returns the input's gradient, and stores those of the weight and the bias.

        With nowhere to store them, it takes a step of plain SGD.
        """
        layer = self._layer
        gradients: Sequence[Tensor] = torch.ops.aten.native_batch_norm_backward.default(
            gradient,
            inputs,
            self._weight,
            None,  # running_mean
            None,  # running_var
            *self._batch_statistics,
            True,  # training
            layer.eps,
            self._wanted_gradients,
        )
        input_gradient, weight_gradient, bias_gradient = gradients
        if into is None:
            if self._weight is not None:
                self._weight.add_(weight_gradient, alpha=-lr)
            if self._bias is not None:
                self._bias.add_(bias_gradient, alpha=-lr)
        else:
            if layer.weight:
                into[layer.weight].copy_(weight_gradient)
            if layer.bias:
                into[layer.bias].copy_(bias_gradient)
        return input_gradient


Stage = Linear | ActivationLayer | Dropout | BatchNorm


def stage_for(layer: Layer, parameters: Mapping[str, Tensor], rows: int) -> Stage:
    """Returns what computes this layer on batches of so many rows."""
    match layer:
        case ActivationLayer():
            return layer
        case DropoutLayer():
            return Dropout(layer)
        case BatchNormLayer():
            return BatchNorm(layer, parameters)
    if _are_blocks_faster(parameters[layer.weight], rows):
        return BlockedLinear(layer, parameters)
    return Linear(layer, parameters)


def _are_blocks_faster(weight: Tensor, rows: int) -> bool:
    """Decides by shape, never by a timing, so that a seed always gives the same bits."""
    if weight.ndim != 2 or weight.numel() < _LARGE_WEIGHT:
        return False
    if rows < _FEW_ROWS:
        return True
    # The blocks' results must be joined, which costs more with each row and each thread.
    threads = torch.get_num_threads()
    return rows * threads <= _MOST_JOINED_ROWS and len(weight) % threads == 0


def loss_and_gradient(loss: Loss, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean loss of each model, and its gradient. `target` is (rows, 1 or outputs)."""
    rows, features = output.shape[-2:]
    if loss.name in ("cross-entropy", "nll"):
        smoothing = loss.label_smoothing
        log_probabilities = output.log_softmax(-1)
        wanted = torch.full_like(log_probabilities, smoothing / features)
        wanted.scatter_(-1, target, 1 - smoothing + smoothing / features)
        if smoothing:
            terms = log_probabilities * wanted
        else:
            terms = log_probabilities.gather(-1, target)
        value = terms.sum((-2, -1)).div_(-rows)
        gradient = output.softmax(-1).sub_(wanted).div_(rows)
    elif loss.name == "bce-with-logits":
        terms = F.binary_cross_entropy_with_logits(output, target, reduction="none")
        value = terms.mean((-2, -1))
        gradient = output.sigmoid().sub_(target).div_(features * rows)
    elif loss.name == "mse":
        error = output - target
        value = (error * error).mean((-2, -1))
        gradient = error.mul_(2 / (features * rows))
    else:  # mae
        error = output - target
        value = error.abs().mean((-2, -1))
        gradient = error.sign_().div_(features * rows)
    return value, gradient


class Backprop:
    """Runs the stages forward and backward.

    It fills `gradients`. Without them, it takes a step of plain SGD.
    """

    def __init__(self, stages: Sequence[Stage], gradients: dict[str, Tensor] | None) -> None:
        self._stages = stages
        self.gradients = gradients
        self._first_trained = next(
            stage for stage in stages if isinstance(stage, Linear | BatchNorm)
        )

    def __call__(self, loss: Loss, inputs: Tensor, target: Tensor, lr: float) -> Tensor:
        """Returns the loss."""
        activations = [inputs]
        for stage in self._stages:
            activations.append(stage.forward(activations[-1]))
        value, gradient = loss_and_gradient(loss, activations[-1], target)
        for stage in reversed(self._stages):
            output = activations.pop()
            if isinstance(stage, Linear):
                output_gradient = gradient
                if stage is not self._first_trained:
                    # Before the weights move.
                    gradient = stage.backward(output_gradient)
                if self.gradients is None:
                    stage.descend(output_gradient, activations[-1], lr)
                else:
                    stage.store_gradients(output_gradient, activations[-1], self.gradients)
            elif isinstance(stage, BatchNorm):
                gradient = stage.backward(gradient, activations[-1], self.gradients, lr)
            else:
                gradient = stage.backward(gradient, activations[-1], output)
            if stage is self._first_trained:
                break
        return value
