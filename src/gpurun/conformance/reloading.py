"""The checks of a model after a run: that it reloads and exports, as the commands do those."""

import importlib.util
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from gpurun.components.registry import Entry, discover
from gpurun.config.files import open_source
from gpurun.config.parts import Part
from gpurun.contract.component import Component, Options
from gpurun.contract.data import Context, Data, DataInfo
from gpurun.contract.errors import Error
from gpurun.contract.messages import Inbox
from gpurun.data.batches import mapped
from gpurun.inference.examples import example_of
from gpurun.inference.export import ONNX_LIBRARIES, can_take, export
from gpurun.inference.trained import Trained, open_trained
from gpurun.process.context import RunContext
from gpurun.runner import launch
from gpurun.store.folder import RunFolder

_NAME = "checked"


def usual_exports() -> list[str]:
    """Returns the suffixes of the traced formats that this machine can write."""
    if all(map(importlib.util.find_spec, ONNX_LIBRARIES)):
        return [".pt2", ".onnx"]
    return [".pt2"]


def faults(
    part: Part, info: DataInfo, batch: Any, trains: bool, exports: Sequence[str]
) -> list[str]:
    """Runs the model for two steps in a temporary folder, and then reloads and exports it."""
    document: dict[str, Any] = {
        "model": _NAME,
        "dataset": _NAME,
        "device": "cpu",
        "preprocess": {"flatten": False},
    }
    if trains:
        document["train"] = {"epochs": 2, "engine": "eager"}
    registry = discover()
    registry = replace(registry, entries=(*registry.entries, *_entries(part, info, batch)))
    with tempfile.TemporaryDirectory(prefix="gpurun-") as scratch, Inbox():
        context = RunContext(registry=registry, runs_dir=Path(scratch))
        record = launch.start(open_source(document), context)
        try:
            trained = open_trained(RunFolder(Path(record.path)), context)
        except Error as error:
            error.places = ()
            # The advice that names the run is for its owner.
            cause = "\n".join(line for line in str(error).splitlines() if record.id not in line)
            return [
                f"it does not reload, as `predict` and gpurun.load need: {cause}\n"
                "Build the same model when context.restoring is true, and keep what it learns in "
                "its parameters, buffers or context.files."
            ]
        return list(_export_faults(trained, Path(scratch), exports))


def _entries(part: Part, info: DataInfo, batch: Any) -> list[Entry]:
    """Returns the model as it was checked so far, and a data set of the one batch.

    The model's defaults are left out, since they may need more rows or another kind of data set.
    """

    def build_model(options: Options, data: DataInfo, context: Context) -> nn.Module:
        model: nn.Module = part.build(info, **part.asks_for(replace(context, offline=True)))
        return model

    def build_data(options: Options, context: Context) -> Data:
        classes = info.classes
        if info.task == "classification" and not classes:
            classes = tuple(map(str, range(info.outputs)))
        return Data(train=_loader_of(batch), task=info.task, classes=classes)

    model = replace(part.component, name=_NAME, build=build_model, options=Options, defaults=None)
    dataset = Component(name=_NAME, summary="", build=build_data)
    return [Entry("model", model, "", ""), Entry("dataset", dataset, "", "")]


def _loader_of(batch: Any) -> DataLoader[Any]:
    """Returns a loader of the one batch. An objective that takes `rows` needs it cut into those."""
    values = batch.values() if isinstance(batch, Mapping) else batch
    items: Any = [batch]
    if isinstance(batch, Mapping | tuple | list):
        counts = {len(each) if isinstance(each, Tensor) and each.ndim else 0 for each in values}
        count = counts.pop()
        if count and not counts:
            items = [mapped(itemgetter(row), batch) for row in range(count)]
            return DataLoader(items, batch_size=count, drop_last=True)
    return DataLoader(items, batch_size=None)


def _export_faults(trained: Trained, folder: Path, exports: Sequence[str]) -> Iterator[str]:
    """Exports to each format, up to the first that fails, since the next would fail alike."""
    example = example_of(trained)
    if not example:
        return
    if trained.experiment.model.component.objective and not can_take(trained.model, example):
        return  # Only its objective knows how to call it.
    for place, suffix in enumerate(exports):
        try:
            export(trained, folder / f"model{suffix}")
        except Error as error:
            error.places = ()
            yield (
                f"it does not export to {suffix}: {error}\n"
                f"If it is not meant to, give check_plugin exports={list(exports[:place])}."
            )
            return
