"""Sets the process up for a run, and puts everything back afterwards."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpurun.config.experiment import Experiment
from gpurun.contract import spelling
from gpurun.contract.backend import Activation, Device
from gpurun.contract.errors import InputError
from gpurun.devices.active import ActiveDevice
from gpurun.devices.selection import activated
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.process.ranks import Ranks
from gpurun.process.workers import Worker
from gpurun.runtime.randomness import Generators
from gpurun.usercode.importing import modules_restored


@dataclass(frozen=True)
class Runtime:
    """What a run trains with: its device, its ranks and its random generators."""

    context: RunContext
    device: ActiveDevice
    ranks: Ranks
    generators: Generators
    notes: list[str]
    """Why other devices were passed over."""
    cleanup: ExitStack
    """Ends what a run has started, such as the workers that read its data."""


class _RankDevice(NamedTuple):
    """What each rank tells the others about its device."""

    backend_name: str
    device: Device
    notes: list[str]
    """Why it passed other devices over."""


@contextmanager
def open_runtime(
    experiment: Experiment, context: RunContext, ranks: Ranks | None = None
) -> Iterator[Runtime]:
    """Sets torch up, activates a device and joins the other ranks, for the length of the block."""
    ranks = ranks or Ranks()
    activation = Activation(
        precision=experiment.train.precision,
        deterministic=experiment.deterministic,
        threads=_thread_count(experiment, context, ranks),
        owns_process=context.owns_process,
    )
    with ExitStack() as stack:
        stack.enter_context(modules_restored())
        stack.enter_context(_torch_settings(activation))
        with explaining(InputError, experiment.label):
            candidate, notes = stack.enter_context(
                activated(experiment, context, activation, ranks)
            )
            assert candidate.backend
            device = ActiveDevice(candidate.backend_name, candidate.backend, candidate.device)
            generators = Generators(device)
            stack.enter_context(generators.preserved())
        if ranks.size == 1:
            stack.callback(_retire_after_fault, device)
        stack.enter_context(ranks.joined(device.torch_device, candidate.backend.process_group))
        with explaining(InputError, experiment.label):
            this_rank = _RankDevice(candidate.backend_name, candidate.device, notes)
            _check_devices(ranks.gather(this_rank))
        cleanup = stack.enter_context(ExitStack())
        yield Runtime(context, device, ranks, generators, notes, cleanup)


def _thread_count(experiment: Experiment, context: RunContext, ranks: Ranks) -> int | None:
    """Returns the number of threads that the run must use, or None if it is free to choose."""
    requested = experiment.device.threads or context.slot.threads
    if requested:
        return requested
    if ranks.size > 1:
        # Ranks share the cores, and torchrun gives each its part through OMP_NUM_THREADS.
        return torch.get_num_threads()
    return None


@contextmanager
def _torch_settings(activation: Activation) -> Iterator[None]:
    """Applies the global settings that every run needs on any device, and undoes them after."""
    with ExitStack() as undo:
        if activation.owns_process:
            # Pool threads copy this flag when they start, and keep it: so it comes first, and
            # never in a caller's process. It has no getter, but Python's floats obey it too.
            was_flushing = sys.float_info.min / 2 == 0
            undo.callback(torch.set_flush_denormal, was_flushing)
            torch.set_flush_denormal(True)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        if activation.threads:
            torch.set_num_threads(activation.threads)
        if activation.deterministic:
            # Even with False, this call imports the compiler, which takes seconds.
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        undo.enter_context(torch_defaults())
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Turns gradients on and makes float32 the default, whatever the caller has set."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _retire_after_fault(device: ActiveDevice) -> None:
    """Marks this process as unfit for more runs if its device is stuck in an error."""
    if device.fault():
        Worker.retire()


def _check_devices(by_rank: Sequence[_RankDevice]) -> None:
    """Checks that the ranks are on one kind of device, and that no two share a GPU."""
    leader = by_rank[0]
    cpu = spelling.device("cpu")
    first_rank_on: dict[str, int] = {}
    for rank, (backend_name, device, notes) in enumerate(by_rank):
        if backend_name != leader.backend_name:
            reasons = " ".join(dict.fromkeys([*leader.notes, *notes]))
            raise InputError(
                f"rank 0 is on {leader.device.id} and rank {rank} on {device.id}, and "
                f"they need one kind of device. {reasons} Start fewer ranks, or give {cpu}.",
                key="device",
            )
        if not device.uuid:
            continue
        other = first_rank_on.setdefault(device.uuid, rank)
        if other != rank:
            raise InputError(
                f"ranks {other} and {rank} would share {device.id} ({device.name}), and "
                "each needs its own. Start at most one rank for each usable device in `gpurun "
                f"devices`, with {spelling.device(backend_name)} and no index; or give {cpu}.",
                key="device",
            )
