"""Turns what the user gives into rows, and the model's outputs into answers."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from gpurun.contract.component import Lazy, load_callable, takes_context
from gpurun.contract.data import Rows
from gpurun.contract.errors import InputError, suggest
from gpurun.data.batches import forward, leaves, mapped
from gpurun.data.kept_files import KeptFiles
from gpurun.inference.trained import Trained
from gpurun.model.decoding import main_tensor
from gpurun.model.state import GradientMode
from gpurun.process.explain import explaining
from gpurun.runner.summaries import plain_values
from gpurun.store.records import Json

Inputs = Sequence[str | Sequence[str]]


def predict(
    trained: Trained, inputs: Inputs | Rows, warn: Callable[[str], None], keep: Sequence[str] = ()
) -> list[Json]:
    with explaining(InputError):
        rows = inputs if isinstance(inputs, Rows) else _read(trained, inputs)
        kept = {name: _kept(rows, name) for name in keep}
        for note in rows.notes:
            warn(note)
        if trained.stored.get("whole_batches"):
            warn(
                "The run's batches came whole, and `predict` puts the rows first. If the model "
                "takes time first, these answers are wrong: call gpurun.load's model yourself."
            )
        preprocessor = trained.preprocessor(from_raw=True)
        size, gradient_mode = trained.experiment.train.batch_size, GradientMode()
        count = len(rows.inputs if rows.collate else leaves(rows.inputs)[0])
        size = size if isinstance(size, int) else count or 1

        def outputs(start: int, end: int) -> Tensor:
            if rows.collate:
                batch = rows.collate(rows.inputs[start:end])
            else:
                batch = mapped(lambda tensor: tensor[start:end], rows.inputs)
            try:
                returned = gradient_mode(forward, trained.model, preprocessor(batch))
            except (TypeError, NotImplementedError) as error:
                error.add_note("`predict` calls model(inputs). gpurun.load gives you the model:")
                raise
            output = main_tensor(returned, trained.decoder.place)
            if output is None:
                raise InputError("the model returns no tensor")
            if output.ndim and len(output) == end - start:
                return output.detach()
            # It has squeezed the rows' dimension, or merged it with another.
            if end - start == 1:
                return output.detach()[None]
            return torch.cat([outputs(row, row + 1) for row in range(start, end)])

        results: list[Json] = []
        for start in range(0, count, size):
            output = outputs(start, min(start + size, count))
            if not output.isfinite().all():
                raise InputError("the model's output is not finite: is an input empty or huge?")
            results += _decode(trained, preprocessor.in_target_units(output.double()))
    if trained.decoder.gives_probabilities is None:
        warn(
            "These are the model's own outputs: the run could not tell what they mean. "
            "train.outputs and train.class_axis tell a new run."
        )
    names: Sequence[str | None] = rows.names or [None] * len(results)
    if kept:
        results = [
            {"kept": dict(zip(kept, cells, strict=True)), **result}
            for result, *cells in zip(results, *kept.values(), strict=True)
        ]
    return [{"input": name, **result} for name, result in zip(names, results, strict=True)]


def _kept(rows: Rows, name: str) -> Sequence[str]:
    if (cells := rows.columns.get(name, rows.names if name == "input" else None)) is not None:
        return cells
    known = [*filter(None, rows.columns), "input"]
    problem = "several columns" if known.count(name) > 1 else "no column"
    raise InputError(f"--keep: the input has {problem} {name!r}. {suggest(name, known)}")


def reader_of(trained: Trained) -> Lazy | None:
    dataset = trained.experiment.dataset
    return getattr(dataset.code.module(), "read", None) if dataset.code else dataset.component.read


def _read(trained: Trained, inputs: Inputs) -> Rows:
    dataset = trained.experiment.dataset
    if not (read := reader_of(trained)):
        return _read_values(trained, inputs)
    read, files = load_callable(read), KeptFiles("dataset", trained.folder, restoring=True)
    with files.context(trained.experiment.seed) as context:
        wanted = {"context": context} if takes_context(read) else {}
        rows = read(trained.stored["state"], list(inputs), **wanted)
    if not isinstance(rows, Rows):
        names = [item if isinstance(item, str) else ",".join(item) for item in inputs]
        one_each = leaves(rows) and len(leaves(rows)[0]) == len(names)
        rows = Rows(inputs=rows, names=names if one_each else None)
    if not (rows.collate or leaves(rows.inputs)):
        raise InputError(f"the `read` of {dataset.name} returned no tensor")
    return rows


def _read_values(trained: Trained, inputs: Inputs) -> Rows:
    row = trained.stored["row"]
    if row is None or any(isinstance(item, str) for item in inputs):
        dataset = trained.experiment.dataset
        place = dataset.code and dataset.code.place
        way_out = f"Add one to the run's copy, {place}" if isinstance(place, Path) else "Add one"
        if dataset.code and dataset.code.is_live:
            way_out = "From Python, give tensors in the form of the training inputs"
        raise InputError(
            f"{dataset.name} has no `read(state, inputs)` beside it to turn this into rows. "
            f"{way_out}{', or give numbers with --values' if row else ''}."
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
    if not decoder.gives_labels:
        shown = output if decoder.task == "regression" else output.float()
        return [{"prediction": plain_values(row)} for row in shown]
    output = decoder.arranged(output)
    predictions = decoder.predictions(output)
    if predictions[0].numel() > 1:
        if classes and decoder.task == "classification" and predictions.ndim == 2:
            names = [*classes, *range(len(classes), output.shape[1])]
            return [{"prediction": [names[at] for at in row]} for row in predictions.tolist()]
        return [{"prediction": plain_values(row)} for row in predictions]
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
