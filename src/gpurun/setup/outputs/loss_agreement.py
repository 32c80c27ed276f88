"""Checks that the model, the loss and the usual metrics agree on what the outputs are."""

from typing import NamedTuple

from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data.batches import split_batch
from gpurun.model.decoding import Decoder
from gpurun.setup.outputs import clues
from gpurun.setup.outputs.loss_probe import LossProbe

_OWN_PAIRS = 'To say what to compare, return "output" and "target" from a train.objective.'


class Findings(NamedTuple):
    padding: int | None = None
    doubt: str | None = None
    is_readable: bool = True
    """Whether `predict` can still answer as usual."""


def examine(probe: LossProbe, decoder: Decoder) -> Findings:
    target, axis = split_batch(probe.batch)[1], decoder.class_axis
    if decoder.task == "regression" and _prefers_other_amounts(probe, target):
        return Findings(None, f"the loss is not lowest where output equals target. {_OWN_PAIRS}")
    if decoder.task != "classification" or not decoder.gives_labels:
        return Findings()
    padding = _padding_label(probe, target, axis)
    if probe.gain(0.9, 0.5, axis) < 0 < probe.gain(0.1, 0.5, axis):
        doubt = f"the loss wants the right class's output to be the smallest. {_OWN_PAIRS}"
        return Findings(padding, doubt, is_readable=False)
    if target.ndim == 2 and target.shape[1] > 1 and probe.skips_an_end(axis, padding):
        return Findings(
            padding,
            f"the loss leaves some positions out, as when it shifts or masks them. {_OWN_PAIRS} "
            'To count every position, set train.outputs = "logits".',
        )
    return Findings(padding)


def _padding_label(probe: LossProbe, target: Tensor, class_axis: int) -> int | None:
    """The label that the loss skips. With one label a row, a class that costs nothing is none."""
    classes, seen = probe.real.shape[class_axis], target.long().flatten()
    likely = [int(each) for each in (seen.mode().values, seen.min(), seen.max())]
    likely += [0, classes - 1, -1, classes, 255]
    if len(seen) == len(target):
        likely = [label for label in likely if not 0 <= label < classes]
    return next((each for each in dict.fromkeys(likely) if probe.skips(each, class_axis)), None)


def _prefers_other_amounts(probe: LossProbe, target: Tensor) -> bool:
    """As with a hinge on -1 and 1, or the logarithm of a rate."""
    if probe.real.numel() != target.numel():
        return False
    same, larger, smaller, opposite = (probe.loss_of_scaled(f) for f in (1, 3, 1 / 3, -1))
    return smaller < same or larger <= same < opposite


def check_last_layer(name: str | None, output: Tensor, decoder: Decoder) -> None:
    """That the outputs are what the built-in loss of this name takes them for."""
    last = clues.last_operation(output)
    if name == "nll" and not clues.are_probabilities(output.exp(), decoder.class_axis):
        raise InputError(
            "nll needs log-probabilities, and the model's outputs are not. End the "
            'model with log_softmax over the classes, or set train.loss = "cross-entropy".',
            key="train.loss",
        )
    if name == "bce-with-logits" and last.startswith("Sigmoid"):
        raise InputError(
            "bce-with-logits applies a sigmoid, and the model already ends with "
            'one. Remove that, or set train.loss = "torch.nn:BCELoss".',
            key="train.loss",
        )
    if name == "cross-entropy" and last.startswith("Softmax"):
        warn("The model ends with softmax, which cross-entropy applies again: it learns slowly.")
