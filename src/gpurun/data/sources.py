"""Chooses the order and the batch source for each kind of data, and places the rows."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.config.settings import Train
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import note
from gpurun.data.batch_source import BatchSource, Feed, NoBatches, scaling_device
from gpurun.data.batches import Batching
from gpurun.data.indexed_batches import DatasetBatches, TensorBatches, WholeBatches
from gpurun.data.kinds.dataset import DatasetSplit
from gpurun.data.kinds.no_rows import NoRows
from gpurun.data.kinds.split import CPU, Split
from gpurun.data.kinds.stream import StreamSplit
from gpurun.data.kinds.tensors import TensorSplit
from gpurun.data.labels import has_one_label_a_row
from gpurun.data.orders import Order, SampledOrder
from gpurun.data.preprocessing import PreprocessSpec
from gpurun.data.stream_batches import StreamBatches, count_steps
from gpurun.devices.active import ActiveDevice
from gpurun.runtime import randomness


class SourcePlan(NamedTuple):
    """How the training rows will be read."""

    steps_per_epoch: int | None
    build: Callable[[Feed], BatchSource]


def on_device(
    splits: Mapping[str, Split], spec: PreprocessSpec, device: ActiveDevice
) -> dict[str, Split]:
    """Moves the rows that are in tensors to the device, if they take at most half of its room."""
    if scaling_device(spec, device) == CPU:
        return dict(splits)
    # Splits may share their tensors.
    sizes = {}
    for split in splits.values():
        for tensor in split.tensors_to_send(device):
            sizes[id(tensor)] = tensor.nbytes
    free = device.memory().free_bytes if sizes else None
    if free is not None and sum(sizes.values()) > free // 2:
        note("The data would fill the device, so it is sent a batch at a time.")
        return dict(splits)
    return {name: split.to(device) for name, split in splits.items()}


def choose_batching(split: Split, settings: Train, model: nn.Module, ranks: int) -> Batching:
    if settings.batch_size != "all":
        size = settings.batch_size or 1
    elif split.length is not None:
        size = split.length
    else:
        raise InputError('"all" needs a stream that ends', key="train.batch_size")
    smallest = 1
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        smallest = split.chunk_size(2 * ranks)
    return Batching(size, settings.accumulate, settings.drop_last, smallest)


def plan_source(
    split: Split, batching: Batching, experiment: Experiment, settings: Train, info: DataInfo
) -> SourcePlan:
    """Pairs a kind of data with its batch source. `settings` are [train] as the data left it."""
    if isinstance(split, NoRows):
        return SourcePlan(None, partial(NoBatches, split))
    if isinstance(split, StreamSplit):
        return SourcePlan(count_steps(split.length, batching), partial(StreamBatches, split))
    if isinstance(split, TensorSplit):
        order = _order(split, split, batching, experiment, settings, info)
        return SourcePlan(order.steps_per_epoch, partial(TensorBatches, split, order))
    assert isinstance(split, DatasetSplit)
    order = _order(split, split.sampled, batching, experiment, settings, info)
    kind = WholeBatches if split.has_unknown_layout else DatasetBatches
    return SourcePlan(order.steps_per_epoch, partial(kind, split, order))


def _order(
    split: Split,
    sampled: Split,
    batching: Batching,
    experiment: Experiment,
    settings: Train,
    info: DataInfo,
) -> Order | SampledOrder:
    """Builds the order. A sampler's numbers refer to the rows of `sampled`."""
    sampler = split.sampler
    if isinstance(experiment.sampler, Part):
        sampler = _build_sampler(experiment.sampler, split, experiment.seed)
    if sampler is not None:
        return SampledOrder(sampler, sampled.rows, batching, experiment.seed, settings.steps)
    balances = experiment.sampler == "balanced"
    if balances and not has_one_label_a_row(info):
        raise InputError('"balanced" needs one class label for each row', key="train.sampler")
    return Order(split, batching, experiment.seed, settings.shuffle, balances)


def _build_sampler(part: Part, split: Split, seed: int) -> Iterable[Any]:
    with randomness.seeded(randomness.derive(seed, "sampler")):
        sampler = part.build(split)
    if not isinstance(sampler, Iterable):
        raise InputError(f"{part.name} gave {sampler!r:.60}, not a Sampler", key="train.sampler")
    return sampler
