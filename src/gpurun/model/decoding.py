"""How a model's output lines up with a target, and becomes a prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpurun.contract.data import Task
from gpurun.data.batches import leaves


def logits_of(output: Any) -> Any:
    """The tensor inside an output such as Hugging Face's; any other output as it is."""
    if isinstance(output, Tensor):
        return output
    inner = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    return inner if isinstance(inner, Tensor) else output


def main_tensor(output: Any, place: int) -> Tensor | None:
    """What `predict` answers by: the logits, or else the tensor at this place."""
    return next(iter(leaves(logits_of(output))[place:]), None)


def classes_second(output: Tensor, class_axis: int) -> Tensor:
    """The layout that torch's losses take."""
    return output.movedim(class_axis, 1) if output.ndim > 2 else output


def align(task: Task, output: Tensor, target: Tensor) -> Tensor | None:
    """The target in the form that the output calls for; None where torch would broadcast.

    An output has its classes second.
    """
    if task == "classification":
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target.squeeze(1)
        fits = output.ndim > 1 and target.shape == (output.shape[0], *output.shape[2:])
        return target.long() if fits else None
    if target.shape != output.shape:
        if target.numel() != output.numel() or (output.ndim and len(output) != len(target)):
            return None
        if output.ndim > 2 and output.squeeze().shape != target.squeeze().shape:
            return None
        target = target.reshape(output.shape)
    return target.to(output.dtype)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    task: Task
    gives_probabilities: bool | None
    """Otherwise logits, or log-probabilities, which decode alike. None where nobody knows."""
    class_axis: int = 1
    place: int = 0
    """Of the answer, among the tensors that the model returns."""

    @property
    def gives_labels(self) -> bool:
        return self.task in ("classification", "binary") and self.gives_probabilities is not None

    def arranged(self, output: Tensor) -> Tensor:
        """As the other methods take it."""
        return classes_second(output, self.class_axis) if self.task == "classification" else output

    def predictions(self, output: Tensor) -> Tensor:
        if self.task == "classification":
            return output.argmax(1)
        return (output >= 0.5 if self.gives_probabilities else output > 0).long()

    def probabilities(self, output: Tensor) -> Tensor:
        """Of each class; for a binary task, of 1."""
        if self.gives_probabilities:
            return output.clamp(0, 1)
        return output.softmax(1) if self.task == "classification" else output.sigmoid()
