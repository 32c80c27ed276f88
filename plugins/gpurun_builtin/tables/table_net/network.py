"""table-net's members as one module. Every parameter has the members along its first axis."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gpurun
from gpurun_builtin.tables.table_net import TableNetOptions

YES_OR_NO = ("binary", "multi-label")

_QUANTILES = 24
_EMBEDDING = 3
_DROPOUT = 0.05
_ROWS_FOR_FULL_PACE = 10_000
_MOST_SAMPLED_VALUES = 2**23
# These keep the first layer, and so a step's time and memory, within bounds on a wide table.
_MOST_NUMBERS_WITH_CURVES = 500
_MOST_INPUTS_AT_FULL_WIDTH = 1600
_FEWEST_UNITS = 8
# Adam moves every parameter at one pace, so these factors act as learning rates of their own.
_SCALE_PACE = 6.0
_BIAS_PACE = 0.1


class Numbers(nn.Module):
    """Scales each number by its quartiles, and learns a few curves that bend at its quantiles.

    The curves let a net cut a number anywhere, as a tree does, and a long tail does not upset them.
    """

    quantiles: Tensor
    mean_ramps: Tensor
    pace: Tensor
    """How fast the curves learn. It is low for few rows, which they would learn by heart."""

    def __init__(self, members: int, count: int, has_curves: bool) -> None:
        super().__init__()
        self.register_buffer("quantiles", torch.linspace(-2, 2, _QUANTILES + 1).repeat(count, 1))
        self.register_buffer("mean_ramps", 1 - (torch.arange(_QUANTILES) + 0.5) / _QUANTILES)
        self.register_buffer("pace", torch.ones(()))
        if has_curves:
            self.weight = nn.Parameter(0.3 * torch.randn(members, count, _QUANTILES, _EMBEDDING))

    def scaled(self, values: Tensor) -> Tensor:
        least, lower, median, upper, most = self.quantiles[:, :: _QUANTILES // 4].unbind(1)
        spread = torch.where(upper > lower, upper - lower, (most - least) / 2)
        centred = values - median
        # A number that never varied in training becomes 0.
        spread = torch.where(spread > 0, spread, torch.inf)
        scaled = (centred / spread).clamp(-1e4, 1e4)
        return scaled * torch.rsqrt(1 + (scaled / 3).square())

    def curves(self, values: Tensor) -> Tensor:
        """Returns each member's curves, with the shape (members, rows, curves)."""
        members, count = self.weight.shape[:2]
        beyond = values.unsqueeze(2) - self.quantiles[:, :-1]
        gaps = self.quantiles.diff(dim=1)
        # A value that fills several quantiles lies halfway up their ramps.
        passed = torch.where(gaps > 0, beyond / gaps, beyond.sign() / 2 + 0.5).clamp(0, 1)
        ramps = (passed - self.mean_ramps) * (self.pace * 2 * _QUANTILES**-0.5)
        curves = torch.bmm(ramps.transpose(0, 1), self.weight.permute(1, 2, 0, 3).flatten(2))
        by_member = curves.view(count, -1, members, _EMBEDDING).permute(2, 1, 0, 3)
        return by_member.flatten(2)


class Linear(nn.Module):
    """A linear layer for each member. `size` scales its first weights."""

    def __init__(self, members: int, inputs: int, outputs: int, size: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(size * torch.randn(members, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        # Here and not in the first weights, so that one learning rate suits any width.
        self.factor = inputs**-0.5

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight, beta=_BIAS_PACE, alpha=self.factor)


class FirstLayer(nn.Module):
    """A linear layer with a learned scale for each input, which turns the useless ones down."""

    def __init__(self, members: int, inputs: int, outputs: int, factor: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, inputs, outputs))
        self.scale = nn.Parameter(torch.zeros(members, inputs, 1))
        self.factor = factor

    def forward(self, inputs: Tensor, added: Tensor) -> Tensor:
        # Scaling the weights spares the backward pass a gradient for the inputs.
        weight = self.weight * (1 + _SCALE_PACE * self.scale)
        return torch.baddbmm(added, inputs.expand(len(weight), -1, -1), weight, alpha=self.factor)


class TableNet(nn.Module):
    """The ensemble."""

    number_inputs: Tensor
    flag_inputs: Tensor
    """The places of the inputs that are only 0 or 1."""
    flag_means: Tensor
    target_statistics: Tensor
    """The mean, standard deviation, least and most of each output."""

    def __init__(self, options: TableNetOptions, data: gpurun.DataInfo) -> None:
        super().__init__()
        has_one_label = data.task == "classification" and math.prod(data.target_shape) == 1
        if not has_one_label and data.task not in ("regression", *YES_OR_NO):
            raise gpurun.InputError("table-net needs one class, or numbers, as each row's target.")
        self.task = data.task
        self.members = options.members
        self.version = options.version
        self.held_rows_out = False
        """Whether the members have trained on their own rows, as they do under their own loss."""

        width = math.prod(data.input_shape)
        numbers = data.extra.get("numbers", range(width))
        flags = sorted(set(range(width)).difference(numbers))
        self.register_buffer("number_inputs", torch.tensor(numbers, dtype=torch.long))
        self.register_buffer("flag_inputs", torch.tensor(flags, dtype=torch.long))
        self.register_buffer("flag_means", torch.zeros(len(flags)))
        unknown = torch.tensor([0, 1, -1e30, 1e30]).unsqueeze(1).repeat(1, data.outputs)
        self.register_buffer("target_statistics", unknown)

        curves = _EMBEDDING * len(numbers)
        units = options.width
        if options.version > 1:
            if len(numbers) > _MOST_NUMBERS_WITH_CURVES:
                curves = 0
            units = min(units, max(_FEWEST_UNITS, units * _MOST_INPUTS_AT_FULL_WIDTH // width))

        # The layers draw their first weights in this order.
        self.numbers = Numbers(self.members, len(numbers), bool(curves)) if numbers else None
        factor = (width + curves) ** -0.5
        self.of_inputs = FirstLayer(self.members, inputs=width, outputs=units, factor=factor)
        self.of_curves = None
        if curves:
            self.of_curves = FirstLayer(self.members, inputs=curves, outputs=units, factor=factor)
        self.bias = nn.Parameter(torch.zeros(self.members, 1, units))
        self.later = nn.ModuleList()
        for _ in range(options.layers - 1):
            self.later.append(Linear(self.members, inputs=units, outputs=options.width))
            units = options.width
        self.later.append(Linear(self.members, inputs=units, outputs=data.outputs, size=0.1))

    def prepare(self, batches: Iterable[Any]) -> None:
        """Measures the training rows: the flags' means, the quantiles, and the targets."""
        rows, targets = _sample_inputs(batches)
        self.flag_means.copy_(rows[:, self.flag_inputs].mean(0))
        if self.numbers:
            places = torch.linspace(0, len(rows) - 1, _QUANTILES + 1).round().long()
            sorted_numbers = rows[:, self.number_inputs].sort(0).values
            self.numbers.quantiles.copy_(sorted_numbers[places].T)
            row_count = sum(map(len, targets))
            self.numbers.pace.fill_(min(1, row_count / _ROWS_FOR_FULL_PACE) ** 0.5)
        if self.task == "regression":
            values = torch.cat(targets).double()
            spread = values.std(0, correction=0)
            spread = torch.where(spread > 0, spread, 1)
            least, most = values.aminmax(dim=0)
            self.target_statistics.copy_(torch.stack([values.mean(0), spread, least, most]))

    def widen_range(self, target: Tensor) -> None:
        """Widens the range that predictions stay in, to take in this batch's targets."""
        least, most = self.target_statistics[2:]
        extremes = target.reshape(len(target), -1).to(least).aminmax(dim=0)
        least.clamp_(max=extremes.min)
        most.clamp_(min=extremes.max)

    def each_member(self, inputs: Tensor) -> Tensor:
        """Returns logits or standardized numbers, with the shape (members, rows, outputs)."""
        if inputs.ndim == 1:
            inputs = inputs.unsqueeze(1)
        inputs = inputs.flatten(1).to(self.flag_means.dtype)
        shared = inputs.index_select(1, self.flag_inputs) - self.flag_means
        hidden = _BIAS_PACE * self.bias
        if self.numbers:
            values = inputs.index_select(1, self.number_inputs)
            shared = torch.cat([shared, self.numbers.scaled(values)], 1)
            if self.of_curves:
                hidden = self.of_curves(self.numbers.curves(values), hidden)
        hidden = self.of_inputs(shared, hidden)
        for layer in self.later:
            hidden = F.silu(hidden)
            if self.training:
                # One mask for all members, since drawing it costs more than the layer does.
                is_kept = torch.rand_like(hidden[0]) > _DROPOUT
                hidden = hidden * (is_kept / (1 - _DROPOUT))
            hidden = layer(hidden)
        outputs: Tensor = hidden.to(inputs.dtype)
        return outputs

    def forward(self, inputs: Tensor) -> Tensor:
        """Averages the members' probabilities, as logits, or their numbers, within the range."""
        outputs = self.each_member(inputs)
        if self.task == "classification":
            return outputs.log_softmax(2).logsumexp(0) - math.log(self.members)
        if self.task in YES_OR_NO:
            return F.logsigmoid(outputs).logsumexp(0) - F.logsigmoid(-outputs).logsumexp(0)
        mean, spread, least, most = self.target_statistics.unbind()
        # In training too: under another loss, members would learn to offset each other's excess.
        return torch.mean((outputs * spread + mean).clamp(least, most), 0)


def _sample_inputs(batches: Iterable[Any]) -> tuple[Tensor, list[Tensor]]:
    """Returns an even sample of the inputs, of a limited size, and every batch's targets."""
    sample: list[Tensor] = []
    targets = []
    stride = 1
    for inputs, target in batches:
        sample.append(inputs.reshape(len(inputs), -1)[::stride].clone())
        targets.append(target.reshape(len(target), -1))
        if sum(map(torch.numel, sample)) > _MOST_SAMPLED_VALUES:
            sample = [torch.cat(sample)[::2]]
            stride *= 2
    return torch.cat(sample), targets
