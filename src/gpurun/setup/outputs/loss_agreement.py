"""Checks that the model, the loss and the usual metrics agree on what the outputs are."""

from typing import NamedTuple

from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.model.decoding import Decoder
from gpurun.setup.outputs import clues
from gpurun.setup.outputs.loss_probe import LossProbe

_OWN_PAIRS = 'To say what to compare, return "output" and "target" from a train.objective.'


class Findings(NamedTuple):
    """What the user's loss has shown."""

    padding: int | None = None
    """The label that it skips."""
    doubt: str | None = None
    """Why the usual metrics would be wrong."""
    is_readable: bool = True
    """Whether `predict` can still answer as usual."""


def examine(probe: LossProbe, decoder: Decoder) -> Findings:
    """Checks that the user's loss rewards what the usual metrics count, and finds its padding."""
    if decoder.task == "regression" and _prefers_other_amounts(probe):
        return Findings(doubt=f"the loss is not lowest where output equals target. {_OWN_PAIRS}")
    if decoder.task != "classification" or not decoder.gives_labels:
        return Findings()
    axis = decoder.class_axis
    padding = _padding_label(probe, axis)
    if _prefers_the_smallest(probe, axis):
        doubt = f"the loss wants the right class's output to be the smallest. {_OWN_PAIRS}"
        return Findings(padding, doubt, is_readable=False)
    are_sequences = probe.target.ndim == 2 and probe.target.shape[1] > 1
    if are_sequences and probe.skips_an_end(axis, padding):
        doubt = (
            f"the loss leaves some positions out, as when it shifts or masks them. {_OWN_PAIRS} "
            'To count every position, set train.outputs = "logits".'
        )
        return Findings(padding, doubt)
    return Findings(padding)


def _padding_label(probe: LossProbe, class_axis: int) -> int | None:
    """Finds the label that the loss skips, among the likely ones."""
    classes = probe.answer.shape[class_axis]
    labels = probe.target.long().flatten()
    likely = [int(labels.mode().values), int(labels.min()), int(labels.max())]
    likely += [0, classes - 1, -1, classes, 255]
    if len(labels) == len(probe.target):
        # With one label a row, a class that costs nothing is not padding.
        likely = [label for label in likely if not 0 <= label < classes]
    for label in dict.fromkeys(likely):
        if probe.skips(label, class_axis):
            return label
    return None


def _prefers_the_smallest(probe: LossProbe, class_axis: int) -> bool:
    """Whether raising the right class's output costs more, and lowering it less."""
    raising_costs = probe.gain(yes=0.9, no=0.5, class_axis=class_axis) < 0
    return raising_costs and probe.gain(yes=0.1, no=0.5, class_axis=class_axis) > 0


def _prefers_other_amounts(probe: LossProbe) -> bool:
    """Whether the loss is lowest away from the target.

    That is so with a hinge on -1 and 1, or where the output is the logarithm of a rate.
    """
    if probe.answer.numel() != probe.target.numel():
        return False
    same = probe.loss_of_scaled(1)
    larger = probe.loss_of_scaled(3)
    smaller = probe.loss_of_scaled(1 / 3)
    opposite = probe.loss_of_scaled(-1)
    return smaller < same or larger <= same < opposite


def check_last_layer(name: str | None, output: Tensor, decoder: Decoder) -> None:
    """Checks that the outputs are what the built-in loss of this name takes them for."""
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
