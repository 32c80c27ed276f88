"""Writes a trained model for use elsewhere, and checks the file against the model."""

import io
import json
import keyword
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gpurun.contract.errors import InputError, RunError, require
from gpurun.contract.messages import warn
from gpurun.data.batches import leaves
from gpurun.inference.examples import BATCH, Example, example_of
from gpurun.inference.trained import Trained
from gpurun.model.decoding import logits_of
from gpurun.process.explain import explaining, is_out_of_memory
from gpurun.process.silence import silenced
from gpurun.store import saving, tensors
from gpurun.store.records import Json
from gpurun.training.user_parts import copy_of

if TYPE_CHECKING:
    from gpurun.inference.tracing import Assumption, Trace

ONNX_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
_SUFFIXES = (".safetensors", ".pt2", ".onnx")
_TOLERANCE = 1e-3
# Other sizes than the one traced, which shows that the batch size is free.
_CHECKED_BATCH_SIZES = (1, 7)
_MOST_CHECKED_VALUES = 2**24

Forward = Callable[..., Any]


class _Complete(nn.Module):
    """The model with its preprocessing, and with a regression's output in the target's units."""

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        self.preprocess = trained.preprocessor(from_raw=False)
        self.model = trained.model

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        # As in training, several inputs are not preprocessed.
        if len(inputs) == 1:
            inputs = (self.preprocess(inputs[0]),)
        output = logits_of(self.model(*inputs, **named))
        if self.preprocess.target_mean is None:
            return output
        return output * self.preprocess.target_std + self.preprocess.target_mean


def export(trained: Trained, path: Path) -> Json:
    """Writes the model in the format that the path's suffix names, and describes the file.

    The file appears only if its outputs match the model's.
    """
    suffix = path.suffix.lower()
    example = example_of(trained)
    _check_request(trained, example, path, suffix)
    with explaining(RunError, f"cannot export {path}"), saving.replacing(path) as partial:
        if suffix == ".safetensors":
            result = _export_weights(trained, example, partial)
        else:
            assert example
            result = _export_program(trained, example, partial, suffix)
    result = {"path": str(path), "bytes": path.stat().st_size, **result}
    row = trained.setup.row
    resize = trained.setup.preprocess.resize
    if row and resize and row.shape[1:] == tuple(resize["size"]):
        # The file takes images of that size, so resizing is left to its caller.
        result["resize"] = resize
    return result


def _check_request(trained: Trained, example: Example | None, path: Path, suffix: str) -> None:
    """Raises unless the path can be written, in a format that can hold this model."""
    if suffix not in _SUFFIXES:
        raise InputError(f"the name must end in one of {', '.join(_SUFFIXES)}").at(str(path))
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent}").at(str(path))
    if suffix == ".safetensors":
        return
    if not trained.experiment.has_data:
        raise InputError(
            f"{suffix} needs an example of the input, and the run has no data set. "
            "Use .safetensors, or export the model that gpurun.load gives."
        )
    if not example:
        raise InputError(
            f"{suffix} needs a model whose input is one tensor of one shape, or a tuple or dict of "
            "tensors with the rows first, of which the run has kept a few. Use .safetensors."
        )
    for name in example.tensors:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise InputError(
                f"{suffix} needs inputs whose names Python allows, unlike {name!r}. "
                "Rename that key of the batch, or use .safetensors."
            )
    if suffix == ".onnx":
        for library in ONNX_LIBRARIES:
            require(library, "ONNX export")


def _metadata(trained: Trained, example: Example | None) -> dict[str, str]:
    """Returns the names that the file carries. Each value is a JSON list, in ASCII."""
    names = {
        "inputs": example and list(example.tensors),
        "columns": trained.setup.input_columns,
        "classes": trained.setup.info.classes,
        "targets": trained.target_names,
    }
    return {key: json.dumps(value) for key, value in names.items() if value}


def _export_weights(trained: Trained, example: Example | None, path: Path) -> Json:
    """Writes the state_dict, and compares outputs if the model can be called on the example."""
    if trained.attribute_names:
        names = " or ".join(trained.attribute_names[:3])
        warn(
            f"The file holds the state_dict, and so not {names}, which the run kept too. "
            "A .pt2 file or gpurun.load gives the whole model."
        )
    tensors.save(path, trained.model.state_dict(), labels=_metadata(trained, example))
    complete = _Complete(trained).eval()
    reloaded: _Complete = copy_of(complete)
    for parameter in reloaded.parameters():
        parameter.detach().zero_()
    reloaded.model.load_state_dict(tensors.load(path).tensors)
    difference = None
    if example and can_take(complete, example):
        difference = _compare(complete, reloaded, example)
    return {"largest_difference": difference}


def _export_program(trained: Trained, example: Example, path: Path, suffix: str) -> Json:
    """Traces the model, writes that, and compares the file with the model at several sizes."""
    # Imported here, since it takes a second that .safetensors has no need of.
    from gpurun.inference.tracing import trace

    complete = _Complete(trained).eval()
    write = {".pt2": _write_pt2, ".onnx": _write_onnx}[suffix]
    with silenced():
        traced = trace(complete, example)
        exported = write(traced, _metadata(trained, example), path)
    example = traced.example
    for assumption in traced.assumptions:
        _check_assumption(complete, exported, example, assumption)
    batches = [example.resized({BATCH: size}) for size in _CHECKED_BATCH_SIZES]
    longer = example.resized({axis: size + 4 for axis, size in example.sizes.items()})
    if len(example.sizes) > 1 and can_take(complete, longer):
        batches.append(longer)
    difference = max(_compare(complete, exported, batch) for batch in batches)
    shapes = {}
    for name, tensor in example.tensors.items():
        axes = example.free_axes[name]
        shapes[name] = [axes.get(axis, size) for axis, size in enumerate(tensor.shape)]
    return {"largest_difference": difference, "inputs": shapes}


def _write_pt2(traced: "Trace", metadata: Mapping[str, str], path: Path) -> Forward:
    """Writes the file, and returns the model that it reads back from it."""
    with path.open("wb") as file:
        torch.export.save(traced.program, file, extra_files=dict(metadata))
    return torch.export.load(io.BytesIO(path.read_bytes())).module()


def _write_onnx(traced: "Trace", metadata: Mapping[str, str], path: Path) -> Forward:
    """Writes the file, and returns a function that runs it in onnxruntime."""
    import onnxruntime

    from gpurun.inference.tracing import first_line, lines_of_failed_operation

    names = list(traced.example.tensors)
    try:
        program = torch.onnx.export(
            traced.program,
            input_names=names,
            output_names=["outputs"],
            dynamic_shapes=tuple(traced.example.free_axes.values()),
            verbose=False,
        )
        assert program
        program.model.metadata_props.update(metadata)
        contents = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RunError(
            f"ONNX cannot hold or run the model ({first_line(cause)}).\n"
            f"{lines_of_failed_operation(error)}Use other operations, or export to .pt2."
        ) from error
    path.write_bytes(contents)

    def run_session(*inputs: Tensor, **named: Tensor) -> list[Tensor]:
        named = named or dict(zip(names, inputs, strict=True))
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in named.items()})
        return [torch.from_numpy(output) for output in outputs]

    return run_session


def can_take(model: Forward, example: Example) -> bool:
    """Whether the model runs on these inputs."""
    try:
        example.given_to(model)
    except Exception:
        return False
    return True


def _check_assumption(
    model: Forward, exported: Forward, example: Example, assumption: "Assumption"
) -> None:
    """Raises unless the file is right at a size that breaks the assumption.

    A size at which the model fails too is its own limit. One too large to try counts as wrong.
    """
    axis, size, lines = assumption
    values = sum(tensor.numel() for tensor in example.tensors.values())
    cause = None
    if values // example.sizes[axis] * size <= _MOST_CHECKED_VALUES:
        batch = example.resized({axis: size})
        if not can_take(model, batch):
            return
        try:
            _compare(model, exported, batch)
        except Exception as error:
            cause = error
        else:
            return
    what = "the batch size" if axis == BATCH else f"the length of the axis {axis!r}"
    raise RunError(
        f"the model depends on {what} here, so the file would not hold for {size:,}.\n"
        f"{lines}Use the size as it comes, as in x.shape[0] without int(). "
        "In place of a loop over it or a branch on it, use operations on the whole tensor."
    ) from cause


def _compare(model: Forward, exported: Forward, example: Example) -> float:
    """Returns how far the outputs differ, relative to their size, or raises if that is too far."""
    expected_outputs = leaves(example.given_to(model))
    try:
        actual_outputs = leaves(example.given_to(exported))
    except Exception as error:
        error.add_note(
            f"the file fails on a batch of {example.sizes[BATCH]}, which the model takes. "
            "Try another format."
        )
        raise
    differences = [0.0]
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        difference = math.inf
        if expected.numel() == actual.numel():
            expected = expected.double().flatten()
            scale = expected.abs().max().clamp(min=1)
            difference = float((expected - actual.flatten()).abs().max() / scale)
        # Written so that NaN fails too.
        if not difference <= _TOLERANCE:
            raise RunError(
                f"for a batch of {example.sizes[BATCH]}, its outputs differ from the model's by "
                f"{difference:.2g} of their size. Look in `forward` for random numbers, a count of "
                "its calls, or a branch for a single row, and leave that out in eval mode."
            )
        differences.append(difference)
    return max(differences)
