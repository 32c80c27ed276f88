"""Writes a trained model for use elsewhere, and checks the file against the model."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError, RunError, require
from gpurun.contract.messages import warn
from gpurun.data.batches import leaves
from gpurun.inference.trained import Trained
from gpurun.model.decoding import logits_of
from gpurun.process.explain import explaining
from gpurun.process.silence import silenced
from gpurun.store import saving, tensors
from gpurun.store.records import Json
from gpurun.training.user_parts import copy_of

_TOLERANCE = 1e-3
_FEWEST_TOKENS = 2
_TRACED_BATCH_SIZE = 3
# Other sizes than the one traced, which shows that the batch size is free.
_CHECKED_BATCH_SIZES = (1, 7)

Forward = Callable[[Tensor], Any]


class _Complete(nn.Module):
    """The model with its preprocessing, and with a regression's output in the target's units."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.preprocess = trained.preprocessor(from_raw=False)
        self.model = trained.model

    def forward(self, inputs: Tensor) -> Any:
        output = logits_of(self.model(self.preprocess(inputs)))
        if self.preprocess.target_mean is None:
            return output
        return output * self.preprocess.target_std + self.preprocess.target_mean


def export(trained: Trained, path: Path) -> Json:
    """Writes the model in the format that the path's suffix names, and describes the file.

    The file appears only if its outputs match the model's.
    """
    suffix = path.suffix.lower()
    _check_request(trained, path, suffix)
    complete = _Complete(trained).eval()
    with explaining(RunError, f"cannot export {path}"), saving.replacing(path) as partial:
        exported = _WRITERS[suffix](trained, complete, partial)
        difference = 0.0
        if trained.setup.row or suffix != ".safetensors":
            difference = _largest_difference(trained, complete, exported)
        # Written so that NaN fails too.
        if not difference <= _TOLERANCE:
            raise RunError(f"its outputs differ from the model's by {difference:.2g} of their size")
    result = {"path": str(path), "bytes": path.stat().st_size, "largest_difference": difference}
    row = trained.setup.row
    resize = trained.setup.preprocess.resize
    if row and resize and row.shape[1:] == tuple(resize["size"]):
        # The file takes images of that size, so resizing is left to its caller.
        result["resize"] = resize
    return result


def _check_request(trained: Trained, path: Path, suffix: str) -> None:
    """Raises unless the path can be written, in a format that can hold this model."""
    if suffix not in _WRITERS:
        raise InputError(f"the name must end in one of {', '.join(_WRITERS)}").at(str(path))
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}").at(str(path))
    has_example = trained.setup.row or trained.setup.tokens
    if not trained.experiment.has_data and suffix != ".safetensors":
        raise InputError(
            f"{suffix} needs an example of the input, and the run has no data set. "
            "Use .safetensors, or export the model that gpurun.load gives."
        )
    if not has_example and suffix != ".safetensors":
        raise InputError(
            f"{suffix} needs a model whose input is one tensor of one shape. Use .safetensors."
        )


def _example_batch(trained: Trained, batch_size: int) -> Tensor:
    """Makes up inputs like the training inputs. Tokens get another length at each batch size."""
    row = trained.setup.row
    if not row:
        assert trained.setup.tokens
        row = replace(trained.setup.tokens, shape=(_FEWEST_TOKENS + batch_size,))
    dtype = getattr(torch, row.dtype)
    shape = (batch_size, *row.shape)
    spec = trained.setup.preprocess
    generator = torch.Generator().manual_seed(batch_size)
    is_scaled = spec.divisor or spec.mean
    if not dtype.is_floating_point and not is_scaled:
        return torch.randint(2, shape, generator=generator).to(dtype)
    values = torch.rand(shape, generator=generator, dtype=torch.float64)
    if spec.fill and spec.mean and spec.std:
        values = values * values.new_tensor(spec.std) + values.new_tensor(spec.mean)
    if spec.fill and dtype == torch.float64:
        return values
    return values.to(trained.dtype)


def _largest_difference(trained: Trained, model: Forward, exported: Forward) -> float:
    """Compares the two on made-up batches, relative to the size of the model's outputs."""
    batches = [_example_batch(trained, batch_size) for batch_size in _CHECKED_BATCH_SIZES]
    return max(_difference(model, exported, batch) for batch in batches)


@torch.no_grad()
def _difference(model: Forward, exported: Forward, inputs: Tensor) -> float:
    expected_outputs = _seeded_outputs(model, inputs)
    actual_outputs = _seeded_outputs(exported, inputs)
    differences = []
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        scale = expected.abs().max().clamp(min=1)
        differences.append((expected - actual).abs().max() / scale)
    return float(torch.stack(differences).max())


def _seeded_outputs(forward: Forward, inputs: Tensor) -> list[Tensor]:
    """Calls the model under a fixed seed, since it may draw at random even in eval mode."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return leaves(forward(inputs.clone()))


def _free_axes(trained: Trained) -> dict[int, str]:
    """Returns the input's axes that may have any size, with their names."""
    if trained.setup.row:
        return {0: "batch"}
    return {0: "batch", 1: "tokens"}


def _trace(trained: Trained, complete: _Complete) -> "torch.export.ExportedProgram":
    example = _example_batch(trained, _TRACED_BATCH_SIZE)
    dynamic_axes = dict.fromkeys(_free_axes(trained), torch.export.Dim.DYNAMIC)
    return torch.export.export(complete, (example,), dynamic_shapes=(dynamic_axes,))


def _write_safetensors(trained: Trained, complete: _Complete, path: Path) -> Forward:
    if trained.attribute_names:
        names = " or ".join(trained.attribute_names[:3])
        warn(
            f"The file holds the state_dict, and so not {names}, which the run kept too. "
            "A .pt2 file or gpurun.load gives the whole model."
        )
    tensors.save(path, trained.model.state_dict())
    reloaded: _Complete = copy_of(complete)
    for parameter in reloaded.parameters():
        parameter.detach().zero_()
    reloaded.model.load_state_dict(tensors.load(path).tensors)
    return reloaded


def _write_pt2(trained: Trained, complete: _Complete, path: Path) -> Forward:
    with silenced():
        with path.open("wb") as file:
            torch.export.save(_trace(trained, complete), file)
        reloaded = torch.export.load(io.BytesIO(path.read_bytes()))
        return reloaded.module()


def _write_onnx(trained: Trained, complete: _Complete, path: Path) -> Forward:
    require("onnx", "ONNX export")
    require("onnxscript", "ONNX export")
    onnxruntime = require("onnxruntime", "ONNX export")
    with silenced():
        program = torch.onnx.export(
            _trace(trained, complete),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=(_free_axes(trained),),
            verbose=False,
        )
    assert program
    path.write_bytes(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def run_session(inputs: Tensor) -> list[Tensor]:
        outputs = session.run(None, {"inputs": inputs.numpy()})
        return [torch.from_numpy(output) for output in outputs]

    return run_session


# Each writes the file, reads it back, and returns what runs the model that it has read.
_WRITERS = {".safetensors": _write_safetensors, ".pt2": _write_pt2, ".onnx": _write_onnx}
