"""Plain arrays as a data set, and the inputs of `predict` for every set that is not a table."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.labels import MAX_CLASSES, are_enough, earlier_task, looks_like_classes
from gpurun_builtin.common.options import TaskOptions
from gpurun_builtin.common.reading import Reading
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import finding, pictures

_CHANNEL_COUNTS = (1, 3)

Task = Literal["classification", "multi-label", "regression"]


class Named(NamedTuple):
    """An array, with the words that name it in a message."""

    name: str
    array: Array


def to_data(
    splits: Mapping[str, tuple[Named, Named]], options: TaskOptions, context: gpurun.Context
) -> gpurun.Data:
    """Checks the arrays, decides the task, and holds test rows out if there are none.

    `splits` maps "train", and maybe "validation" and "test", to inputs and targets.
    """
    _check_splits(splits)
    notes: list[str] = []
    inputs = {split: _as_inputs(named) for split, (named, _) in splits.items()}
    given_targets = {split: named for split, (_, named) in splits.items()}
    targets, classes, task = _as_targets(given_targets, options, context, notes)
    if "test" not in splits:
        all_inputs = inputs["train"]
        all_targets = targets["train"]
        labels = all_targets > 0 if task == "multi-label" else all_targets
        rows_by_split = gpurun.hold_out(
            labels, options.test_fraction, context, notes, inputs=all_inputs
        )
        for split, rows in rows_by_split.items():
            inputs[split] = all_inputs[rows]
            targets[split] = all_targets[rows]

    shape = inputs["train"].shape[1:]
    if inputs["train"].dtype == np.uint8:
        notes.append(f"Inputs: images of shape {shape}.")
        divisor = 255
        state = pictures.describe(inputs["train"])
    else:
        notes.append(f"Inputs: numbers of shape {shape}.")
        divisor = None
        state = {"shape": list(shape), "reading": Reading().as_json()}
    if task == "multi-label":
        state["is_multi_label"] = True
    tensors = {
        split: (torch.from_numpy(inputs[split]), torch.from_numpy(targets[split]))
        for split in inputs
    }
    return gpurun.Data(
        train=tensors["train"],
        validation=tensors.get("validation"),
        test=tensors.get("test"),
        classes=classes,
        task=task,
        divisor=divisor,
        state=state,
        notes=notes,
    )


def _check_splits(splits: Mapping[str, tuple[Named, Named]]) -> None:
    """Checks that each split has rows like the training rows, and a target for each input."""
    train_inputs, train_targets = splits["train"]
    for inputs, targets in splits.values():
        _check_rows(inputs, like=train_inputs)
        _check_rows(targets, like=train_targets)
        if len(inputs.array) != len(targets.array):
            raise gpurun.InputError(
                f"{inputs.name} has {len(inputs.array):,} rows, but {targets.name} has "
                f"{len(targets.array):,}."
            )


def _check_rows(named: Named, *, like: Named) -> None:
    name, array = named
    if array.ndim == 0 or array.size == 0:
        raise gpurun.InputError(f"{name} has no rows: its shape is {array.shape}.")
    if (
        array.shape[1:] != like.array.shape[1:]
        or _is_text(array) != _is_text(like.array)
        or _is_image(array) != _is_image(like.array)
    ):
        raise gpurun.InputError(
            f"{name} has {array.dtype} rows of shape {array.shape[1:]}, but {like.name} "
            f"has {like.array.dtype} rows of shape {like.array.shape[1:]}."
        )


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "US"


def _is_image(array: Array) -> bool:
    if array.dtype != np.uint8:
        return False
    if array.ndim == 4:
        return array.shape[1] in _CHANNEL_COUNTS or array.shape[3] in _CHANNEL_COUNTS
    return array.ndim == 3


def _is_channels_last(array: Array) -> bool:
    if array.ndim != 4:
        return False
    return array.shape[3] in _CHANNEL_COUNTS and array.shape[1] not in _CHANNEL_COUNTS


def _as_inputs(named: Named) -> Array:
    """Returns images as uint8 with the channels first, and anything else as float32."""
    name, array = named
    is_image = _is_image(array)
    if array.ndim == 1 or (is_image and array.ndim == 3):
        array = array[:, None]
    elif _is_channels_last(array):
        array = array.transpose(0, 3, 1, 2)
    if is_image:
        return np.ascontiguousarray(array)
    return _as_finite(name, array, np.float32)


def _as_finite(name: str, array: Array, dtype: type[np.floating[Any]]) -> Array:
    """Converts to floats, and refuses NaN and infinity."""
    if array.dtype.kind not in "biuf":
        raise gpurun.InputError(f"{name} holds {array.dtype} values, not real numbers.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.ascontiguousarray(array, dtype)
    finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    if not finite.all():
        raise gpurun.InputError(f"{name} has NaN or infinity in row {finite.argmin()} (from 0).")
    return array


def _as_targets(
    given: Mapping[str, Named], options: TaskOptions, context: gpurun.Context, notes: list[str]
) -> tuple[dict[str, Array], list[str] | None, Task]:
    """Returns each split's targets, any classes, and the task."""
    may_be_classes = options.task in (None, "classification")
    as_text = may_be_classes and _is_text(given["train"].array)
    values = {split: _as_matrix(named, as_text=as_text) for split, named in given.items()}
    if may_be_classes and not as_text and all(map(_is_one_hot, values.values())):
        values = {split: array.argmax(axis=1)[:, None] for split, array in values.items()}
        notes.append("The targets are one-hot: each row's class is the place of its 1.")

    task = options.task or _infer_task(given["train"].array, values["train"], context)
    if task == "multi-label":
        _check_flags(given, values)
        labels = wording.counted(values["train"].shape[1], "label")
        notes.append(f"Task: multi-label, yes or no for {labels} (dataset.task).")
        return values, None, "multi-label"
    if task == "regression":
        outputs = wording.counted(values["train"].shape[1], "value")
        notes.append(f"Task: regression on {outputs} (dataset.task).")
        return values, None, "regression"
    codes, classes = _as_classes(given["train"], values, context)
    notes.append(f"Task: {len(classes):,} classes: {wording.some(classes, 10)} (dataset.task).")
    return codes, classes, "classification"


def _check_flags(given: Mapping[str, Named], values: Mapping[str, Array]) -> None:
    for split, matrix in values.items():
        if not _are_flags(matrix):
            raise gpurun.InputError(f"multi-label needs rows of 0 and 1 in {given[split].name}.")


def _are_flags(rows: Array) -> bool:
    return rows.shape[1] > 1 and bool(np.isin(rows, (0, 1)).all())


def _as_matrix(targets: Named, *, as_text: bool) -> Array:
    """Returns the targets in two dimensions, as text or as float64."""
    name, array = targets
    if not as_text:
        array = _as_finite(name, array, np.float64)
    elif array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8", "replace")
    return array.reshape(len(array), -1)


def _is_one_hot(rows: Array) -> bool:
    return _are_flags(rows) and bool((rows.sum(axis=1) == 1).all())


def _infer_task(given: Array, matrix: Array, context: gpurun.Context) -> str:
    """Infers the task from the training targets, as they were given and as a matrix."""
    if _is_text(given):
        return "classification"
    if matrix.shape[1] != 1:
        # A run with a state and no mark of labels was a regression, whose weights expect that.
        is_open = context.state is None or context.state.get("is_multi_label")
        return "multi-label" if is_open and _are_flags(matrix) else "regression"
    was_one_hot = given.size != len(given)
    if not was_one_hot:
        task = earlier_task(matrix, context)
        if task:
            return task
    are_repeated_integers = given.dtype.kind in "iu" and len(np.unique(matrix)) <= len(matrix) // 2
    if are_repeated_integers or looks_like_classes(matrix):
        return "classification"
    return "regression"


def _as_classes(
    train: Named, values: Mapping[str, Array], context: gpurun.Context
) -> tuple[dict[str, Array], list[str]]:
    """Numbers the labels of all splits. Returns each split's codes, and the classes' names."""
    if values["train"].shape[1] != 1:
        raise gpurun.InputError(
            f"{train.name} has rows of shape {train.array.shape[1:]}, and classes need one label "
            "a row."
        )
    labels = np.unique(np.concatenate(list(values.values())))
    classes = labels[: MAX_CLASSES + 1].tolist()
    if not _is_text(labels):
        classes = [wording.number(label) for label in classes]
    if len(classes) > MAX_CLASSES or not are_enough(classes, context):
        raise gpurun.InputError(
            f"{train.name} has {wording.counted(len(labels), 'different label')}, and "
            f"classification needs 2 to {MAX_CLASSES:,}. For numbers, set "
            'dataset.task = "regression".'
        )
    codes = {
        split: np.searchsorted(labels, matrix[:, 0]).astype(np.int64)
        for split, matrix in values.items()
    }
    return codes, classes


def read(state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]]) -> gpurun.Rows:
    """Reads rows of values, .npy files, tables of numbers, image files and folders of them."""
    reader = _RowReader(state)
    for item in inputs:
        if isinstance(item, str):
            reader.add_path(item)
        else:
            reader.add_values(item)
    return reader.finish()


class _RowReader:
    """Gathers the inputs of `predict` as rows of the training inputs' shape."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._shape: tuple[int, ...] = tuple(state["shape"])
        self._is_image: bool = state.get("image", False)
        self._blocks: list[Array] = []
        self._names: list[str] = []
        self._notes: list[str] = []
        self._broken_images: list[str] = []
        self._notes_on_folders: list[str] = []

    def add_values(self, cells: Sequence[str]) -> None:
        try:
            row = np.array([[float(cell) for cell in cells]])
        except ValueError as error:
            raise gpurun.InputError(f"a row of values takes numbers: {error}.") from error
        self._blocks.append(self._as_rows("a row of values", row))
        self._names.append(",".join(cells))

    def add_path(self, path: str) -> None:
        suffix = Path(path).suffix.lower()
        if suffix == ".npy":
            self._add_npy(path)
        elif self._is_image and suffix not in (".csv", ".tsv"):
            self._add_images(path)
        else:
            self._add_table(path)

    def finish(self) -> gpurun.Rows:
        if self._broken_images and not self._blocks:
            raise pictures.all_broken(self._broken_images)
        if not self._blocks:
            raise gpurun.InputError("There is nothing to predict: give a file or a row of values.")
        rows = np.concatenate(self._blocks)
        notes = self._notes + [f"{problem} It gets no answer." for problem in self._broken_images]
        if self._state.get("light_on_dark"):
            notes += pictures.polarity_notes(rows, self._names)
        notes += self._notes_on_folders
        return gpurun.Rows(inputs=torch.from_numpy(rows), names=self._names, notes=notes)

    def _add_npy(self, path: str) -> None:
        rows = self._as_rows(path, _load_npy(Path(path)))
        self._blocks.append(rows)
        self._names += [f"{path}[{row}]" for row in range(len(rows))]

    def _add_images(self, path: str) -> None:
        resize = self._resize()
        decoding = pictures.Decoding.stored_in(self._state)
        for file in finding.for_predict(Path(path), self._notes_on_folders):
            try:
                pixels = pictures.load(file, resize, decoding)
            except gpurun.InputError as error:
                self._broken_images.append(str(error))
            else:
                self._blocks.append(pixels[None])
                self._names.append(str(file))

    def _add_table(self, path: str) -> None:
        # It needs pandas, which is slow to import.
        from gpurun_builtin.tables.predict import read_matrix

        reading = Reading.for_predict(self._state.get("reading"))
        matrix, names = read_matrix(Path(path), math.prod(self._shape), reading, self._notes)
        self._blocks.append(self._as_rows(path, matrix))
        self._names += names

    def _resize(self) -> gpurun.Resize:
        """Returns the resize to the training rows' shape.

        Where that is not the model's shape, gpurun does the rest.
        """
        stored = self._state.get("resize")
        if stored and tuple(stored["size"]) == self._shape[1:]:
            return gpurun.Resize(**stored)
        return pictures.stretching_to(self._shape)

    def _as_rows(self, name: str, array: Array) -> Array:
        """Gives an array the shape and the dtype of the training inputs."""
        rows = _reshape(array, self._shape)
        if rows is None:
            raise gpurun.InputError(
                f"{name} has the shape {array.shape}, but the model takes rows of "
                f"{wording.counted(math.prod(self._shape), 'value')}, shaped {self._shape}."
            )
        rows = _as_finite(name, rows, np.float32)
        if not self._is_image:
            return rows
        if ((rows % 1 != 0) | (rows < 0) | (rows > 255)).any():
            raise gpurun.InputError(f"{name} must hold pixels as whole numbers from 0 to 255.")
        return rows.astype(np.uint8)


def _load_npy(path: Path) -> Array:
    files.require_file(path)
    try:
        # Mapping checks the declared shape against the file's size, and never unpickles.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # NumPy's header parser lets several kinds through.
        raise gpurun.InputError(f"{path} is not a readable .npy file: {error}") from error


def _reshape(array: Array, shape: tuple[int, ...]) -> Array | None:
    """Returns the array as rows of this shape, or None if it does not fit.

    It may hold one row or many, flat or in any layout that training accepts.
    """
    if array.ndim == 0 or array.size == 0:
        return None
    layouts = [shape, (math.prod(shape),)]
    if shape[0] == 1:
        layouts.append(shape[1:])
    channels_last = (*shape[1:], shape[0])
    for rows in (array, array[None]):
        if rows.shape[1:] in layouts:
            return rows.reshape(-1, *shape)
        if len(shape) == 3 and rows.shape[1:] == channels_last:
            return rows.transpose(0, 3, 1, 2)
    return None
