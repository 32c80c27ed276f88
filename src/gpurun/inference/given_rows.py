"""Turns what a Python caller gives `predict` into the inputs that the command has."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_integer_dtype, is_list_like, is_string_dtype
from torch import Tensor

from gpurun.contract import messages
from gpurun.contract.data import Rows
from gpurun.contract.errors import InputError
from gpurun.data.batches import leaves
from gpurun.inference.predict import Inputs, reader_of
from gpurun.inference.trained import Trained

_KINDS = "a DataFrame, a tensor, an array, a list of rows, or the names of files"
# Not "007", which is a code.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
# The flag, with the example that may follow it, and not as a part of a path.


@dataclass(frozen=True)
class Given:
    """A caller's rows, in a form that `predict` takes."""

    inputs: Inputs | Rows
    index: Any = None
    """The index of the DataFrame, where one was given."""
    names: Sequence[str] = ()
    """The files, folders or texts, where those were given."""

    def check_count(self, answers: int) -> None:
        """Raises unless there is an answer for each row of the DataFrame."""
        if self.index is not None and answers != len(self.index):
            raise InputError(
                f"the DataFrame has {len(self.index):,} rows, and {answers:,} were read as "
                "inputs. Take out any that hold totals or repeat the header.",
                key="rows",
            )


def column_names(keep: Any) -> list[str]:
    """Returns the names in `keep`, which is one name, any collection of them, or None."""
    if keep is None:
        return []
    if is_list_like(keep):
        return [str(name) for name in keep]
    return [str(keep)]


def columns_of(frame: pd.DataFrame) -> dict[str, Any]:
    """Returns a frame's columns by name, with the named levels of its index."""
    columns: dict[str, Any] = {}
    for level, name in enumerate(frame.index.names):
        if name:
            columns[str(name)] = frame.index.get_level_values(level).array
    for name, cells in frame.items():
        columns[str(name)] = cells.array
    return columns


@contextmanager
def as_inputs(trained: Trained, rows: Any, keep: Sequence[str]) -> Iterator[Given]:
    """Converts a caller's rows. They may lie in a temporary file, so predict inside the block."""
    rows = _in_a_usual_form(rows)
    if _is_empty(rows):
        raise InputError("there are none", key="rows")
    if _is_list_of(rows, str | os.PathLike):
        names = [os.fspath(name) for name in rows]
        yield Given(names, names=names)
    elif not isinstance(rows, pd.DataFrame):
        yield Given(_from_values(trained, rows))
    elif reader_of(trained):
        with _as_csv_file(trained, rows) as path:
            yield Given([path], index=rows.index)
    else:
        yield Given(_from_frame(trained, rows, keep), index=rows.index)


def _in_a_usual_form(rows: Any) -> Any:
    """Makes a DataFrame or a list of a Series, a list of dicts or one file's name."""
    if isinstance(rows, pd.Series):
        return _from_series(rows)
    if isinstance(rows, list) and rows and _is_list_of(rows, Mapping):
        return pd.DataFrame(rows)
    if isinstance(rows, str | os.PathLike):
        return [rows]
    return rows


def _from_series(series: pd.Series) -> pd.DataFrame | list[Any]:
    """Takes a Series as one row if its index has names, and otherwise as texts or one column."""
    if is_string_dtype(series.index):
        return series.to_frame().T.infer_objects()
    if is_string_dtype(series):
        return list(series)
    return series.to_frame()


def _is_empty(rows: Any) -> bool:
    if isinstance(rows, list | tuple):
        return not rows
    shape = getattr(rows, "shape", ())
    return shape[:1] == (0,)


def _is_list_of(rows: Any, kind: Any) -> bool:
    return isinstance(rows, list | tuple) and all(isinstance(row, kind) for row in rows)


@contextmanager
def _as_csv_file(trained: Trained, frame: pd.DataFrame) -> Iterator[str]:
    """Writes the frame to a temporary file, since a data set's `read` takes files.

    Messages that name the file then name the DataFrame instead.
    """
    has_names = not is_integer_dtype(frame.columns)
    has_header = trained.experiment.dataset.arguments.get("header", has_names)
    has_named_index = any(frame.index.names)
    with tempfile.TemporaryDirectory(prefix="gpurun-") as folder:
        path = Path(folder, "given-rows.csv")

        def name_the_frame(text: str) -> str:
            return text.replace(str(path), path.name).replace(path.name, "rows.to_csv()")

        # With the byte order mark, it is read as UTF-8 whatever the training file was.
        frame.to_csv(path, index=has_named_index, header=bool(has_header), encoding="utf-8-sig")
        with _renaming(name_the_frame):
            yield str(path)


@contextmanager
def _renaming(rename: Callable[[str], str]) -> Iterator[None]:
    """Passes the messages that are sent inside, and an InputError's, through `rename`."""
    inbox = messages.Inbox()
    try:
        with inbox:
            yield
    except InputError as error:
        error.args = (rename(Exception.__str__(error)),)
        error.places = tuple(rename(place) for place in error.places)
        if error.key:
            error.key = rename(error.key)
        raise
    finally:
        for message in inbox.take():
            messages.send(message._replace(text=rename(message.text)))


def _from_frame(trained: Trained, frame: pd.DataFrame, keep: Sequence[str]) -> Rows:
    """Makes rows of a frame of numbers, for a data set that has no `read`."""
    columns: dict[str, list[str]] = {}
    for name, cells in columns_of(frame).items():
        # The others are listed only so that a misspelt `keep` can be offered their names.
        columns[name] = []
        if name in keep:
            columns[name] = [str(cell) for cell in cells]
    inputs = _like_training_inputs(trained, _in_trained_order(trained, frame))
    return Rows(inputs=inputs, columns=columns)


def _in_trained_order(trained: Trained, frame: pd.DataFrame) -> pd.DataFrame:
    """Picks the columns that the run trained on, where it knows their names."""
    names = trained.setup.input_columns
    frame = frame.rename(columns=str)
    if not names or names == list(frame):
        return frame
    for name in names:
        if name not in frame:
            raise InputError(
                f"the run trained on the column {name!r}, which these lack", key="rows"
            )
    return frame[names]


def _from_values(trained: Trained, rows: Any) -> Inputs | Rows:
    """Converts tensors, an array or a list of rows."""
    if isinstance(rows, tuple | Mapping) and leaves(rows) and not trained.setup.row:
        return Rows(inputs=rows)
    if not isinstance(rows, list | tuple | np.ndarray | Tensor):
        raise InputError(f"give {_KINDS}, not a {type(rows).__name__}", key="rows")
    is_tensor = isinstance(rows, Tensor) or isinstance(rows[0], Tensor)
    # The user's own `read` is for what is typed. A tensor is already what the model takes.
    skips_reader = is_tensor and trained.experiment.dataset.code
    if reader_of(trained) and not skips_reader:
        cells = _as_typed_cells(trained, rows)
        if cells is not None:
            return cells
    return Rows(inputs=_like_training_inputs(trained, rows))


def _as_typed_cells(trained: Trained, rows: Any) -> Inputs | None:
    """Returns the rows as --values gives them, if they and the training rows are vectors."""
    if isinstance(rows, Tensor):
        rows = rows.tolist()
    cells = np.atleast_2d(np.array(rows, object))
    training_row = trained.setup.row
    if training_row and len(training_row.shape) > 1:
        return None
    if cells.ndim != 2 or any(np.ndim(cell) for cell in cells.flat):
        return None
    return [list(map(_cell_text, row)) for row in cells]


def _cell_text(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return str(cell)


def _like_training_inputs(trained: Trained, rows: Any) -> Tensor:
    """Returns the rows as a tensor with the shape and the type of the training inputs."""
    inputs = _as_tensor(rows)
    row = trained.setup.row
    if not (row or trained.experiment.has_data):
        return (inputs if inputs.ndim > 1 else inputs.reshape(1, -1)).to(trained.dtype)
    if not row:
        return inputs
    shape = row.shape
    dtype = getattr(torch, row.dtype)
    inputs = _reshaped(inputs, shape, dtype)
    if dtype.is_floating_point:
        if inputs.dtype == torch.uint8 and len(shape) > 1:
            raise InputError(
                "they are bytes, and the run trained on floats. Scale them as then.", key="rows"
            )
    elif not torch.equal(inputs.to(dtype).to(inputs.dtype), inputs):
        wanted = "whole numbers"
        if dtype == torch.uint8:
            wanted += ", such as pixels from 0 to 255"
        raise InputError(f"the run trained on {wanted}, and these are not", key="rows")
    return inputs.to(dtype)


def _as_tensor(rows: Any) -> Tensor:
    try:
        if isinstance(rows, list | tuple) and isinstance(rows[0], Tensor):
            rows = torch.stack(rows)
        if isinstance(rows, Tensor):
            return rows.detach().cpu()
        return torch.tensor(np.array(rows))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"they must be numbers, in rows of one shape: {error}", key="rows"
        ) from error


def _reshaped(inputs: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Adds the rows' dimension, or a single channel's, where it was left out.

    `shape` and `dtype` are a training row's. Images and tokens may have other sizes than that.
    """
    accepted = [shape]
    if shape[:1] == (1,):
        accepted.append(shape[1:])
    if inputs.shape[1:] in accepted or inputs.shape in accepted:
        return inputs.reshape(-1, *shape)
    has_fixed_size = len(shape) < 2 and dtype.is_floating_point
    if has_fixed_size or inputs.ndim != len(shape) + 1:
        raise InputError(
            f"they have the shape {tuple(inputs.shape)}, and a training row has {shape}", key="rows"
        )
    return inputs


def with_class_types(predictions: pd.Series, trained: Trained, rows: Any) -> pd.Series:
    """Turns predicted classes back into numbers or booleans, so that they compare with targets.

    A run names its classes as text. They stay text if the caller's own target column is.
    """
    classes = trained.setup.info.classes
    if not classes or not is_string_dtype(predictions) or _has_text_target(trained, rows):
        return predictions
    values = {name: _literal(name) for name in classes}
    if None in values.values():
        return predictions
    return predictions.map(values)


def _has_text_target(trained: Trained, rows: Any) -> bool:
    if not isinstance(rows, pd.DataFrame):
        return False
    targets = [rows[name] for name in trained.target_names if name in rows]
    return any(is_string_dtype(target.dropna().astype(object)) for target in targets)


def _literal(text: str) -> bool | float | None:
    """Returns the boolean or the number that a text spells, or None."""
    if text in ("True", "False"):
        return text == "True"
    if not _NUMBER.fullmatch(text):
        return None
    number: float = json.loads(text)
    return number
