"""Finds how an output gives labels: by classes or by yes and no, as logits or as probabilities."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.model.decoding import Decoder, align, classes_second
from gpurun.model.objective import Objective
from gpurun.setup.outputs import clues
from gpurun.setup.outputs.loss_probe import LossProbe

_UNREADABLE = Decoder(task="classification", gives_probabilities=None)


class Evidence(NamedTuple):
    """An output of the first batch, and what else may show its meaning."""

    output: Tensor
    target: Tensor
    objective: Objective
    loss: Tensor
    """The batch's loss, with its graph."""
    probe: LossProbe | None
    """Given for the model's own output, and not for one that an objective hands to the metrics."""


@dataclass(frozen=True, kw_only=True)
class LabelReader:
    """Chooses a Decoder for data that has labels."""

    experiment: Experiment
    info: DataInfo
    loss_kind: str | None
    """The built-in loss that reads outputs as the run's does, where that is known."""
    earlier: Decoder | None
    """Of the run whose weights this one gets."""

    def stated_probabilities(self) -> bool | None:
        """Whether `train.outputs` says "probabilities", or None if it is not set."""
        stated = self.experiment.train.outputs
        if stated is None:
            return None
        return stated == "probabilities"

    def decoder(self, evidence: Evidence) -> Decoder:
        """Reads the output as a choice among classes if it can be one, or else as yes or no."""
        if self.info.task == "classification":
            decoder = self._for_classes(evidence)
            if decoder:
                return decoder
        probe = evidence.probe
        if probe and not self.loss_kind:
            _refuse_blind_loss(evidence, probe)
        if probe and not evidence.objective.built_in and _is_one_hot_choice(evidence, probe):
            probabilities = self._classes_are_probabilities(evidence.output, axis=1, probe=None)
            return Decoder(task="classification", gives_probabilities=probabilities)
        return Decoder(task="binary", gives_probabilities=self._yes_is_a_probability(evidence))

    def _for_classes(self, evidence: Evidence) -> Decoder | None:
        """Returns the decoder for class labels, or None if the output means yes or no."""
        output = evidence.output
        if evidence.objective.class_axis is None:
            axis = self.class_axis(output, evidence.target, evidence.probe)
        else:
            # The loss gets the output rearranged, so it cannot show where the model has classes.
            axis = self.class_axis(output, evidence.target)
        if axis and output.shape[axis] > 1:
            found = self._classes_are_probabilities(output, axis, evidence.probe)
            return Decoder(task="classification", gives_probabilities=found, class_axis=axis)
        if evidence.objective.built_in:
            raise InputError(
                "it has one output, which gives no choice between classes. "
                'For two classes, set train.loss = "bce-with-logits"; for amounts, "mse".',
                key="model",
            )
        if output.numel() != evidence.target.numel():
            return _UNREADABLE
        # Under the user's own loss: one number a label has no largest, so it means yes or no.
        classes = self.info.outputs
        if classes <= 2:
            return None
        if output.ndim < 2 or output.shape[1] == 1:
            raise InputError(f"it has one output, and the data {classes} classes", key="model")
        return _UNREADABLE

    def class_axis(self, output: Tensor, target: Any, probe: LossProbe | None = None) -> int | None:
        """Finds the axis of the classes, or None if the output does not line up with labels."""
        if output.ndim < 2 or not isinstance(target, Tensor):
            return None
        stated = self.experiment.train.class_axis
        if output.ndim > 2 and stated is not None:
            if not 0 < abs(stated) < output.ndim:
                raise InputError(
                    f"an output of shape {tuple(output.shape)} has no classes "
                    f"at {stated}. The rows are at 0, and -1 is the last.",
                    key="train.class_axis",
                )
            return stated
        fitting = self._fitting_axes(output, target)
        if not fitting:
            return None
        if len(fitting) == 1:
            return fitting[0]
        return self._choose_axis(output, fitting, probe)

    def _fitting_axes(self, output: Tensor, target: Tensor) -> list[int]:
        """Returns the axes that could hold the classes, going by the shapes alone."""
        axes = [1, -1] if output.ndim > 2 else [-1]
        fitting = []
        for axis in axes:
            if align("classification", classes_second(output, axis), target) is not None:
                fitting.append(axis)
        if not fitting and output.numel() != target.numel():
            return [axis for axis in axes if output.shape[axis] == self.info.outputs]
        return fitting

    def _choose_axis(self, output: Tensor, fitting: list[int], probe: LossProbe | None) -> int:
        """Chooses between axes that both fit: by the loss, the last layer, or the earlier run."""
        if probe:
            by_loss = probe.class_axis(fitting)
            if by_loss:
                return by_loss
        by_layer = clues.evident_axis(output)
        if by_layer:
            return by_layer
        if self.earlier:
            return self.earlier.class_axis
        raise InputError(
            f"an output of shape {tuple(output.shape)} could have its classes "
            "second or last. Set train.class_axis = -1 for (batch, time, classes), or 1 for "
            "(batch, classes, time).",
            key="train.class_axis",
        )

    def _classes_are_probabilities(
        self, output: Tensor, axis: int, probe: LossProbe | None
    ) -> bool:
        """Whether the classes' outputs are probabilities. The largest wins either way."""
        stated = self.stated_probabilities()
        if probe and stated is not None:
            return stated
        if clues.are_probabilities(output, axis):
            return True
        if self.earlier and not self.experiment.trains:
            return bool(self.earlier.gives_probabilities)
        if self.loss_kind or clues.are_probabilities(output.exp(), axis):
            return False
        return bool(probe and probe.wants_probabilities(axis))

    def _yes_is_a_probability(self, evidence: Evidence) -> bool | None:
        """Whether a yes-or-no output is a probability or a logit. None if nothing shows which."""
        output = evidence.output
        probe = evidence.probe
        is_squashed = clues.is_squashed(output)
        if not probe and (is_squashed or ((output == 0) | (output == 1)).all()):
            return True
        stated = self.stated_probabilities()
        if stated is not None:
            return stated
        if self.earlier and not self.experiment.trains:
            return self.earlier.gives_probabilities
        if self.loss_kind:
            return self.loss_kind != "bce-with-logits"
        if is_squashed:
            return True
        if probe and not probe.sees_only_differences():
            wanted = probe.wants_probabilities(None)
            if wanted is not None:
                return wanted
        # An objective may call the model's parts, where no made-up output can stand in.
        has_graph = output.grad_fn is not None
        if has_graph and clues.uses(evidence.loss, "BinaryCrossEntropyWithLogits"):
            return False
        return None


def _is_one_hot_choice(evidence: Evidence, probe: LossProbe) -> bool:
    """Whether the target is one-hot, and the loss or the model applies a softmax."""
    target = evidence.target
    is_one_hot = target.ndim == 2 and target.shape[1] > 1 and (target.sum(1) == 1).all()
    if not is_one_hot:
        return False
    return probe.sees_only_differences() or bool(clues.normalized_axes(evidence.output, [1]))


def _refuse_blind_loss(evidence: Evidence, probe: LossProbe) -> None:
    """Refuses a loss that no answer changes, such as a cross-entropy over one output."""
    key = "train.loss"
    if evidence.objective.function:
        key = "train.objective"
        if not clues.uses(evidence.loss, "LogSoftmax"):
            return
    if probe.is_blind():
        raise InputError(
            "it is the same whatever the model answers, so nothing would be "
            "learnt. The model has one output for a yes or no, and a cross-entropy needs one "
            'for each class. Set train.loss = "cross-entropy", which gives it two, or use '
            "binary_cross_entropy_with_logits.",
            key=key,
        )
