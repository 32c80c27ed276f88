"""Finds out what a model's outputs mean: where their classes are, and whether they are logits."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.assembly.description import loss_kind
from gpurun.assembly.loss_probe import LossProbe
from gpurun.assembly.probe import try_batch
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Experiment
from gpurun.training.batches import split_batch
from gpurun.training.decoding import Decoder, align, classes_second, logits_of, main_tensor
from gpurun.training.objective import Objective, Scored

_KEEPS_MEANING = re.compile("View|Squeeze|Unsqueeze|Reshape|Clone|ToCopy|Alias|Select|Clamp")
_HAS_CHANNELS = re.compile("Convolution|Upsample|BatchNorm")


class Tried(NamedTuple):
    """A first batch, through the model and the objective."""

    objective: Objective
    """Set to give the loss what it takes."""
    scored: Scored
    returned: Any
    """By the model alone. None if only the objective can call it."""
    target: Any


class Decoders(NamedTuple):
    for_metrics: Decoder
    for_predictions: Decoder
    """Another one where an objective hands on something else than the model's output."""


def model_output(model: nn.Module, batch: Any) -> Any:
    returned = []

    def keep(output: Any, target: Any) -> Tensor:
        returned.append(output)
        return torch.zeros(())

    try_batch(model, Objective(task="other", loss=keep), batch)
    return returned[0]


@dataclass(frozen=True)
class OutputReader:
    experiment: Experiment
    info: DataInfo
    earlier: Decoder | None
    """Of the run whose weights this one gets."""

    def try_model(self, model: nn.Module, objective: Objective, sample: Callable[[], Any]) -> Tried:
        """The user's loss gets the output as it is, and if it fails on that, as torch's take it."""
        target, returned = split_batch(sample())[1], None
        if objective.function:
            scored = try_batch(model, objective, sample())
            if self.info.task in ("classification", "binary"):
                with suppress(Exception):
                    returned = model_output(model, sample())
            return Tried(objective, scored, returned, target)
        returned = model_output(model, sample())

        def tried(class_axis: int | None) -> Tried:
            fitted = replace(objective, class_axis=class_axis)
            return Tried(fitted, try_batch(model, fitted, sample()), returned, target)

        output = logits_of(returned)
        has_classes = self.info.task == "classification" and isinstance(output, Tensor)
        if loss_kind(self.experiment.loss):
            return tried((has_classes and self._class_axis(output, target)) or 1)
        try:
            return tried(None)
        except Exception:
            if output is not returned or (has_classes and output.ndim > 2):
                with suppress(Exception):
                    return tried((has_classes and self._class_axis(output, target)) or 1)
            raise

    def decoders(
        self, model: nn.Module, tried: Tried, on_host: Any, warn: Callable[[str], None]
    ) -> Decoders:
        """`on_host` is the batch that was tried."""
        task, scored = self.info.task, tried.scored
        if task not in ("classification", "binary"):
            plain = Decoder(task=task, gives_probabilities=False)
            return Decoders(plain, plain)
        own, handed = main_tensor(tried.returned), scored.output
        decoder = Decoder(task=task, gives_probabilities=None)
        if own is not None and isinstance(tried.target, Tensor):
            probe = LossProbe(model, tried.objective, on_host, tried.returned)
            decoder = self._decoder(own, tried.target, tried, probe)
            self._check_last_layer(own, decoder, warn)
        target = tried.target if scored.target is None else scored.target
        if not (tried.objective.function and isinstance(handed, Tensor)):
            return Decoders(decoder, decoder)
        is_the_models = own is not None and own.shape == handed.shape and torch.equal(own, handed)
        if is_the_models or not isinstance(target, Tensor):
            return Decoders(decoder, decoder)
        other = self._decoder(handed, target, tried, None)
        if other.task == "binary" and own is not None:
            if _is_part_of(handed, own):
                other = replace(other, gives_probabilities=decoder.gives_probabilities)
            elif _is_part_of(handed, own.sigmoid()):
                other = replace(other, gives_probabilities=True)
        return Decoders(other, decoder)

    def _decoder(
        self, output: Tensor, target: Tensor, tried: Tried, probe: LossProbe | None
    ) -> Decoder:
        """With a `probe`, the output is the model's own."""
        if self.info.task == "classification":
            is_rearranged = tried.objective.class_axis is not None
            axis = self._class_axis(output, target, None if is_rearranged else probe)
            if axis and output.shape[axis] > 1:
                found = self._among_classes(output, axis, probe)
                return Decoder(task="classification", gives_probabilities=found, class_axis=axis)
            if tried.objective.built_in:
                raise InputError(
                    "model: it has one output, which gives no choice between classes. "
                    'For two classes, set train.loss = "bce-with-logits".'
                )
            if output.numel() != target.numel():
                return Decoder(task="classification", gives_probabilities=None)
            # Under the user's own loss: one number a label has no largest, so it means yes or no.
            if self.info.outputs > 2 and output.shape[1:2] in ((), (1,)):
                raise InputError(
                    f"model: it has one output, and the data {self.info.outputs} classes"
                )
            if self.info.outputs > 2:
                return Decoder(task="classification", gives_probabilities=None)
        if probe and not loss_kind(self.experiment.loss):
            self._refuse_blind_loss(tried, probe)
            is_one_hot = target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all()
            if is_one_hot and (probe.sees_only_differences() or _normalized_axes(output, [1])):
                found = self._among_classes(output, 1, None)
                return Decoder(task="classification", gives_probabilities=found)
        return Decoder(task="binary", gives_probabilities=self._yes_or_no(output, tried, probe))

    def _class_axis(
        self, output: Tensor, target: Any, probe: LossProbe | None = None
    ) -> int | None:
        """None where the output does not line up with labels."""
        if output.ndim < 2 or not isinstance(target, Tensor):
            return None
        if output.ndim > 2 and (named := self.experiment.train.class_axis) is not None:
            if not 0 < abs(named) < output.ndim:
                raise InputError(
                    f"train.class_axis: an output of shape {tuple(output.shape)} has no classes "
                    f"at {named}. The rows are at 0, and -1 is the last."
                )
            return named
        axes = [1, -1] if output.ndim > 2 else [-1]
        fitting = [
            a
            for a in axes
            if align("classification", classes_second(output, a), target) is not None
        ]
        if not fitting and output.numel() != target.numel():
            fitting = [axis for axis in axes if output.shape[axis] == self.info.outputs]
        if len(fitting) < 2:
            return next(iter(fitting), None)
        if axis := (probe and probe.class_axis(fitting)) or _evident_axis(output):
            return axis
        if self.earlier:
            return self.earlier.class_axis
        raise InputError(
            f"train.class_axis: an output of shape {tuple(output.shape)} could have its classes "
            "second or last. Set train.class_axis = -1 for (batch, time, classes), or 1 for "
            "(batch, classes, time)."
        )

    def _stated(self) -> bool | None:
        named = self.experiment.train.outputs
        return None if named is None else named == "probabilities"

    def _among_classes(self, output: Tensor, axis: int, probe: LossProbe | None) -> bool:
        """Whether it gives probabilities. The prediction is the largest either way."""
        if probe and (stated := self._stated()) is not None:
            return stated
        if _are_probabilities(output, axis):
            return True
        if self.earlier and not self.experiment.trains:
            return bool(self.earlier.gives_probabilities)
        if loss_kind(self.experiment.loss) or _are_probabilities(output.exp(), axis):
            return False
        return bool(probe and probe.wants_probabilities(axis))

    def _yes_or_no(self, output: Tensor, tried: Tried, probe: LossProbe | None) -> bool | None:
        """Whether it gives probabilities."""
        is_squashed = re.match("Sigmoid|Softmax|Hardsigmoid", _last_operation(output))
        if not probe and (is_squashed or ((output == 0) | (output == 1)).all()):
            return True
        if (stated := self._stated()) is not None:
            return stated
        if self.earlier and not self.experiment.trains:
            return self.earlier.gives_probabilities
        if kind := loss_kind(self.experiment.loss):
            return kind != "bce-with-logits"
        if is_squashed:
            return True
        has_level = probe and not probe.sees_only_differences()
        if probe and has_level and (found := probe.wants_probabilities(None)) is not None:
            return found
        # An objective may call the model's parts, where no made-up output can stand in.
        has_graph = output.grad_fn is not None
        return False if has_graph and _uses(tried, "BinaryCrossEntropyWithLogits") else None

    def _refuse_blind_loss(self, tried: Tried, probe: LossProbe) -> None:
        if (not tried.objective.function or _uses(tried, "LogSoftmax")) and probe.is_blind():
            key = "objective" if tried.objective.function else "loss"
            raise InputError(
                f"train.{key}: it is the same whatever the model answers, so nothing would be "
                "learnt. The model has one output for a yes or no, and a cross-entropy needs one "
                'for each class. Set train.loss = "cross-entropy", which gives it two, or use '
                "binary_cross_entropy_with_logits."
            )

    def _check_last_layer(
        self, output: Tensor, decoder: Decoder, warn: Callable[[str], None]
    ) -> None:
        """That the outputs are what a known loss takes them for."""
        name, last = loss_kind(self.experiment.loss), _last_operation(output)
        if name == "nll" and not _are_probabilities(output.exp(), decoder.class_axis):
            raise InputError(
                "train.loss: nll needs log-probabilities, and the model's outputs are not. End the "
                'model with log_softmax over the classes, or set train.loss = "cross-entropy".'
            )
        if name == "bce-with-logits" and last.startswith("Sigmoid"):
            raise InputError(
                "train.loss: bce-with-logits applies a sigmoid, and the model already ends with "
                'one. Remove that, or set train.loss = "torch.nn:BCELoss".'
            )
        if name == "cross-entropy" and last.startswith("Softmax"):
            warn(
                "The model ends with softmax, which cross-entropy applies again: it learns slowly."
            )


def _evident_axis(output: Tensor) -> int | None:
    """Where the shape leaves it open, the model's last layer may still show it."""
    if len(normalized := _normalized_axes(output, [1, -1])) == 1:
        return normalized[0]
    was_moved_there = output.stride(1) == 1 and not output.is_contiguous()
    return 1 if was_moved_there or _HAS_CHANNELS.search(_last_operation(output)) else None


def _normalized_axes(output: Tensor, axes: list[int]) -> list[int]:
    return [a for a in axes if _are_probabilities(output, a) or _are_probabilities(output.exp(), a)]


def _are_probabilities(output: Tensor, axis: int) -> bool:
    values = output.detach().float()
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < 1e-3).all())


def _is_part_of(part: Tensor, whole: Tensor) -> bool:
    values, allowed = (tensor.detach().cpu().float().flatten() for tensor in (part, whole))
    return bool(torch.isclose(values[:64, None], allowed).any(1).all())


def _last_operation(output: Tensor) -> str:
    node = output.grad_fn
    while node is not None and _KEEPS_MEANING.search(node.name()):
        node = node.next_functions[0][0]
    return node.name() if node is not None else ""


def _uses(tried: Tried, operation: str) -> bool:
    return any(name.startswith(operation) for name in _operations(tried.scored.scalars["loss"]))


def _operations(loss: Tensor) -> Iterator[str]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node.name()
            waiting += [earlier for earlier, _ in node.next_functions]
