"""Turns what the user gives into rows, and the model's outputs into answers."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpurun.contract import spelling
from gpurun.contract.component import Lazy, load_callable, takes_context
from gpurun.contract.data import Rows
from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.data.batches import forward, is_list_of_dicts, leaves, mapped
from gpurun.data.kept_files import KeptFiles
from gpurun.inference.trained import Trained
from gpurun.model.decoding import main_tensor
from gpurun.model.state import GradientMode
from gpurun.process.explain import explaining
from gpurun.runner.summaries import plain_values
from gpurun.setup.setup import RowForm
from gpurun.store.records import Json

Inputs = Sequence[str | Sequence[str]]
"""What the user typed: a string for each file, folder or text, and the cells of each row."""


def predict(
    trained: Trained, inputs: Inputs | Rows, keep: Sequence[str], lists_classes: bool
) -> list[Json]:
    """Returns an answer for each row: its input's name, its `keep` columns and its prediction.

    With `lists_classes`, a predicted class comes with the `probabilities` of all the classes.
    """
    with explaining(InputError):
        rows = inputs if isinstance(inputs, Rows) else _read(trained, inputs)
        kept = {name: _column(rows, name) for name in keep}
        for note in rows.notes:
            warn(note)
        if trained.setup.whole_batches:
            warn(
                "The run's batches came whole, and `predict` puts the rows first. If the model "
                "takes time first, these answers are wrong: call gpurun.load's model yourself."
            )
        predictions = _Predictor(trained, rows).predict_all(lists_classes)
    if trained.setup.decoder.gives_probabilities is None:
        warn(
            "These are the model's own outputs: the run could not tell what they mean. "
            "train.outputs and train.class_axis tell a new run."
        )
    names: Sequence[str | None] = rows.names or [None] * len(predictions)
    answers = []
    for name, prediction, *cells in zip(names, predictions, *kept.values(), strict=True):
        answer: Json = {"input": name}
        if kept:
            answer["kept"] = dict(zip(kept, cells, strict=True))
        answers.append(answer | prediction)
    return answers


def _column(rows: Rows, name: str) -> Sequence[str]:
    """Returns an input column's cells. "input" stands for the rows' names, if no column has it."""
    if name in rows.columns:
        return rows.columns[name]
    if name == "input" and rows.names is not None:
        return rows.names
    known = [column for column in rows.columns if column]
    known.append("input")
    problem = "several columns" if known.count(name) > 1 else "no column"
    raise InputError(
        f"the input has {problem} {name!r}. {suggest(name, known)}", key=spelling.name("keep")
    )


def reader_of(trained: Trained) -> Lazy | None:
    """Returns the data set's `read(state, inputs)`, if it has one."""
    dataset = trained.experiment.dataset
    if dataset.code:
        return getattr(dataset.code.module(), "read", None)
    return dataset.component.read


def _read(trained: Trained, inputs: Inputs) -> Rows:
    """Makes rows with the data set's `read`. Without one, only typed numbers can be read."""
    reader = reader_of(trained)
    if not reader:
        return _read_numbers(trained, inputs)
    read = load_callable(reader)
    files = KeptFiles("dataset", trained.folder, restoring=True)
    with files.context(trained.experiment.seed) as context:
        keywords = {}
        if takes_context(read):
            keywords["context"] = context
        returned = read(trained.setup.state, list(inputs), **keywords)
    rows = _as_rows(returned, inputs)
    if not rows.collate and not leaves(rows.inputs):
        raise InputError(f"the `read` of {trained.experiment.dataset.name} returned no tensor")
    return rows


def _as_rows(returned: Any, inputs: Inputs) -> Rows:
    """Wraps the bare tensors that a `read` may return, named if each input gave one row."""
    if isinstance(returned, Rows):
        return returned
    tensors = leaves(returned)
    if tensors and len(tensors[0]) == len(inputs):
        return Rows(inputs=returned, names=[_name_of(item) for item in inputs])
    return Rows(inputs=returned)


def _name_of(item: str | Sequence[str]) -> str:
    if isinstance(item, str):
        return item
    return ",".join(item)


def _read_numbers(trained: Trained, inputs: Inputs) -> Rows:
    """Makes rows of the cells of --values, in the shape and the type of a training row.

    A Python caller's numbers never come here, since they are a tensor already.
    """
    row = trained.setup.row
    if inputs and not trained.experiment.has_data:
        # No row has shown what the model takes.
        row = RowForm(shape=(len(inputs[0]),), dtype=str(trained.dtype).removeprefix("torch."))
    if row is None or any(isinstance(item, str) for item in inputs):
        raise _no_reader_error(trained)
    dtype = getattr(torch, row.dtype)
    parse = float if dtype.is_floating_point else int
    count = math.prod(row.shape)
    tensors = []
    for cells in inputs:
        try:
            numbers = [parse(cell) for cell in cells]
        except ValueError as error:
            raise InputError(f"--values {_name_of(cells)}: {error}") from error
        if len(numbers) != count:
            raise InputError(f"--values has {len(numbers)} numbers, and the model takes {count}")
        tensors.append(torch.tensor(numbers, dtype=dtype).view(row.shape))
    return Rows(inputs=torch.stack(tensors), names=[_name_of(cells) for cells in inputs])


def _no_reader_error(trained: Trained) -> InputError:
    dataset = trained.experiment.dataset
    values = spelling.either(shell="--values", python="a row of values")
    if not trained.experiment.has_data:
        return InputError(f"the run has no data set to read this. Give numbers with {values}.")
    if dataset.code and dataset.code.is_live:
        advice = "From Python, give tensors in the form of the training inputs"
    elif dataset.code and isinstance(dataset.code.place, Path):
        advice = f"Add one to the run's copy, {dataset.code.place}, above any code that trains"
    else:
        advice = "Add one"
    if trained.setup.row:
        advice += f", or give numbers with {values}"
    return InputError(
        f"{dataset.name} has no function `read(state, inputs)` to turn this into rows. {advice}."
    )


class _Predictor:
    """Runs the model over the rows, in batches of the size that it was trained with."""

    def __init__(self, trained: Trained, rows: Rows) -> None:
        self._trained = trained
        self._rows = rows
        self._preprocessor = trained.preprocessor(from_raw=True)
        self._gradient_mode = GradientMode()

    def predict_all(self, lists_classes: bool) -> list[Json]:
        count = self._row_count()
        batch_size = self._trained.experiment.train.batch_size
        if not isinstance(batch_size, int):
            batch_size = max(count, 1)
        predictions = []
        for start in range(0, count, batch_size):
            end = min(start + batch_size, count)
            output = self._output(start, end)
            if not output.isfinite().all():
                raise InputError("the model's output is not finite: is an input empty or huge?")
            output = self._preprocessor.in_target_units(output.double())
            predictions += _decode(self._trained, output, lists_classes)
        return predictions

    def _row_count(self) -> int:
        if self._rows.collate:
            return len(self._rows.inputs)
        return len(leaves(self._rows.inputs)[0])

    def _batch(self, start: int, end: int) -> Any:
        if self._rows.collate:
            return self._rows.collate(self._rows.inputs[start:end])
        return mapped(lambda tensor: tensor[start:end], self._rows.inputs)

    def _output(self, start: int, end: int) -> Tensor:
        """Returns the model's output for these rows, with the rows in its first dimension."""
        batch = self._batch(start, end)
        try:
            inputs = self._preprocessor(batch)
            returned = self._gradient_mode(forward, self._trained.model, inputs)
        except (TypeError, NotImplementedError) as error:
            error.add_note("`predict` calls model(inputs). gpurun.load gives you the model:")
            raise
        if is_list_of_dicts(returned) and len(returned) == end - start:
            raise InputError(
                "the model answers each row with a dict, as a detector does, and `predict` gives "
                "one tensor's values. Call the model that gpurun.load gives."
            )
        output = main_tensor(returned, self._trained.setup.decoder.place)
        if output is None:
            raise InputError("the model returns no tensor")
        if output.ndim and len(output) == end - start:
            return output.detach()
        # The model has squeezed the rows' dimension, or merged it with another.
        if end - start == 1:
            return output.detach()[None]
        return torch.cat([self._output(row, row + 1) for row in range(start, end)])


def _decode(trained: Trained, output: Tensor, lists_classes: bool) -> list[Json]:
    """Turns a batch's output into each row's prediction."""
    decoder = trained.setup.decoder
    if not decoder.gives_labels:
        if decoder.task != "regression":
            output = output.float()
        return [{"prediction": plain_values(row)} for row in output]
    output = decoder.arranged(output)
    predicted = decoder.predictions(output)
    if trained.setup.info.task == "multi-label" and decoder.task == "binary":
        return _yes_or_no_for_each_label(trained, output, lists_classes)
    if predicted[0].numel() > 1:
        return _several_labels_a_row(trained, output, predicted)
    return _one_label_a_row(trained, output, predicted, lists_classes)


def _yes_or_no_for_each_label(trained: Trained, output: Tensor, lists_labels: bool) -> list[Json]:
    """Gives each row's 0s and 1s, and on request each label's probability."""
    decoder = trained.setup.decoder
    names = trained.setup.target_names or _labels(trained, output.shape[1])
    answers: list[Json] = [{"prediction": row} for row in decoder.predictions(output).tolist()]
    if lists_labels:
        for answer, row in zip(answers, decoder.probabilities(output).tolist(), strict=True):
            answer["probabilities"] = dict(zip(map(str, names), row, strict=False))
    return answers


def _several_labels_a_row(trained: Trained, output: Tensor, predicted: Tensor) -> list[Json]:
    """Gives a sequence of classes by their names, and anything else as numbers."""
    is_sequence = trained.setup.decoder.task == "classification" and predicted.ndim == 2
    if not (is_sequence and trained.setup.info.classes):
        return [{"prediction": plain_values(row)} for row in predicted]
    labels = _labels(trained, output.shape[1])
    predictions = []
    for row in predicted.tolist():
        predictions.append({"prediction": [labels[index] for index in row]})
    return predictions


def _one_label_a_row(
    trained: Trained, output: Tensor, predicted: Tensor, lists_classes: bool
) -> list[Json]:
    """Gives each row's class with its probability, and on request those of all the classes."""
    probabilities = trained.setup.decoder.probabilities(output).reshape(len(output), -1)
    if trained.setup.decoder.task == "binary":
        probabilities = torch.cat([1 - probabilities, probabilities], dim=1)
    labels = _labels(trained, probabilities.shape[1])
    keys = [str(label) for label in labels]
    answers = []
    for best, row in zip(predicted.flatten().tolist(), probabilities.numpy(), strict=True):
        answer: Json = {"prediction": labels[best], "probability": float(row[best])}
        if lists_classes:
            answer["probabilities"] = dict(zip(keys, row.tolist(), strict=False))
        answers.append(answer)
    return answers


def _labels(trained: Trained, count: int) -> list[str | int]:
    """Returns the classes' names, and then numbers for the outputs that have none."""
    classes = trained.setup.info.classes or ()
    return [*classes, *range(len(classes), count)]
