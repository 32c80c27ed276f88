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

from gpurun.contract.data import Rows
from gpurun.contract.errors import InputError
from gpurun.data.batches import leaves
from gpurun.inference.predict import Inputs, reader_of
from gpurun.inference.trained import Trained

_KINDS = "a DataFrame, a tensor, an array, a list of rows, or the names of files"


@dataclass(frozen=True)
class Given:
    inputs: Inputs | Rows
    warn: Callable[[str], None]
    index: Any = None
    """A DataFrame's."""
    names: Sequence[str] = ()
    """The files, folders or texts, where those were given."""

    def check_count(self, answers: int) -> None:
        if self.index is not None and answers != len(self.index):
            raise InputError(
                f"rows: the DataFrame has {len(self.index):,} rows, and {answers:,} were read as "
                "inputs. Take out any that hold totals or repeat the header."
            )


def column_names(keep: Any) -> list[str]:
    if is_list_like(keep):
        return [str(name) for name in keep]
    return [] if keep is None else [str(keep)]


def columns_of(frame: pd.DataFrame) -> dict[str, Any]:
    """By name, with the levels of a named index."""
    index = [(n, frame.index.get_level_values(at)) for at, n in enumerate(frame.index.names) if n]
    return {str(name): cells.array for name, cells in (*index, *frame.items())}


@contextmanager
def as_inputs(
    trained: Trained, rows: Any, keep: Sequence[str], warn: Callable[[str], None]
) -> Iterator[Given]:
    if isinstance(rows, pd.Series) and is_string_dtype(rows.index):
        rows = rows.to_frame().T.infer_objects()
    elif isinstance(rows, pd.Series):
        rows = list(rows) if is_string_dtype(rows) else rows.to_frame()
    if isinstance(rows, list) and rows and all(isinstance(each, Mapping) for each in rows):
        rows = pd.DataFrame(rows)
    if isinstance(rows, str | os.PathLike):
        rows = [rows]
    if (isinstance(rows, list | tuple) and not rows) or getattr(rows, "shape", ())[:1] == (0,):
        raise InputError("rows: there are none")
    if isinstance(rows, list | tuple) and all(isinstance(r, str | os.PathLike) for r in rows):
        names = [os.fspath(each) for each in rows]
        yield Given(names, warn, names=names)
    elif not isinstance(rows, pd.DataFrame):
        yield Given(_of_values(trained, rows), warn)
    elif reader_of(trained):
        options = trained.experiment.dataset.arguments
        has_header = options.get("header", not is_integer_dtype(rows.columns))
        with _as_file(rows, has_header, warn) as given:
            yield given
    else:
        columns = {n: list(map(str, c)) if n in keep else [] for n, c in columns_of(rows).items()}
        inputs = _fitted(trained, _in_trained_order(trained, rows))
        yield Given(Rows(inputs=inputs, columns=columns), warn, rows.index)


def _in_trained_order(trained: Trained, frame: pd.DataFrame) -> pd.DataFrame:
    names, frame = trained.stored.get("input_columns"), frame.rename(columns=str)
    if missing := [name for name in names or () if name not in frame]:
        raise InputError(f"rows: the run trained on the column {missing[0]!r}, which these lack")
    return frame[names] if names and names != list(frame) else frame


def typed(answers: pd.Series, trained: Trained, rows: Any) -> pd.Series:
    """A run names its classes as text. Numbers and booleans become such again, to be compared."""
    classes, targets = trained.info.classes or (), trained.target_names
    is_text = isinstance(rows, pd.DataFrame) and any(
        name in rows and is_string_dtype(rows[name].dropna().astype(object)) for name in targets
    )
    values = [_literal(name) for name in classes]
    if is_text or not classes or None in values or not is_string_dtype(answers):
        return answers
    return answers.map(dict(zip(classes, values, strict=True)))


def _literal(text: str) -> bool | float | None:
    if text in ("True", "False"):
        return text == "True"
    # Not "007", which is a code.
    return json.loads(text) if re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", text) else None


@contextmanager
def _as_file(frame: pd.DataFrame, has_header: bool, warn: Callable[[str], None]) -> Iterator[Given]:
    """A data set's `read` takes files. Its messages then speak of the DataFrame."""
    with tempfile.TemporaryDirectory(prefix="gpurun-") as folder:
        path = Path(folder, "given-rows.csv")

        def reworded(message: str) -> str:
            return message.replace(str(path), path.name).replace(path.name, "rows.to_csv()")

        # With the mark, it is UTF-8 whatever the training file was.
        frame.to_csv(path, index=any(frame.index.names), header=has_header, encoding="utf-8-sig")
        try:
            yield Given([str(path)], lambda message: warn(reworded(message)), frame.index)
        except InputError as error:
            error.args = (reworded(Exception.__str__(error)),)
            raise


def _of_values(trained: Trained, rows: Any) -> Inputs | Rows:
    if isinstance(rows, tuple | Mapping) and leaves(rows) and not trained.stored["row"]:
        return Rows(inputs=rows)
    if not isinstance(rows, list | tuple | np.ndarray | Tensor):
        raise InputError(f"rows: give {_KINDS}, not a {type(rows).__name__}")
    is_tensor = isinstance(rows, Tensor) or isinstance(rows[0], Tensor)
    # The user's `read` is for what is typed. A tensor is already what the model takes.
    if reader_of(trained) and not (is_tensor and trained.experiment.dataset.code):
        cells = np.atleast_2d(np.array(rows.tolist() if isinstance(rows, Tensor) else rows, object))
        are_vectors = len((trained.stored["row"] or {}).get("shape", ())) < 2
        if cells.ndim == 2 and are_vectors and not any(map(np.ndim, cells.flat)):
            return [["" if pd.isna(cell) else str(cell) for cell in row] for row in cells]
    return Rows(inputs=_fitted(trained, rows))


def _fitted(trained: Trained, rows: Any) -> Tensor:
    """In the shape and the type of the training inputs."""
    try:
        if isinstance(rows, list | tuple) and isinstance(rows[0], Tensor):
            rows = torch.stack(rows)
        inputs = rows.detach().cpu() if isinstance(rows, Tensor) else torch.tensor(np.array(rows))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"rows: they must be numbers, in rows of one shape: {error}") from error
    if not (row := trained.stored["row"]):
        return inputs
    shape, dtype = tuple(row["shape"]), getattr(torch, row["dtype"])
    forms = (shape, shape[1:]) if shape[:1] == (1,) else (shape,)
    if inputs.shape[1:] in forms or inputs.shape in forms:
        inputs = inputs.reshape(-1, *shape)
    elif (len(shape) < 2 and dtype.is_floating_point) or inputs.ndim != len(shape) + 1:
        raise InputError(
            f"rows: they have the shape {tuple(inputs.shape)}, and a training row has {shape}"
        )
    if dtype.is_floating_point and inputs.dtype == torch.uint8 and len(shape) > 1:
        raise InputError("rows: they are bytes, and the run trained on floats. Scale them as then.")
    if not dtype.is_floating_point and not torch.equal(inputs.to(dtype).to(inputs.dtype), inputs):
        example = ", such as pixels from 0 to 255" if dtype == torch.uint8 else ""
        raise InputError(f"rows: the run trained on whole numbers{example}, and these are not")
    return inputs.to(dtype)
