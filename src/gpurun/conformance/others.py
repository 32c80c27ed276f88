"""The checks of data sets, backends, trackers and executors."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpurun.contract.backend import Activation, Backend, Device, Finding, Memory
from gpurun.contract.executor import Executor
from gpurun.contract.tracker import Tracker
from gpurun.data import loading
from gpurun.data.batches import leaves, split_batch
from gpurun.data.kept_files import KeptFiles
from gpurun.data.labels import has_one_label_a_row
from gpurun.data.making_splits import checked_splits
from gpurun.devices.active import ActiveDevice
from gpurun.runtime.randomness import Generators
from gpurun.setup import task


def dataset_faults(build: Any) -> Iterator[str]:
    """Builds the data set twice with one seed, and looks at each split's first rows."""

    def build_offline() -> Any:
        with KeptFiles("dataset").context(1) as context:
            return build(replace(context, offline=True))

    first_fingerprint = loading.fingerprint(checked_splits(build_offline()))
    data = build_offline()
    splits = checked_splits(data)
    if loading.fingerprint(splits) != first_fingerprint:
        yield "one seed gives two sets of rows: draw from context.seed"
    info = task.describe(data, splits, None)
    for name, split in splits.items():
        inputs, target = split_batch(split.first(256))
        shape = tuple(leaves(inputs)[0].shape[1:])
        if shape != info.input_shape and not data.collate:
            yield f"its {name} rows have shape {shape}, and its train rows {info.input_shape}"
        must_be_finite = leaves(target)
        # A table's inputs may have gaps, which the preprocessing fills.
        if not data.tabular:
            must_be_finite += leaves(inputs)
        if not all(tensor.isfinite().all() for tensor in must_be_finite):
            yield f"its {name} rows hold NaN or infinity"
        if info.task == "classification" and has_one_label_a_row(info):
            wrong = split.targets[(split.targets < 0) | (split.targets >= info.outputs)]
            if len(wrong):
                yield f"its {name} rows have the label {wrong[0]}, outside its classes"


def backend_faults(backend: Backend, name: str) -> Iterator[str]:
    """Checks what the backend lists, and tries its first available device."""
    devices = backend.devices()
    if not devices:
        yield "it lists no device: list an unavailable one, with the reason"
    if not all(isinstance(finding, Finding) for finding in backend.diagnose()):
        yield "its diagnose returns something other than Findings"
    for device in devices:
        if device.id.partition(":")[0] != name:
            yield f"the id {device.id!r} is neither {name!r} nor '{name}:INDEX'"
        if not device.available and not device.reason:
            yield f"{device.id} is unavailable, and gives no reason"
    available = [device for device in devices if device.available]
    if available:
        yield from _device_faults(backend, name, available[0])


def _device_faults(backend: Backend, name: str, device: Device) -> Iterator[str]:
    active = ActiveDevice(name, backend, device)
    generators = Generators(active)

    def draw() -> list[float]:
        return torch.rand(8, device=active.torch_device).tolist()

    with backend.activate(device, Activation()), generators.preserved():
        draws = []
        for _ in range(2):
            generators.seed(1)
            with generators.preserved():
                draws.append(draw())
            draws.append(draw())
        if any(each != draws[0] for each in draws):
            yield f"seed and the generator's state do not repeat the draws on {device.id}"
        backend.synchronize(device)
        if not isinstance(backend.memory(device), Memory):
            yield "its memory returns something other than a Memory"


def track_a_run(tracker: Tracker) -> None:
    """Reports a made-up run to the tracker, through each of its methods."""
    with tempfile.TemporaryDirectory() as folder:
        record: dict[str, Any] = {
            "format": 1,
            "id": "check",
            "name": "check",
            "path": folder,
            "status": "running",
            "engine": "eager",
            "epochs": 0,
            "steps": 0,
            "metrics": {},
            "device": {"backend": "cpu", "id": "cpu", "name": "cpu"},
            "seconds": {},
            "experiment": {"seed": 0, "model": {"name": "mlp"}, "dataset": {"name": "xor"}},
        }
        metrics = {"train_loss": 0.5}
        tracker.start(record)
        tracker.log(1, metrics)
        tracker.log_text(1, "sample", "some words")
        tracker.log_images(1, "samples", torch.zeros((2, 3, 4, 4), dtype=torch.uint8))
        tracker.finish(record | {"status": "finished", "epochs": 1, "steps": 1, "metrics": metrics})


def executor_faults(executor: Executor) -> Iterator[str]:
    if not isinstance(executor.slots, int) or executor.slots < 1:
        yield f"its slots should be 1 or more, not {executor.slots!r}"
    executor.close()
