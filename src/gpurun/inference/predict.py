"""Turns what the user gives into rows, and the model's outputs into answers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpurun.contract.component import load_callable
from gpurun.contract.data import Rows
from gpurun.contract.errors import InputError
from gpurun.inference.trained import Trained
from gpurun.process.explain import explaining
from gpurun.runner.summaries import plain_values
from gpurun.store.records import Json
from gpurun.training.batches import forward, leaves, mapped

Inputs = Sequence[str | Sequence[str]]


def predict(trained: Trained, inputs: Inputs, warn: Callable[[str], None]) -> list[Json]:
    with explaining(InputError):
        rows = _read(trained, inputs)
        for note in rows.notes:
            warn(note)
        preprocessor = trained.preprocessor(from_raw=True)
        size = trained.experiment.train.batch_size
        results: list[Json] = []
        for start in range(0, len(leaves(rows.inputs)[0]), size):
            batch = mapped(lambda tensor, start=start: tensor[start : start + size], rows.inputs)  # type: ignore[misc]
            with torch.no_grad():
                output = leaves(forward(trained.model, preprocessor(batch)))[0]
            count = len(leaves(batch)[0])
            output = output if output.ndim and len(output) == count else output[None]
            if not output.isfinite().all():
                raise InputError("the model's output is not finite: is an input empty or huge?")
            results += _decode(trained, preprocessor.in_target_units(output.double()))
    names: Sequence[str | None] = rows.names or [None] * len(results)
    return [{"input": name, **result} for name, result in zip(names, results, strict=True)]


def _read(trained: Trained, inputs: Inputs) -> Rows:
    dataset = trained.experiment.dataset
    read = getattr(dataset.code.module(), "read", None) if dataset.code else dataset.component.read
    if not read:
        return _read_values(trained, inputs)
    rows = load_callable(read)(trained.stored["state"], list(inputs))
    if not isinstance(rows, Rows):
        names = [item if isinstance(item, str) else ",".join(item) for item in inputs]
        one_each = leaves(rows) and len(leaves(rows)[0]) == len(names)
        rows = Rows(inputs=rows, names=names if one_each else None)
    if not leaves(rows.inputs):
        raise InputError(f"the `read` of {dataset.name} returned no tensor")
    return rows


def _read_values(trained: Trained, inputs: Inputs) -> Rows:
    row = trained.stored["row"]
    if row is None or any(isinstance(item, str) for item in inputs):
        raise InputError(
            f"{trained.experiment.dataset.name} has no `read(state, inputs)` beside it to turn "
            f"this into rows. Add one{', or give numbers with --values' if row else ''}."
        )
    dtype, count = getattr(torch, row["dtype"]), math.prod(row["shape"])
    rows = []
    for cells in inputs:
        try:
            numbers = [(float if dtype.is_floating_point else int)(cell) for cell in cells]
        except ValueError as error:
            raise InputError(f"--values {','.join(cells)}: {error}") from error
        if len(numbers) != count:
            raise InputError(f"--values has {len(numbers)} numbers, and the model takes {count}")
        rows.append(torch.tensor(numbers, dtype=dtype).view(row["shape"]))
    return Rows(inputs=torch.stack(rows), names=[",".join(cells) for cells in inputs])


def _decode(trained: Trained, output: Tensor) -> list[Json]:
    decoder, classes = trained.decoder, trained.info.classes
    predictions = decoder.predictions(output)
    if decoder.task not in ("classification", "binary") or predictions[0].numel() > 1:
        shown = predictions.float() if decoder.task == "other" else predictions
        return [{"prediction": plain_values(row)} for row in shown]
    chances = decoder.probabilities(output).reshape(len(output), -1)
    if decoder.task == "binary":
        chances = torch.cat([1 - chances, chances], dim=1)
    labels = [*(classes or ()), *range(len(classes or ()), chances.shape[1])]
    return [
        {
            "prediction": labels[best],
            "probability": row[best],
            "probabilities": dict(zip(map(str, labels), row, strict=False)),
        }
        for best, row in zip(predictions.flatten().tolist(), chances.tolist(), strict=True)
    ]
