"""A plugin of backends that compute on the CPU, each with one trait of a GPU, and trackers."""

import json
import os
import random
import time
import weakref
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar

import gpurun
from gpurun_builtin.backends.cuda.backend import CudaBackend


class Plain(gpurun.Backend):
    name = "plain"
    precisions = ("fp32", "fp16", "fp64")

    def __init__(self, options):
        self.options = options

    def devices(self):
        return [gpurun.Device(id=self.name, name="a stand-in", torch_device="cpu")]


class QueuedOptions(gpurun.Options):
    launch_seconds: float = 0.0
    seconds_a_unit: float = 0.0
    waits: bool = True


class Queued(Plain):
    """Asynchronous: a forward pass only queues its cost, which `synchronize` waits for."""

    name = "queued"
    owed = 0.0

    @contextmanager
    def activate(self, device, activation):
        from torch import nn

        def queue(module, inputs, output):
            if isinstance(module, nn.Sequential) and module.training:
                units = module[1].out_features
                self.owed += self.options.launch_seconds + self.options.seconds_a_unit * units

        handle = nn.modules.module.register_module_forward_hook(queue)
        try:
            yield
        finally:
            handle.remove()

    def synchronize(self, device):
        if self.options.waits:
            time.sleep(self.owed)
        self.owed = 0.0


class RecorderOptions(gpurun.Options):
    free_bytes: int | None = None
    steps_beside_graph: int | None = None
    """After so many eager steps beside a live graph, the next runs out of memory."""


class Recorder(Plain):
    """Captures as a CUDA graph does: the same operations on the same tensors, and no Python.

    Where its device is not the CPU, what the step does on the CPU is frozen too.
    """

    name = "recorder"
    engines = ("graph",)
    fused_optimizers = True
    replays = 0

    def memory(self, device):
        return gpurun.Memory(free_bytes=self.options.free_bytes)

    @contextmanager
    def activate(self, device, activation):
        import torch

        left = self.options.steps_beside_graph
        self.graph, self.replaying = lambda: None, False

        def run_out(operation, args, kwargs):
            nonlocal left
            # Late in the step, when the generator, BatchNorm and Adam's count have all moved.
            updates = "fused_adam" in str(operation) and self.graph() and not self.replaying
            if updates and (left := left - 1) < 0:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return NotImplemented

        with nullcontext() if left is None else watching(run_out):
            yield

    def rehearse(self, fn):
        with watching(refuse_host_read):
            fn()

    def capture(self, fn):
        import torch
        from torch.utils._pytree import tree_leaves, tree_map_only

        calls, written = [], []
        (device,) = self.devices()
        own = torch.device(device.torch_device or device.id).type

        def is_ours(value):
            place = value.device if isinstance(value, torch.Tensor) else value
            return isinstance(place, torch.device) and place.type == own

        def frozen(tensor):
            return tensor if is_ours(tensor) else tensor.clone()

        def record(operation, args, kwargs):
            if own != "cpu" and not any(map(is_ours, tree_leaves((args, kwargs)))):
                return NotImplemented
            refuse_host_read(operation, args, kwargs)
            given = dict(zip((a.name for a in operation._schema.arguments), args, strict=False))
            for argument in operation._schema.arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    found = tree_leaves((given | kwargs).get(argument.name))
                    written.extend((t, t.clone()) for t in found if t is not None)
            result = operation(*args, **kwargs)
            calls.append((operation, *tree_map_only(torch.Tensor, frozen, (args, kwargs)), result))
            return result

        with watching(record):
            fn()
        for tensor, before in reversed(written):
            tensor.data.copy_(before)

        @torch.no_grad()
        def replay():
            Recorder.replays += 1
            self.replaying = True
            for operation, args, kwargs, kept in calls:
                fresh = operation(*args, **kwargs)
                for old, new in zip(tree_leaves(kept), tree_leaves(fresh), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)
            self.replaying = False

        self.graph = weakref.ref(replay)
        return replay


class Meta(Plain):
    """Its tensors have no values, so any read by the host raises, as does mixing devices."""

    name = "meta"

    def devices(self):
        return [gpurun.Device(id="meta", name="a stand-in")]

    def memory(self, device):
        return gpurun.Memory(free_bytes=self.options.free_bytes)


class Remote(Plain):
    """A third party's, with the defaults, and memory of its own: see remote_memory.py."""

    name = "remote"
    precisions = ("fp32", "bf16")
    reads: ClassVar[list] = []

    def devices(self):
        return [gpurun.Device(id=self.name, name="a stand-in", torch_device="cpu:1")]

    def activate(self, device, activation):
        from remote_memory import RemoteMemory

        return RemoteMemory(self)


class Card(Remote):
    """The same, with what the cuda backend declares."""

    name = "card"
    precisions = CudaBackend.precisions
    channels_last = CudaBackend.channels_last
    non_blocking = CudaBackend.non_blocking
    unsaved_state = CudaBackend.unsaved_state


class Wrong(Plain):
    """Gets BatchNorm's gradients wrong, in silence."""

    name = "wrong"

    def activate(self, device, activation):
        import torch

        def halve(operation, args, kwargs):
            if "batch_norm_backward" in str(operation) and args[0].dtype == torch.float32:
                return operation(args[0] / 2, *args[1:], **kwargs)
            return NotImplemented

        return watching(halve)


class Cards(Plain):
    """As many as $CARDS lists for this rank. With any, `auto` prefers them to the CPU."""

    name = "cards"
    priority = 30

    def devices(self):
        count = int(os.environ.get("CARDS", "0,0").split(",")[int(os.environ.get("RANK", 0))])
        cards = [
            gpurun.Device(id=f"cards:{n}", name="a stand-in", torch_device="cpu", uuid=f"card {n}")
            for n in range(count)
        ]
        return cards or [gpurun.Device(id="cards", name="", available=False, reason="it is busy")]


class Box(Plain):
    """A machine's cards. $BOX lists the visible ones as UUID=FREE_GIB, and a full one fails."""

    name = "box"
    priority = 30

    def _free_gib(self):
        return dict(card.split("=") for card in os.environ.get("BOX", "").split())

    def devices(self):
        if "BOX_MEETING" in os.environ:
            # Four processes wait for each other here, so that they choose at the same moment.
            meeting = Path(os.environ["BOX_MEETING"])
            (meeting / str(os.getpid())).touch()
            while len(list(meeting.iterdir())) < 4:
                time.sleep(0.001)
        cards = [
            gpurun.Device(id=f"box:{n}", name="a stand-in", torch_device="cpu", uuid=uuid)
            for n, uuid in enumerate(self._free_gib())
        ]
        return cards or [gpurun.Device(id="box", name="", available=False, reason="it is empty")]

    def memory(self, device):
        return gpurun.Memory(free_bytes=int(self._free_gib()[device.uuid]) * 2**30)

    def activate(self, device, activation):
        if not self.memory(device).free_bytes:
            raise gpurun.InputError("it is full")
        return nullcontext()


class Brittle(Plain):
    """Once $ASSERTED is set in a process, it fails there as a card does after an assert."""

    name = "brittle"

    def synchronize(self, device):
        if "ASSERTED" in os.environ:
            raise RuntimeError("CUDA error: device-side assert triggered")


def refuse_host_read(operation, args, kwargs):
    import torch

    waits = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "aten.equal")
    is_masked = operation is torch.ops.aten.index.Tensor and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    if is_masked or any(name in str(operation) for name in waits):
        raise RuntimeError("called a synchronizing operation")
    return NotImplemented


def watching(see):
    """`see(operation, args, kwargs)` gets each aten call, and may answer it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            # Or it would import Dynamo, which a card does not.
            return False

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = see(operation, args, kwargs or {})
            return operation(*args, **kwargs or {}) if result is NotImplemented else result

    return Watching()


class DiaryOptions(gpurun.Options):
    path: Path
    fails_in: str = ""
    failure: str = "the server is away"
    hangs_in: str = ""


class Diary(gpurun.Tracker):
    def __init__(self, options):
        self.options = options

    def _write(self, method, *values):
        if method == self.options.fails_in:
            raise ConnectionError(self.options.failure)
        if method == self.options.hangs_in:
            time.sleep(3600)
        # As a library may, for a name.
        import torch

        random.random(), torch.rand(1)
        with self.options.path.open("a") as file:
            file.write(json.dumps([method, *values]) + "\n")

    def start(self, record):
        self._write("start", record["status"])

    def log(self, step, metrics):
        self._write("log", step, metrics)

    def finish(self, result):
        self._write("finish", result["status"])


@gpurun.hookimpl
def gpurun_backends():
    kinds = dict.fromkeys((Plain, Remote, Card, Wrong, Cards, Box, Brittle), gpurun.Options)
    kinds |= {Queued: QueuedOptions, Recorder: RecorderOptions, Meta: RecorderOptions}
    return [
        gpurun.Component(name=kind.name, summary="", build=kind, options=options)
        for kind, options in kinds.items()
    ]


@gpurun.hookimpl
def gpurun_trackers():
    return [gpurun.Component(name="diary", summary="", build=Diary, options=DiaryOptions)]
