"""Settles how rows become batches, from [train] and the data's own DataLoader."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.data.batch_source import BatchSource, scaling_device
from gpurun.data.indexed_batches import IndexedBatches
from gpurun.data.orders import Batching, Order, SampledOrder
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.data.splits import CPU, CachedSplit, LoadedData, Split, TensorSplit
from gpurun.data.stream_batches import StreamBatches
from gpurun.data.streams import has_state
from gpurun.devices.active import ActiveDevice
from gpurun.runtime import randomness
from gpurun.runtime.runtime import Runtime
from gpurun.setup.task import has_one_label_a_row

Say = Callable[[str], None]

_STEPS_BETWEEN_SCORINGS = 500


def follow_the_data(experiment: Experiment, train: Split, note: Say) -> Experiment:
    """With the settings that a DataLoader or a stream has already decided."""
    settings, loader, written = experiment.train, train.loader, experiment.written
    decided: dict[str, Any] = {"shuffle": False} if train.stream else {}
    if loader:
        decided |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        decided |= {"shuffle": loader.shuffle} if loader.sampler is None else {}
    for key in sorted(decided.keys() & written):
        if getattr(settings, key) != decided[key]:
            theirs = f"the data's DataLoader has {key}={decided[key]}"
            if key == "shuffle" and train.stream:
                theirs = "an IterableDataset has its own order"
            raise InputError(
                f"{theirs}. Remove the key, or change the data set.", key=f"train.{key}"
            )
    if train.has_whole_batches:
        note("The DataLoader's batches come whole, so each counts as one row.")
    is_scheduled = written & {"evaluate_every_steps", "evaluate_every_epochs"}
    if experiment.trains and train.length is None and not is_scheduled:
        decided["evaluate_every_steps"] = every = _STEPS_BETWEEN_SCORINGS
        note(f"The stream may have no end, so train.evaluate_every_steps is {every}.")
    return replace(experiment, train=settings.model_copy(update=decided))


def check_workers(experiment: Experiment, loaded: LoadedData, note: Say, warn: Say) -> None:
    train, asked = loaded.splits["train"], experiment.train.workers
    if experiment.train.cache is True or isinstance(train, CachedSplit):
        return
    if asked and not train.workers(asked):
        why = (
            "the DataLoader has its own __iter__"
            if train.stream
            else "the rows are tensors already"
        )
        note(f"train.workers is not used: {why}.")
    elif train.workers(asked) and not train.stream and loaded.steady_fingerprint:
        warn(
            "The Dataset reads differently each time, as from a generator of its own. Each worker "
            "has a copy of that, so they repeat its draws, and their number changes the result. "
            "Draw from torch's, NumPy's or Python's global generator."
        )


def check_streams(splits: Mapping[str, Split], warn: Say) -> None:
    for name, split in splits.items():
        if not (stream := split.stream) or stream.is_steady or has_state(stream.dataset):
            continue
        if name == "validation":
            warn(
                "The validation stream begins with other rows each time, so its scores may not "
                "compare, and a resumed run may score other rows. Have __iter__ begin anew, or "
                "give it a state_dict and a load_state_dict."
            )
        elif stream.was_read:
            warn(
                f"The checks have read the start of the {name} stream, and it does not begin "
                "there again, so those rows may be left out. Name a function that makes the stream."
            )


def on_device(
    splits: Mapping[str, Split], spec: PreprocessSpec, device: ActiveDevice, note: Say
) -> dict[str, Split]:
    held = [split for split in splits.values() if isinstance(split, TensorSplit)]
    if scaling_device(spec, device) == CPU or not held:
        return dict(splits)
    unmoved = [split for split in held if device.torch_device not in split.moved]
    sizes = {id(tensor): tensor.nbytes for split in unmoved for tensor in split.tensors}
    free = device.memory().free_bytes
    if free is not None and sum(sizes.values()) > free // 2:
        note("The data would fill the device, so it is sent a batch at a time.")
        return dict(splits)
    return {n: s.to(device) if isinstance(s, TensorSplit) else s for n, s in splits.items()}


def make_source(
    split: Split,
    preprocessor: Preprocessor,
    model: nn.Module,
    info: DataInfo,
    experiment: Experiment,
    runtime: Runtime,
) -> BatchSource:
    train = experiment.train
    size = split.length if train.batch_size == "all" else train.batch_size or 1
    if size is None:
        raise InputError('"all" needs a stream that ends', key="train.batch_size")
    normalizes = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
    smallest = 2 * runtime.ranks.size if normalizes and not split.has_whole_batches else 1
    batching = Batching(size, train.accumulate, train.drop_last, smallest)
    arguments = split, preprocessor, batching, experiment, runtime
    if split.stream:
        return StreamBatches(*arguments)
    return IndexedBatches(_order(split, batching, info, experiment), *arguments)


def _order(
    split: Split, batching: Batching, info: DataInfo, experiment: Experiment
) -> Order | SampledOrder:
    seed, named, loader = experiment.seed, experiment.sampler, split.loader
    sampler: Any = loader.sampler if loader else None
    if isinstance(named, Part):
        with randomness.seeded(randomness.derive(seed, "sampler")):
            sampler = named.build(split)
        if not isinstance(sampler, Iterable):
            raise InputError(
                f"{named.name} gave {sampler!r:.60}, not a Sampler", key="train.sampler"
            )
    if sampler is not None:
        sampled = loader.sampled if loader and loader.sampled is not None else split
        return SampledOrder(sampler, sampled.rows, batching, seed, experiment.train.steps)
    if named and not has_one_label_a_row(info):
        raise InputError('"balanced" needs one class label for each row', key="train.sampler")
    return Order(split, batching, seed, experiment.train.shuffle, balances=bool(named))


def to_score(
    splits: Mapping[str, Split], size: int, batches: int | None, in_sequence: bool
) -> dict[str, Split]:
    """So many `batches` of each. They are spread over the split, which may be sorted."""

    def part_of(split: Split) -> Split:
        rows = (batches or 0) * split.batch_size(size)
        if split.stream or not 0 < rows < len(split):
            return split
        return split.subset(torch.arange(rows) * (rows if in_sequence else len(split)) // rows)

    return {name: part_of(split) for name, split in splits.items()}
