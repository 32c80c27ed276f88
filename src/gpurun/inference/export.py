"""Writes a trained model for use elsewhere, and checks the file against the model."""

import copy
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError, RunError, require
from gpurun.data.batches import leaves
from gpurun.inference.trained import Trained
from gpurun.model.decoding import logits_of
from gpurun.process.explain import explaining
from gpurun.process.silence import silenced
from gpurun.store import saving, tensors
from gpurun.store.records import Json

_TOLERANCE = 1e-3
_FEWEST_TOKENS = 2
Runner = Callable[[Tensor], Any]


class _Complete(nn.Module):
    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.preprocess, self.model = trained.preprocessor(from_raw=False), trained.model

    def forward(self, inputs: Tensor) -> Any:
        output = logits_of(self.model(self.preprocess(inputs)))
        mean, std = self.preprocess.target_mean, self.preprocess.target_std
        return output if mean is None else output * std + mean


def export(trained: Trained, path: Path) -> Json:
    """The file appears only if its outputs match the model's."""
    writers = {".safetensors": _safetensors, ".pt2": _pt2, ".onnx": _onnx}
    kind = path.suffix.lower()
    if kind not in writers:
        raise InputError(f"{path}: the name must end in one of {', '.join(writers)}")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    has_example = trained.stored["row"] or "tokens" in trained.stored
    if not has_example and kind != ".safetensors":
        raise InputError(
            f"{kind} needs a model whose input is one tensor of one shape. Use .safetensors."
        )
    complete = _Complete(trained).eval()
    with explaining(RunError, f"cannot export {path}"), saving.replacing(path) as partial:
        exported = writers[kind](trained, complete, partial)
        # Other sizes than the one traced, which shows that the batch size is free.
        is_compared = trained.stored["row"] or kind != ".safetensors"
        batches = [_example(trained, rows) for rows in (1, 7)] if is_compared else []
        gap = max((_difference(complete, exported, batch) for batch in batches), default=0.0)
        if not gap <= _TOLERANCE:
            raise RunError(f"its outputs differ from the model's by {gap:.2g} of their size")
    written = {"path": str(path), "bytes": path.stat().st_size, "largest_difference": gap}
    row, resize = trained.stored["row"], trained.spec.resize
    if row and resize and row["shape"][1:] == resize["size"]:
        # The file takes images of that size, so this is left to its caller.
        written["resize"] = resize
    return written


def _example(trained: Trained, rows: int) -> Tensor:
    row, spec = trained.stored["row"], trained.spec
    row = row or trained.stored["tokens"] | {"shape": [_FEWEST_TOKENS + rows]}
    dtype, shape = getattr(torch, row["dtype"]), (rows, *row["shape"])
    generator = torch.Generator().manual_seed(rows)
    if not dtype.is_floating_point and not (spec.divisor or spec.mean):
        return torch.randint(2, shape, generator=generator).to(dtype)
    values = torch.rand(shape, generator=generator, dtype=torch.float64)
    if spec.fill and spec.mean and spec.std:
        values = values * values.new_tensor(spec.std) + values.new_tensor(spec.mean)
    return values.to(torch.float64 if spec.fill and dtype == torch.float64 else trained.dtype)


@torch.no_grad()
def _difference(model: nn.Module, exported: Runner, inputs: Tensor) -> float:
    outputs = []
    for function in (model, exported):
        # A model may draw at random even in eval mode.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            outputs.append(leaves(function(inputs.clone())))
    gaps = [(a - b).abs().max() / a.abs().max().clamp(min=1) for a, b in zip(*outputs, strict=True)]
    return float(torch.stack(gaps).max())


def _safetensors(trained: Trained, complete: _Complete, path: Path) -> Runner:
    tensors.save(path, trained.model.state_dict())
    reloaded = copy.deepcopy(complete)
    for parameter in reloaded.parameters():
        parameter.detach().zero_()
    reloaded.model.load_state_dict(tensors.load(path).tensors)
    return reloaded


def _free_axes(trained: Trained) -> dict[int, str]:
    return {0: "batch"} if trained.stored["row"] else {0: "batch", 1: "tokens"}


def _program(trained: Trained, complete: _Complete) -> "torch.export.ExportedProgram":
    free = (dict.fromkeys(_free_axes(trained), torch.export.Dim.DYNAMIC),)
    return torch.export.export(complete, (_example(trained, 3),), dynamic_shapes=free)


def _pt2(trained: Trained, complete: _Complete, path: Path) -> Runner:
    with silenced():
        with path.open("wb") as file:
            torch.export.save(_program(trained, complete), file)
        return torch.export.load(io.BytesIO(path.read_bytes())).module()


def _onnx(trained: Trained, complete: _Complete, path: Path) -> Runner:
    *_, runtime = (require(name, "ONNX export") for name in ("onnx", "onnxscript", "onnxruntime"))
    with silenced():
        program = torch.onnx.export(
            _program(trained, complete),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=(_free_axes(trained),),
            verbose=False,
        )
    assert program
    path.write_bytes(program.model_proto.SerializeToString())
    session = runtime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {"inputs": x.numpy()})]
