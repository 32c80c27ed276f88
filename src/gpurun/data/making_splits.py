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
from gpurun.data.data_loaders import Given, iterated, take_over
from gpurun.data.splits import DatasetSplit, Split, TensorSplit
from gpurun.data.stream_preview import Needs, survey


def as_data(built: Any) -> Data:
    if isinstance(built, Data):
        return built
    splits, count = {"train": built}, len(built) if isinstance(built, tuple | list) else 0
    if count == 2 and not _is_array(built[0]):
        splits = dict(zip(("train", "test"), built, strict=True))
    elif count == 3 and all(isinstance(each, Dataset | DataLoader) for each in built):
        splits = dict(zip(("train", "validation", "test"), built, strict=True))
    train = splits["train"].dataset if isinstance(splits["train"], DataLoader) else splits["train"]
    return Data(**splits, classes=getattr(train, "classes", None))


def given_splits(data: Data) -> dict[str, Given]:
    every = {"train": data.train, "validation": data.validation, "test": data.test}
    return {
        name: take_over(rows, data.collate, trains=name == "train")
        if isinstance(rows, DataLoader)
        else Given(rows, data.collate)
        for name, rows in every.items()
        if rows is not None
    }


def checked_splits(
    data: Data, needs: Needs | None = None, surveyed: Mapping[str, Split] | None = None
) -> dict[str, Split]:
    """A stream that is among the `surveyed` is left unread."""
    splits = {
        name: _split(name, each, needs or Needs(), (surveyed or {}).get(name))
        for name, each in given_splits(data).items()
    }
    if not len(splits["train"]):
        raise InputError("it has no training rows", key="dataset")
    try:
        json.dumps([dict(data.state), dict(data.extra)], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`state` and `extra` must be JSON values: {error}", key="dataset"
        ) from error
    return {name: split for name, split in splits.items() if len(split)}


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _split(name: str, given: Given, needs: Needs, surveyed: Split | None) -> Split:
    source, loader = given.dataset, given.loader
    if isinstance(source, IterableDataset):
        if not (surveyed and (stream := surveyed.stream)):
            return survey(name, given, needs)
        unread = replace(
            stream, dataset=source, was_read=iterated(source) is iterated(stream.dataset)
        )
        return replace(surveyed, stream=unread)
    if type(source) is TensorDataset and not given.collate:
        source = source.tensors
    elif loader:
        source = None
    elif isinstance(source, tuple) and source and _is_array(source[0]):
        source = tuple(np.array(each) if isinstance(each, list) else each for each in source)
    if (
        isinstance(source, tuple | list)
        and source
        and all(map(_is_array, source))
        and not given.collate
    ):
        tensors = tuple(_tensor(array) for array in source)
        counts = [len(tensor) if tensor.ndim else 0 for tensor in tensors]
        if len(set(counts)) > 1:
            pairs = ". Give two splits as ((x_train, y_train), (x_test, y_test))."
            raise InputError(
                f"the {name} inputs and targets differ in rows: {counts}"
                f"{pairs if len(counts) == 4 else ''}",
                key="dataset",
            )
        if given.rows is not None and not torch.equal(given.rows, torch.arange(counts[0])):
            tensors = tuple(tensor[given.rows] for tensor in tensors)
        return TensorSplit(
            rows=torch.arange(len(tensors[0]) if counts[0] else 0), tensors=tensors, loader=loader
        )
    source = given.dataset
    by_index = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not by_index or (isinstance(source, str | dict) and not loader):
        raise InputError(
            f"the {name} split is a {type(source).__name__}. Give an (inputs, targets) "
            "pair of tensors, a Dataset with __len__ and __getitem__, an IterableDataset or a "
            "DataLoader.",
            key="dataset",
        )
    return DatasetSplit(
        rows=torch.arange(len(source)) if given.rows is None else given.rows,
        dataset=source,
        collate=given.collate,
        loader=loader,
        has_whole_batches=given.has_whole_batches,
    )


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().cpu()
    if (values := array.__array__()).dtype.kind not in "biufc":
        raise InputError(
            f"an array holds {values.dtype} values, not numbers of one type. Number the "
            'classes from 0, or give a table with text as the data set "table".',
            key="dataset",
        )
    return torch.tensor(values)
