"""Finds out what a model's outputs mean: where their classes are, and whether they are logits."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data.batches import leaves, split_batch
from gpurun.model.decoding import Decoder, align, classes_second, logits_of, main_tensor
from gpurun.model.first_call import FirstRows, model_output, try_batch
from gpurun.model.objective import Objective, Scored
from gpurun.setup.outputs import clues, loss_agreement
from gpurun.setup.outputs.loss_probe import LossProbe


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
    padding: int | None = None
    doubt: str | None = None


class Reading(NamedTuple):
    """How to read a model's outputs. The fields are those of a Setup."""

    decoder: Decoder
    metric_decoder: Decoder
    loss_class_axis: int | None
    padding: int | None
    doubt: str | None


@dataclass(frozen=True)
class OutputReader:
    experiment: Experiment
    info: DataInfo
    loss_kind: str | None
    """The built-in loss that reads outputs as the run's does, where that is known."""
    earlier: Decoder | None
    """Of the run whose weights this one gets."""
    is_task_stated: bool

    def read(self, model: nn.Module, tried: Tried, on_host: Any) -> Reading:
        """Decides how to read the outputs. `on_host` is the batch that was tried."""
        found = self.decoders(model, tried, on_host)
        return Reading(
            decoder=found.for_predictions,
            metric_decoder=found.for_metrics,
            loss_class_axis=tried.objective.class_axis,
            padding=found.padding,
            doubt=found.doubt,
        )

    def try_model(self, model: nn.Module, objective: Objective, rows: FirstRows) -> Tried:
        """The user's loss gets the output as it is, and if it fails on that, as torch's take it."""
        if not objective.can_score:
            return Tried(objective, Scored({}, None, None), None, None)
        sample = rows.on_device
        returned = None
        if objective.function:
            scored = try_batch(model, objective, sample())
            if self.info.task != "other":
                with suppress(Exception):
                    returned = model_output(model, sample())
            return Tried(objective, scored, returned, split_batch(sample())[1])
        returned = model_output(model, sample())
        _, target = split_batch(sample())

        def tried(class_axis: int | None) -> Tried:
            fitted = replace(objective, class_axis=class_axis)
            return Tried(fitted, try_batch(model, fitted, sample()), returned, target)

        output = logits_of(returned)
        has_classes = self.info.task == "classification" and isinstance(output, Tensor)
        if self.loss_kind:
            return tried((has_classes and self._class_axis(output, target)) or 1)
        try:
            return tried(None)
        except Exception:
            if output is not returned or (has_classes and output.ndim > 2):
                with suppress(Exception):
                    return tried((has_classes and self._class_axis(output, target)) or 1)
            raise

    def decoders(self, model: nn.Module, tried: Tried, on_host: Any) -> Decoders:
        """`on_host` is the batch that was tried."""
        task, scored, target = self.info.task, tried.scored, tried.target
        unknown = None if task in ("classification", "binary") else False
        if not tried.objective.can_score:
            given = self._stated() if unknown is None else unknown
            axis = self.experiment.train.class_axis or 1
            stated = Decoder(task=task, gives_probabilities=given, class_axis=axis)
            return Decoders(stated, stated)
        first = main_tensor(tried.returned, 0)
        if task == "classification" and scored.output is None and first is not None:
            probe = LossProbe(model, tried.objective, on_host, tried.returned, first)
            if self.info.outputs not in first.shape[1:] and probe.ignores_labels():
                raw = Decoder(task="other", gives_probabilities=False)
                return Decoders(raw, raw, doubt="the objective does not use the labels.")
        place = self._place(tried)
        decoder = Decoder(task=task, gives_probabilities=unknown, place=place)
        own = main_tensor(tried.returned, place)
        if task == "other" or own is None or not isinstance(target, Tensor):
            return Decoders(self._of_handed(tried, own, decoder), decoder)
        probe = LossProbe(model, tried.objective, on_host, tried.returned, own)
        if task != "regression":
            decoder = replace(self._decoder(own, target, tried, probe), place=place)
            loss_agreement.check_last_layer(self.loss_kind, own, decoder)
        elif _is_same(own, scored.output) and self._takes_shares(own, target, probe):
            decoder = Decoder(task="classification", gives_probabilities=False, place=place)
        for_metrics = self._of_handed(tried, own, decoder)
        if self.loss_kind or decoder.task != task:
            return Decoders(for_metrics, decoder)
        padding, doubt, is_readable = loss_agreement.examine(probe, decoder)
        if self._stated() is not None or not doubt:
            return Decoders(for_metrics, decoder, padding)
        unread = replace(decoder, gives_probabilities=None)
        if _is_same(own, scored.output) and not (
            tried.objective.function and scored.target is not None
        ):
            for_metrics = unread
        return Decoders(for_metrics, decoder if is_readable else unread, padding, doubt)

    def _place(self, tried: Tried) -> int:
        """Which of the tensors that the model returns is its answer."""
        tensors, target, info = leaves(logits_of(tried.returned)), tried.target, self.info
        if len(tensors) < 2 or info.task == "other" or not isinstance(target, Tensor):
            return 0

        def fits(tensor: Tensor) -> bool:
            if info.task == "classification":
                return tensor.numel() == target.numel() * info.outputs
            return tensor.numel() == target.numel()

        handed = [at for at, each in enumerate(tensors) if _is_same(each, tried.scored.output)]
        places = handed[:1] or [at for at, each in enumerate(tensors) if fits(each)]
        # A model that samples gives an objective other values each time.
        is_usual = info.task == "regression" and tried.objective.function and 0 in places
        if len(places) != 1 and not is_usual:
            warn(
                f"The model returns {len(tensors)} tensors, and `predict` will answer by number "
                f'{min(places, default=0) + 1}. To choose, return a dict with the key "logits".'
            )
        return min(places, default=0)

    def _takes_shares(self, output: Tensor, target: Tensor, probe: LossProbe) -> bool:
        """Soft or one-hot labels, under a loss that applies a softmax."""
        are_shares = target.ndim == 2 and target.shape[1] > 1 and output.shape == target.shape
        is_own = not (probe.objective.built_in or self.is_task_stated)
        return (
            is_own
            and are_shares
            and clues.are_probabilities(target, 1)
            and probe.sees_only_differences()
        )

    def _of_handed(self, tried: Tried, own: Tensor | None, decoder: Decoder) -> Decoder:
        """For the metrics, to which an objective may hand more than the model's output."""
        handed, target = tried.scored.output, tried.scored.target
        target = tried.target if target is None else target
        is_handed = tried.objective.function and isinstance(handed, Tensor)
        has_labels = self.info.task in ("classification", "binary") and isinstance(target, Tensor)
        if not (is_handed and has_labels) or _is_same(own, handed):
            return decoder
        other = self._decoder(handed, target, tried, None)
        if other.task == "binary" and own is not None:
            if clues.is_part_of(handed, own):
                return replace(other, gives_probabilities=decoder.gives_probabilities)
            if clues.is_part_of(handed, own.sigmoid()):
                return replace(other, gives_probabilities=True)
        return other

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
                    "it has one output, which gives no choice between classes. "
                    'For two classes, set train.loss = "bce-with-logits"; for amounts, "mse".',
                    key="model",
                )
            if output.numel() != target.numel():
                return Decoder(task="classification", gives_probabilities=None)
            # Under the user's own loss: one number a label has no largest, so it means yes or no.
            if self.info.outputs > 2 and output.shape[1:2] in ((), (1,)):
                raise InputError(
                    f"it has one output, and the data {self.info.outputs} classes", key="model"
                )
            if self.info.outputs > 2:
                return Decoder(task="classification", gives_probabilities=None)
        if probe and not self.loss_kind:
            self._refuse_blind_loss(tried, probe)
        if probe and not tried.objective.built_in:
            is_one_hot = target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all()
            if is_one_hot and (probe.sees_only_differences() or clues.normalized_axes(output, [1])):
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
                    f"an output of shape {tuple(output.shape)} has no classes "
                    f"at {named}. The rows are at 0, and -1 is the last.",
                    key="train.class_axis",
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
        if axis := (probe and probe.class_axis(fitting)) or clues.evident_axis(output):
            return axis
        if self.earlier:
            return self.earlier.class_axis
        raise InputError(
            f"an output of shape {tuple(output.shape)} could have its classes "
            "second or last. Set train.class_axis = -1 for (batch, time, classes), or 1 for "
            "(batch, classes, time).",
            key="train.class_axis",
        )

    def _stated(self) -> bool | None:
        named = self.experiment.train.outputs
        return None if named is None else named == "probabilities"

    def _among_classes(self, output: Tensor, axis: int, probe: LossProbe | None) -> bool:
        """Whether it gives probabilities. The prediction is the largest either way."""
        if probe and (stated := self._stated()) is not None:
            return stated
        if clues.are_probabilities(output, axis):
            return True
        if self.earlier and not self.experiment.trains:
            return bool(self.earlier.gives_probabilities)
        if self.loss_kind or clues.are_probabilities(output.exp(), axis):
            return False
        return bool(probe and probe.wants_probabilities(axis))

    def _yes_or_no(self, output: Tensor, tried: Tried, probe: LossProbe | None) -> bool | None:
        """Whether it gives probabilities."""
        is_squashed = re.match("Sigmoid|Softmax|Hardsigmoid", clues.last_operation(output))
        if not probe and (is_squashed or ((output == 0) | (output == 1)).all()):
            return True
        if (stated := self._stated()) is not None:
            return stated
        if self.earlier and not self.experiment.trains:
            return self.earlier.gives_probabilities
        if kind := self.loss_kind:
            return kind != "bce-with-logits"
        if is_squashed:
            return True
        has_level = probe and not probe.sees_only_differences()
        if probe and has_level and (found := probe.wants_probabilities(None)) is not None:
            return found
        # An objective may call the model's parts, where no made-up output can stand in.
        has_graph = output.grad_fn is not None
        return (
            False
            if has_graph
            and clues.uses(tried.scored.scalars["loss"], "BinaryCrossEntropyWithLogits")
            else None
        )

    def _refuse_blind_loss(self, tried: Tried, probe: LossProbe) -> None:
        if (
            not tried.objective.function or clues.uses(tried.scored.scalars["loss"], "LogSoftmax")
        ) and probe.is_blind():
            key = "objective" if tried.objective.function else "loss"
            raise InputError(
                "it is the same whatever the model answers, so nothing would be "
                "learnt. The model has one output for a yes or no, and a cross-entropy needs one "
                'for each class. Set train.loss = "cross-entropy", which gives it two, or use '
                "binary_cross_entropy_with_logits.",
                key=f"train.{key}",
            )


def _is_same(tensor: Tensor | None, other: Any) -> bool:
    if tensor is None or not isinstance(other, Tensor):
        return False
    is_comparable = tensor.device == other.device and tensor.layout == other.layout == torch.strided
    return is_comparable and torch.equal(tensor, other)
