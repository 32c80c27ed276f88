"""Tries a model on its first batch, and decides how `predict` and the metrics read its outputs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.contract.data import YES_OR_NO
from gpurun.contract.messages import warn
from gpurun.data.batches import leaves, split_batch
from gpurun.model.decoding import Decoder, decoded_as, logits_of, main_tensor
from gpurun.model.first_call import FirstRows, model_output, try_batch
from gpurun.model.objective import Objective, Scored
from gpurun.setup.outputs import clues, loss_agreement
from gpurun.setup.outputs.labels import Evidence, LabelReader
from gpurun.setup.outputs.loss_probe import LossProbe


class Tried(NamedTuple):
    """A first batch, through the model and the objective."""

    objective: Objective
    """Set to give the loss what it takes."""
    scored: Scored
    returned: Any
    """By the model alone. None if only the objective can call it."""
    target: Any


class Reading(NamedTuple):
    """How to read a model's outputs. The fields are those of a Setup."""

    decoder: Decoder
    metric_decoder: Decoder
    loss_class_axis: int | None = None
    padding: int | None = None
    doubt: str | None = None


@dataclass(frozen=True, kw_only=True)
class OutputReader(LabelReader):
    """Finds out what a model's outputs mean. Call `try_model`, and give its result to `read`."""

    is_one_hot: bool
    is_task_stated: bool

    @property
    def _has_labels(self) -> bool:
        return self.info.task in ("classification", *YES_OR_NO)

    def try_model(self, model: nn.Module, objective: Objective, rows: FirstRows) -> Tried:
        """Runs the first rows through the model and the objective."""
        if not objective.can_score:
            return Tried(objective, Scored({}, None, None), returned=None, target=None)
        if objective.function:
            return self._try_function(model, objective, rows)
        return self._try_loss(model, objective, rows)

    def _try_function(self, model: nn.Module, objective: Objective, rows: FirstRows) -> Tried:
        """Tries an `objective(model, batch)`, and then the model alone, which may fail."""
        scored = try_batch(model, objective, rows.on_device())
        returned = None
        if self.info.task != "other":
            with suppress(Exception):
                returned = model_output(model, rows.on_device())
        _, target = split_batch(rows.on_device())
        return Tried(objective, scored, returned, target)

    def _try_loss(self, model: nn.Module, objective: Objective, rows: FirstRows) -> Tried:
        """Tries a `loss(output, target)`.

        The user's gets the output as it is. If it fails on that, it gets it as torch's losses take
        it: bare logits, with their classes second.
        """
        returned = model_output(model, rows.on_device())
        _, target = split_batch(rows.on_device())
        output = logits_of(returned)
        has_classes = self.info.task == "classification" and isinstance(output, Tensor)

        def try_with(class_axis: int | None) -> Tried:
            fitted = replace(objective, class_axis=class_axis)
            scored = try_batch(model, fitted, rows.on_device())
            return Tried(fitted, scored, returned, target)

        def try_rearranged() -> Tried:
            class_axis = None
            if has_classes:
                class_axis = self.class_axis(output, target)
            return try_with(class_axis or 1)

        if self.loss_kind:
            return try_rearranged()
        try:
            return try_with(class_axis=None)
        except Exception:
            can_rearrange = output is not returned or (has_classes and output.ndim > 2)
            if can_rearrange:
                with suppress(Exception):
                    return try_rearranged()
            raise

    def read(self, model: nn.Module, tried: Tried, on_host: Any) -> Reading:
        """Decides how to read the outputs. `on_host` is the batch that was tried."""
        if not tried.objective.can_score:
            reading = self._read_as_stated()
        elif tried.objective.is_models_loss:
            reading = self._read_beside_own_loss(tried)
        elif self._ignores_labels(model, tried, on_host):
            raw = Decoder(task="other", gives_probabilities=False)
            reading = Reading(raw, raw, doubt="the objective does not use the labels.")
        else:
            reading = self._read_answer(model, tried, on_host)
        return reading._replace(loss_class_axis=tried.objective.class_axis)

    def _read_as_stated(self) -> Reading:
        """Goes by the experiment alone, for a run that has no loss to try."""
        probabilities: bool | None = False
        if self._has_labels:
            probabilities = self.stated_probabilities()
        decoder = Decoder(
            task=decoded_as(self.info.task),
            gives_probabilities=probabilities,
            class_axis=self.experiment.train.class_axis or 1,
        )
        return Reading(decoder, decoder)

    def _read_beside_own_loss(self, tried: Tried) -> Reading:
        """Goes by the shapes alone: no made-up output can reach a loss inside the model."""
        output = tried.scored.output
        decoder = Decoder(task=decoded_as(self.info.task), gives_probabilities=False)
        if self._has_labels and isinstance(output, Tensor):
            # Under a squared error, a yes or no is cut at a half.
            kind = "mse" if clues.uses(tried.scored.scalars["loss"], "MseLoss") else None
            reader = replace(self, loss_kind=kind)
            decoder = reader._label_decoder(output, tried.scored.target, tried, probe=None)
        return Reading(decoder, decoder)

    def _ignores_labels(self, model: nn.Module, tried: Tried, on_host: Any) -> bool:
        """Whether the data has classes that neither the output's shape nor the objective shows."""
        first = main_tensor(tried.returned, 0)
        if self.info.task != "classification" or tried.scored.output is not None or first is None:
            return False
        if self.info.outputs in first.shape[1:]:
            return False
        return LossProbe(model, tried.objective, on_host, tried.returned, first).ignores_labels()

    def _read_answer(self, model: nn.Module, tried: Tried, on_host: Any) -> Reading:
        """Finds the model's answer among what it returns, and reads that."""
        task = decoded_as(self.info.task)
        place = self._place_of_answer(tried)
        answer = main_tensor(tried.returned, place)
        probabilities = None if self._has_labels else False
        decoder = Decoder(task=task, gives_probabilities=probabilities, place=place)
        if task == "other" or answer is None or not isinstance(tried.target, Tensor):
            return Reading(decoder, metric_decoder=self._metric_decoder(tried, answer, decoder))

        probe = LossProbe(model, tried.objective, on_host, tried.returned, answer)
        if self._has_labels:
            decoder = self._label_decoder(answer, tried.target, tried, probe)
            decoder = replace(decoder, place=place)
            loss_agreement.check_last_layer(self.loss_kind, answer, decoder)
        elif _is_same(answer, tried.scored.output) and self._has_soft_labels(tried, probe):
            decoder = Decoder(task="classification", gives_probabilities=False, place=place)
        reading = Reading(decoder, metric_decoder=self._metric_decoder(tried, answer, decoder))
        if self.loss_kind or decoder.task != task:
            return reading
        return self._checked_against_loss(reading, tried, probe)

    def _checked_against_loss(self, reading: Reading, tried: Tried, probe: LossProbe) -> Reading:
        """Adds the padding of the user's loss, and withdraws what that loss casts doubt on."""
        findings = loss_agreement.examine(probe, reading.decoder)
        reading = reading._replace(padding=findings.padding)
        if self.experiment.train.outputs is not None or not findings.doubt:
            return reading
        unreadable = replace(reading.decoder, gives_probabilities=None)
        hands_a_target = tried.objective.function and tried.scored.target is not None
        if _is_same(probe.answer, tried.scored.output) and not hands_a_target:
            reading = reading._replace(metric_decoder=unreadable)
        if not findings.is_readable:
            reading = reading._replace(decoder=unreadable)
        return reading._replace(doubt=findings.doubt)

    def _place_of_answer(self, tried: Tried) -> int:
        """Finds which of the tensors that the model returns is its answer.

        It is the one that the metrics get, or else the first whose size fits the target.
        """
        tensors = leaves(logits_of(tried.returned))
        task = self.info.task
        if len(tensors) < 2 or task == "other" or not isinstance(tried.target, Tensor):
            return 0
        for place, tensor in enumerate(tensors):
            if _is_same(tensor, tried.scored.output):
                return place

        size = tried.target.numel()
        if task == "classification":
            size *= self.info.outputs
        fitting = [place for place, tensor in enumerate(tensors) if tensor.numel() == size]
        chosen = min(fitting, default=0)
        # A model that samples gives an objective other values each time.
        is_usual = task == "regression" and tried.objective.function and 0 in fitting
        if len(fitting) != 1 and not is_usual:
            warn(
                f"The model returns {len(tensors)} tensors, and `predict` will answer by number "
                f'{chosen + 1}. To choose, return a dict with the key "logits".'
            )
        return chosen

    def _has_soft_labels(self, tried: Tried, probe: LossProbe) -> bool:
        """Whether what looked like amounts are soft or one-hot labels, under a softmax loss."""
        if tried.objective.built_in or self.is_task_stated:
            return False
        target = tried.target
        if target.ndim != 2 or target.shape[1] <= 1 or probe.answer.shape != target.shape:
            return False
        return clues.are_probabilities(target, 1) and probe.sees_only_differences()

    def _metric_decoder(self, tried: Tried, answer: Tensor | None, decoder: Decoder) -> Decoder:
        """Reads the "output" that an objective hands to the metrics, if it is not the answer."""
        handed = tried.scored.output
        target = tried.scored.target
        if target is None:
            target = tried.target
        is_handed = tried.objective.function and isinstance(handed, Tensor)
        has_labels = self._has_labels and isinstance(target, Tensor)
        if not is_handed or not has_labels or _is_same(answer, handed):
            return decoder
        of_handed = self._label_decoder(handed, target, tried, probe=None)
        if of_handed.task == "binary" and answer is not None:
            if clues.is_part_of(handed, answer):
                return replace(of_handed, gives_probabilities=decoder.gives_probabilities)
            if clues.is_part_of(handed, answer.sigmoid()):
                return replace(of_handed, gives_probabilities=True)
        return of_handed

    def _label_decoder(
        self, output: Tensor, target: Tensor, tried: Tried, probe: LossProbe | None
    ) -> Decoder:
        evidence = Evidence(
            output=output,
            target=target,
            objective=tried.objective,
            loss=tried.scored.scalars["loss"],
            probe=probe,
        )
        decoder = self.decoder(evidence)
        if self.is_one_hot and decoder.task == "binary" and output.shape == target.shape:
            # Whatever the loss, the answer to a choice is the largest output.
            are_probabilities = bool(decoder.gives_probabilities)
            return Decoder(task="classification", gives_probabilities=are_probabilities)
        return decoder


def _is_same(tensor: Tensor | None, other: Any) -> bool:
    """Whether both are dense tensors on one device, with equal values."""
    if tensor is None or not isinstance(other, Tensor):
        return False
    is_comparable = tensor.device == other.device and tensor.layout == other.layout == torch.strided
    return is_comparable and torch.equal(tensor, other)
