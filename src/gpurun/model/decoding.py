"""How a model's output lines up with a target, and becomes a prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpurun.contract.data import Task
from gpurun.data.batches import leaves


def named_tensor(output: Any, name: str) -> Tensor | None:
    """Returns the tensor that an output such as Hugging Face's has as this key or attribute."""
    if isinstance(output, Mapping):
        found = output.get(name)
    else:
        found = getattr(output, name, None)
    return found if isinstance(found, Tensor) else None


def logits_of(output: Any) -> Any:
    """Returns the logits inside an output, or else the output as it is."""
    if isinstance(output, Tensor):
        return output
    logits = named_tensor(output, "logits")
    return output if logits is None else logits


def decoded_as(task: Task) -> Task:
    """Returns a Decoder's task for data of this task: each of several labels is a yes or a no."""
    return "binary" if task == "multi-label" else task


def main_tensor(output: Any, place: int) -> Tensor | None:
    """Returns what `predict` answers by: the logits, or else the tensor at this place."""
    tensors = leaves(logits_of(output))
    if place < len(tensors):
        return tensors[place]
    return None


def classes_second(output: Tensor, class_axis: int) -> Tensor:
    """Moves the classes to the second axis, where torch's losses take them."""
    if output.ndim > 2:
        return output.movedim(class_axis, 1)
    return output


def align(task: Task, output: Tensor, target: Tensor) -> Tensor | None:
    """Returns the target in the form that the output calls for, or None if torch would broadcast.

    The output has its classes second.
    """
    if task == "classification":
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target.squeeze(1)
        if output.ndim > 1 and target.shape == (output.shape[0], *output.shape[2:]):
            return target.long()
        return None
    if target.shape != output.shape:
        if target.numel() != output.numel():
            return None
        if output.ndim and len(output) != len(target):
            return None
        if output.ndim > 2 and output.squeeze().shape != target.squeeze().shape:
            return None
        target = target.reshape(output.shape)
    return target.to(output.dtype)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Turns a model's output into labels and probabilities."""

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
        """Returns the output as the other methods take it, with any classes second."""
        if self.task == "classification":
            return classes_second(output, self.class_axis)
        return output

    def predictions(self, output: Tensor) -> Tensor:
        if self.task == "classification":
            return output.argmax(1)
        if self.gives_probabilities:
            return (output >= 0.5).long()
        return (output > 0).long()

    def probabilities(self, output: Tensor) -> Tensor:
        """Returns the probability of each class, or for a binary task that of 1."""
        if self.gives_probabilities:
            return output.clamp(0, 1)
        if self.task == "classification":
            return output.softmax(1)
        return output.sigmoid()
