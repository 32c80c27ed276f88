"""Plain arrays as a data set, and the inputs of `predict` for every set that is not a table."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpurun
from gpurun_builtin.common import files, wording
from gpurun_builtin.common.labels import MAX_CLASSES, are_enough, earlier_task, looks_like_classes
from gpurun_builtin.common.options import TaskOptions
from gpurun_builtin.common.types import Array
from gpurun_builtin.images import pictures

Named = tuple[str, Array]
"""An array, after the words that name it in a message."""


def to_data(
    splits: Mapping[str, tuple[Named, Named]], options: TaskOptions, context: gpurun.Context
) -> gpurun.Data:
    """`splits` maps "train", and maybe "validation" and "test", to inputs and targets."""
    _check_agreement(splits)
    notes: list[str] = []
    inputs = {split: _as_inputs(*named) for split, (named, _) in splits.items()}
    given = {split: named for split, (_, named) in splits.items()}
    targets, classes = _as_targets(given, options, context, notes)
    if "test" not in splits:
        all_inputs, all_targets = inputs["train"], targets["train"]
        for split, rows in gpurun.hold_out(
            all_targets, options.test_fraction, context, notes
        ).items():
            inputs[split], targets[split] = all_inputs[rows], all_targets[rows]
    pairs = {s: (torch.from_numpy(inputs[s]), torch.from_numpy(targets[s])) for s in inputs}
    shape = inputs["train"].shape[1:]
    image = inputs["train"].dtype == np.uint8
    notes.append(f"Inputs: {'images' if image else 'numbers'} of shape {shape}.")
    return gpurun.Data(
        train=pairs["train"],
        validation=pairs.get("validation"),
        test=pairs.get("test"),
        classes=classes,
        task="classification" if classes else "regression",
        divisor=255 if image else None,
        state=pictures.describe(inputs["train"]) if image else {"shape": list(shape)},
        notes=notes,
    )


def _check_agreement(splits: Mapping[str, tuple[Named, Named]]) -> None:
    for pair in splits.values():
        for (name, array), (first_name, first) in zip(pair, splits["train"], strict=True):
            if array.ndim == 0 or array.size == 0:
                raise gpurun.InputError(f"{name} has no rows: its shape is {array.shape}.")
            kinds = {(a.dtype.kind in "US", _is_image(a)) for a in (array, first)}
            if array.shape[1:] != first.shape[1:] or len(kinds) > 1:
                raise gpurun.InputError(
                    f"{name} has {array.dtype} rows of shape {array.shape[1:]}, but {first_name} "
                    f"has {first.dtype} rows of shape {first.shape[1:]}."
                )
        (inputs_name, inputs), (targets_name, targets) = pair
        if len(inputs) != len(targets):
            raise gpurun.InputError(
                f"{inputs_name} has {len(inputs):,} rows, but {targets_name} has {len(targets):,}."
            )


def _is_image(array: Array) -> bool:
    channels = array.ndim == 4 and bool({array.shape[1], array.shape[3]} & {1, 3})
    return array.dtype == np.uint8 and (array.ndim == 3 or channels)


def _as_inputs(name: str, array: Array) -> Array:
    image = _is_image(array)
    if array.ndim == 1 or (image and array.ndim == 3):
        array = array[:, None]
    elif array.ndim == 4 and array.shape[3] in (1, 3) and array.shape[1] not in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(array) if image else _as_finite(name, array, np.float32)


def _as_finite(name: str, array: Array, dtype: type[np.floating[Any]]) -> Array:
    if array.dtype.kind not in "biuf":
        raise gpurun.InputError(f"{name} holds {array.dtype} values, not real numbers.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.ascontiguousarray(array, dtype)
    finite = np.isfinite(array).reshape(len(array), -1).all(axis=1)
    if not finite.all():
        raise gpurun.InputError(f"{name} has NaN or infinity in row {finite.argmin()} (from 0).")
    return array


def _as_targets(
    named: Mapping[str, Named], options: TaskOptions, context: gpurun.Context, notes: list[str]
) -> tuple[dict[str, Array], list[str] | None]:
    name, first = named["train"]
    text = first.dtype.kind in "US" and options.task != "regression"
    values = {
        split: (
            np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        ).reshape(len(array), -1)
        if text
        else _as_finite(label, array, np.float64).reshape(len(array), -1)
        for split, (label, array) in named.items()
    }
    if not text and options.task != "regression" and all(map(_is_one_hot, values.values())):
        values = {split: array.argmax(axis=1)[:, None] for split, array in values.items()}
        notes.append("The targets are one-hot: each row's class is the place of its 1.")
    train = values["train"]
    single = train.shape[1] == 1
    repeated_integers = first.dtype.kind in "iu" and len(np.unique(train)) <= len(train) // 2
    inferred = text or (single and (repeated_integers or looks_like_classes(train)))
    is_numbers = single and not text and first.size == len(first)
    task = options.task or (earlier_task(train, context) if is_numbers else None)
    if task == "regression" or not (task or inferred):
        notes.append(
            f"Task: regression on {wording.counted(train.shape[1], 'value')} (dataset.task)."
        )
        return values, None
    if not single:
        raise gpurun.InputError(
            f"{name} has rows of shape {first.shape[1:]}, and classes need one label a row."
        )
    labels = np.unique(np.concatenate(list(values.values())))
    classes = [str(n) if text else wording.number(n) for n in labels[: MAX_CLASSES + 1].tolist()]
    if len(classes) > MAX_CLASSES or not are_enough(classes, context):
        raise gpurun.InputError(
            f"{name} has {wording.counted(len(labels), 'different label')}, and classification "
            f'needs 2 to {MAX_CLASSES:,}. For numbers, set dataset.task = "regression".'
        )
    notes.append(f"Task: {len(classes):,} classes: {wording.some(classes, 10)} (dataset.task).")
    codes = {s: np.searchsorted(labels, v[:, 0]).astype(np.int64) for s, v in values.items()}
    return codes, classes


def _is_one_hot(rows: Array) -> bool:
    return rows.shape[1] > 1 and bool(np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())


def read(state: Mapping[str, Any], inputs: Sequence[str | Sequence[str]]) -> gpurun.Rows:
    """Rows from `--values`, .npy files, tables of numbers, image files and folders of them."""
    shape, image = tuple(state["shape"]), state.get("image", False)
    blocks, names = [], []
    notes: list[str] = []
    broken: list[str] = []
    for item in inputs:
        if not isinstance(item, str):
            blocks.append(_fit("--values", _parse_values(item), shape, image))
            names.append(",".join(item))
        elif (suffix := Path(item).suffix.lower()) == ".npy":
            blocks.append(_fit(item, _load_npy(Path(item)), shape, image))
            names += [f"{item}[{row}]" for row in range(len(blocks[-1]))]
        elif image and suffix not in (".csv", ".tsv"):
            resize = _resize(state)
            for path in pictures.find(Path(item)):
                if isinstance(pixels := pictures.try_to_load(path, resize), str):
                    broken.append(pixels)
                else:
                    blocks.append(pixels[None])
                    names.append(str(path))
        else:
            from gpurun_builtin.tables.predict import read_matrix

            matrix, lines = read_matrix(Path(item), math.prod(shape), notes)
            blocks.append(_fit(item, matrix, shape, image))
            names += lines
    if broken and not blocks:
        raise pictures.all_broken(broken)
    notes += [f"{problem} It gets no answer." for problem in broken]
    if not blocks:
        raise gpurun.InputError("There is nothing to predict: give a file or --values.")
    rows = np.concatenate(blocks)
    if state.get("light_on_dark"):
        notes += pictures.polarity_notes(rows, names)
    return gpurun.Rows(inputs=torch.from_numpy(rows), names=names, notes=notes)


def _resize(state: Mapping[str, Any]) -> gpurun.Resize:
    """To the rows' own shape. Where that is not the model's, gpurun does the rest."""
    stored = state.get("resize")
    if stored and list(stored["size"]) == state["shape"][1:]:
        return gpurun.Resize(**stored)
    return pictures.stretching_to(state["shape"])


def _parse_values(cells: Sequence[str]) -> Array:
    try:
        return np.array([[float(cell) for cell in cells]])
    except ValueError as error:
        raise gpurun.InputError(f"--values takes numbers: {error}.") from error


def _load_npy(path: Path) -> Array:
    files.require_file(path)
    try:
        # Mapping checks the declared shape against the file's size, and never unpickles.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # NumPy's header parser lets several kinds through.
        raise gpurun.InputError(f"{path} is not a readable .npy file: {error}") from error


def _fit(name: str, array: Array, shape: tuple[int, ...], image: bool) -> Array:
    """One row or many, flat or in a layout that training accepts, as the model's inputs."""
    size = math.prod(shape)
    layouts = [shape, (size,), *([shape[1:]] if shape[0] == 1 else [])]
    channels_last = (*shape[1:], shape[0]) if len(shape) == 3 else None
    for rows in (array, array[None]) if array.ndim and array.size else ():
        if rows.shape[1:] in layouts:
            break
        if rows.shape[1:] == channels_last:
            rows = rows.transpose(0, 3, 1, 2)
            break
    else:
        raise gpurun.InputError(
            f"{name} has the shape {array.shape}, but the model takes rows of "
            f"{wording.counted(size, 'value')}, shaped {shape}."
        )
    rows = _as_finite(name, rows.reshape(-1, *shape), np.float32)
    if image and ((rows % 1 != 0) | (rows < 0) | (rows > 255)).any():
        raise gpurun.InputError(f"{name} must hold pixels as whole numbers from 0 to 255.")
    return rows.astype(np.uint8) if image else rows
