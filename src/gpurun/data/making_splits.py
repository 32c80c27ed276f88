"""Turns what a data set gives into Splits, and checks that it is what the contract says."""

import json
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from gpurun.contract.data import Data
from gpurun.contract.errors import InputError
from gpurun.data.data_loaders import Given, take_over, users_object
from gpurun.data.kinds.no_rows import NoRows
from gpurun.data.kinds.split import Split
from gpurun.data.kinds.stream import StreamSplit
from gpurun.data.kinds.tensors import TensorSplit
from gpurun.data.stream_preview import StreamNeeds, preview


def as_data(built: Any) -> Data:
    """Wraps what the user's function returned: one split, two, or three."""
    if isinstance(built, Data):
        return built
    splits = {"train": built}
    if isinstance(built, tuple | list):
        if len(built) == 2 and not _is_array(built[0]):
            splits = dict(zip(("train", "test"), built, strict=True))
        elif len(built) == 3 and all(isinstance(each, Dataset | DataLoader) for each in built):
            splits = dict(zip(("train", "validation", "test"), built, strict=True))
    train = splits["train"]
    if isinstance(train, DataLoader):
        train = train.dataset
    return Data(**splits, classes=getattr(train, "classes", None))


def checked_splits(
    data: Data,
    needs: StreamNeeds | None = None,
    previewed: Mapping[str, StreamSplit] | None = None,
) -> dict[str, Split]:
    """Makes the splits that have rows. A stream that was `previewed` before is left unread."""
    if isinstance(data.train, NoRows):
        return {"train": data.train}
    splits: dict[str, Split] = {}
    for name, given in _given_splits(data).items():
        if not isinstance(given.dataset, IterableDataset):
            splits[name] = _numbered_split(name, given)
        elif previewed and name in previewed:
            splits[name] = _with_stream(previewed[name], given.dataset)
        else:
            splits[name] = preview(name, given, needs or StreamNeeds())
    if not len(splits["train"]):
        raise InputError("it has no training rows", key="dataset")
    try:
        json.dumps([dict(data.state), dict(data.extra)], allow_nan=False)
    except (TypeError, ValueError) as error:
        problem = f"`state` and `extra` must be JSON values: {error}"
        raise InputError(problem, key="dataset") from error
    return {name: split for name, split in splits.items() if len(split)}


def streams_among(splits: Mapping[str, Split]) -> dict[str, StreamSplit]:
    return {name: split for name, split in splits.items() if isinstance(split, StreamSplit)}


def _given_splits(data: Data) -> dict[str, Given]:
    every = {"train": data.train, "validation": data.validation, "test": data.test}
    given = {}
    for name, rows in every.items():
        if isinstance(rows, DataLoader):
            given[name] = take_over(rows, data.collate, trains=name == "train")
        elif rows is not None:
            given[name] = Given(rows, data.collate)
    return given


def _with_stream(split: StreamSplit, dataset: Any) -> StreamSplit:
    is_same = users_object(dataset) is users_object(split.dataset)
    return replace(split, dataset=dataset, was_read=is_same)


def _numbered_split(name: str, given: Given) -> Split:
    arrays = _arrays(given)
    if arrays:
        return _tensor_split(name, arrays, given)
    source = given.dataset
    is_indexed = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not is_indexed or (isinstance(source, str | dict) and not given.loader):
        raise InputError(
            f"the {name} split is a {type(source).__name__}. Give an (inputs, targets) pair of "
            "tensors, a Dataset with __len__ and __getitem__, an IterableDataset or a DataLoader.",
            key="dataset",
        )
    return given.as_dataset_split()


def _arrays(given: Given) -> list[Any]:
    """Returns the arrays that hold the rows, or none if the rows must be read one by one."""
    source = given.dataset
    if given.collate:
        return []
    if type(source) is TensorDataset:
        return list(source.tensors)
    if given.loader or not isinstance(source, tuple | list):
        return []
    arrays = list(source)
    if isinstance(source, tuple) and source and _is_array(source[0]):
        arrays = list(map(_list_as_array, source))
    if all(map(_is_array, arrays)):
        return arrays
    return []


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _list_as_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value


def _tensor_split(name: str, arrays: list[Any], given: Given) -> TensorSplit:
    tensors = tuple(map(_tensor, arrays))
    counts = list(map(_count_rows, tensors))
    if len(set(counts)) > 1:
        problem = f"the {name} inputs and targets differ in rows: {counts}"
        if len(counts) == 4:
            problem += ". Give two splits as ((x_train, y_train), (x_test, y_test))."
        raise InputError(problem, key="dataset")
    rows = torch.arange(counts[0])
    if given.rows is not None and not torch.equal(given.rows, rows):
        tensors = tuple(tensor[given.rows] for tensor in tensors)
        rows = torch.arange(len(given.rows))
    return TensorSplit(rows=rows, tensors=tensors, loader=given.loader)


def _count_rows(tensor: Tensor) -> int:
    return len(tensor) if tensor.ndim else 0


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().cpu()
    values = array.__array__()
    if values.dtype.kind not in "biufc":
        raise InputError(
            f"an array holds {values.dtype} values, not numbers of one type. Number the classes "
            'from 0, or give a table with text as the data set "table".',
            key="dataset",
        )
    return torch.tensor(values)
