"""Keeps what a model makes of a few rows, to show later whether a rebuilt one is the same model.

A save stores the rows, the outputs in eval mode, and the loss in training mode. All are computed
under a fixed seed and without autocast, and leave no trace in the training.
"""

import platform
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.data.batches import forward, leaves, mapped, split_batch
from gpurun.devices.active import ActiveDevice
from gpurun.model.first_call import FirstRows
from gpurun.model.precision import HALF_TYPES
from gpurun.model.side_effects import Snapshot, undone
from gpurun.model.state import GradientMode, evaluating
from gpurun.optim.learner import Learner
from gpurun.runtime.randomness import Generators
from gpurun.store import checkpoints, tensor_format
from gpurun.store.records import Json

_MOST_ROW_BYTES = 4 << 20
_FEWER_ROWS = (3, 1)
_MOST_TENSORS = 8
_VALUES_OF_A_TENSOR = 256
# Shares of the largest value. Another kind of device may round as half precision does.
_TOLERANCES = {"fp64": 1e-6, "fp32": 1e-3, "rounded": 5e-2}
# Rounding leaves about this of values that cancel, whatever remains of them.
_SMALLEST_SIZE = 1e-2
_MASK = 1e9
"""Values this large mask something out, and say nothing of the others' size."""
_ABOUT_A_DEVICE = re.compile("device|cuda|nvidia", re.IGNORECASE)
_HALF = HALF_TYPES.values()

# The keys of the stored answers, and the words for them in a message.
_OUTPUTS = "outputs"
_IN_TRAINING = "loss and outputs in training mode"

Call = Callable[[Any], Any]


class Finding(NamedTuple):
    """The result of a comparison. It has no difference and no obstacle if all is the same."""

    difference: str | None = None
    obstacle: str | None = None
    """Why they cannot be compared."""
    needs_first_numbers: bool = False
    """They are the same once the model's numbers are as it was built."""


def choose_rows(first: FirstRows) -> Any:
    """Returns a batch of the first training rows that a checkpoint can hold, or else None."""
    counts = [first.count, *(count for count in _FEWER_ROWS if count < first.count)]
    for count in counts:
        with suppress(Exception):
            tensors, others = checkpoints.pack({"rows": replace(first, count=count).on_host()})
            tensor_format.check(tensors)
            size = sum(tensor.nbytes for tensor in tensors.values()) + len(repr(others))
            if size <= _MOST_ROW_BYTES:
                # As it will be read back, which turns a named tuple into a plain one.
                return checkpoints.unpack(tensors, others)["rows"]
    return None


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Asks a model for its answers."""

    model: nn.Module
    device: ActiveDevice | None = None
    """None for the CPU, outside a run."""
    precision: str = "fp32"
    learner: Learner | None = None
    """With it, the loss in training mode is asked for too."""

    def record(self, rows: Any) -> Json:
        """Returns the rows with their answers, as a save stores them. A failed call has None."""
        stored = {"rows": rows, "conditions": self._conditions()}
        if rows is None:
            return stored
        # Nothing that goes wrong here may cost the save.
        with suppress(Exception), undone(self.model) as snapshot:
            for name, call in self._calls(snapshot):
                with suppress(Exception):
                    stored[name] = self._answer(call, rows, snapshot)
        return stored

    def compare(self, stored: Mapping[str, Any]) -> Finding:
        """Asks for the stored answers again, and returns the first difference or obstacle."""
        if stored["rows"] is None:
            size = _MOST_ROW_BYTES >> 20
            return Finding(obstacle=f"a row is over {size} MB, or holds more than tensors and text")
        findings = []
        with undone(self.model) as snapshot:
            for name, call in self._calls(snapshot):
                if name in stored:
                    findings.append(self._compare(name, call, stored, snapshot))
        wanted = _IN_TRAINING if self._trains else _OUTPUTS
        if wanted not in stored:
            findings.append(Finding(obstacle=f"the run could not compute its {wanted} at a save"))
        differing = [finding for finding in findings if finding.difference]
        blocked = [finding for finding in findings if finding.obstacle]
        return [*differing, *blocked, Finding()][0]

    def _compare(
        self, name: str, call: Call, stored: Mapping[str, Any], snapshot: Snapshot
    ) -> Finding:
        """Compares one answer. A difference that the device or chance may explain is none."""
        then = stored["conditions"]
        now = self._conditions()
        expected = stored[name]
        if expected["is_random"] and then["draws"] != now["draws"]:
            return Finding(obstacle=f"its {name} are random, and were drawn on {then['draws']}")
        try:
            actual = self._answer(call, stored["rows"], snapshot)
        except Exception as error:
            failure = f"it fails on the stored rows with {type(error).__name__}: {error}"
            # Code that names a GPU cannot run here, and may be right once the model is moved.
            if then["device"] != now["device"] or _ABOUT_A_DEVICE.search(str(error)):
                return Finding(obstacle=failure)
            return Finding(difference=failure)
        tolerance = max(then["tolerance"], now["tolerance"])
        if then["device"] != now["device"] or expected["is_half"]:
            tolerance = _TOLERANCES["rounded"]
        difference = _difference(expected, actual, tolerance)
        if not difference:
            return Finding()
        if _difference(actual, self._answer(call, stored["rows"], snapshot), tolerance):
            return Finding(obstacle=f"its {name} are random, whatever the seed")
        return Finding(difference=f"its {name} for the stored rows {difference}")

    def _conditions(self) -> Json:
        """Returns what decides how closely the answers can be repeated."""
        kind = "cpu"
        processor = platform.machine()
        if self.device and self.device.torch_device.type != "cpu":
            kind = self.device.torch_device.type
            processor = self.device.device.name
        draws = f"{processor} with torch {torch.__version__}"
        weights = list(self.model.parameters())
        if not all(weight.is_contiguous() for weight in weights if weight.ndim == 4):
            draws += " in the channels-last layout"
        tolerance = _TOLERANCES.get(self.precision, _TOLERANCES["fp32"])
        if self.precision == "tf32" or any(weight.dtype in _HALF for weight in weights):
            tolerance = _TOLERANCES["rounded"]
        return {"device": kind, "draws": draws, "tolerance": tolerance}

    @property
    def _trains(self) -> bool:
        return bool(self.learner and self.learner.parameters and self.learner.objective.can_score)

    def _calls(self, snapshot: Snapshot) -> Iterator[tuple[str, Call]]:
        """Yields what is asked, apart from a call that the snapshot could not undo."""
        if snapshot.is_whole:
            yield _OUTPUTS, self._outputs
        if self.learner and self._trains:
            snapshot.extend(self.learner.objective.loss, self.learner.objective.function)
            if snapshot.is_whole:
                yield _IN_TRAINING, self._training_loss

    def _outputs(self, batch: Any) -> Any:
        with evaluating(self.model):
            return forward(self.model, split_batch(batch)[0])

    def _training_loss(self, batch: Any) -> Any:
        assert self.learner
        scored = self.learner.score(batch, mixes_precision=False)
        return scored.scalars["loss"], scored.output

    def _answer(self, call: Call, rows: Any, snapshot: Snapshot) -> Json:
        """Calls the model under a fixed seed, and returns a sample of each tensor that it gives."""
        batch = mapped(torch.clone, rows)
        if self.device:
            batch = mapped(self.device.send, batch)
        generators = Generators(self.device)
        try:
            with generators.preserved():
                generators.seed(0)
                before = generators.position()
                tensors = _tensors_in(GradientMode()(call, batch))[:_MOST_TENSORS]
                is_random = generators.position() != before
            if not tensors:
                raise TypeError("it returns no tensor")
            return {
                "shapes": [list(tensor.shape) for tensor in tensors],
                "values": [_sample(tensor) for tensor in tensors],
                "is_half": any(tensor.dtype in _HALF for tensor in tensors),
                "is_random": is_random,
            }
        finally:
            snapshot.undo_changes()


def _tensors_in(output: Any) -> list[Tensor]:
    """Returns the tensors of an output, which may be an object such as a distribution."""
    return leaves(output) or leaves(getattr(output, "__dict__", None))


def _sample(tensor: Tensor) -> list[float]:
    """Returns evenly spaced values, with finite stand-ins for the others."""
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    values = values.flatten()
    if len(values) > _VALUES_OF_A_TENSOR:
        positions = torch.linspace(0, len(values) - 1, _VALUES_OF_A_TENSOR, dtype=torch.float64)
        values = values[positions.long().to(values.device)]
    return values.cpu().double().nan_to_num(2 * _MASK).clamp(-_MASK, 2 * _MASK).tolist()


def _difference(expected: Json, actual: Json, tolerance: float) -> str | None:
    """Says how two answers differ, as the end of a sentence. None if they agree."""
    if expected["shapes"] != actual["shapes"]:
        return f"have the shapes {actual['shapes']}, and had {expected['shapes']}"
    for old_values, new_values in zip(expected["values"], actual["values"], strict=True):
        sizes = [abs(value) for value in old_values if abs(value) < _MASK]
        allowed = tolerance * max([_SMALLEST_SIZE, *sizes])
        pairs = zip(old_values, new_values, strict=True)
        old, new = max(pairs, key=lambda pair: abs(pair[0] - pair[1]), default=(0, 0))
        if abs(old - new) > allowed:
            return f"differ: one value was {old:.6g} and is {new:.6g}"
    return None
