"""Sets the process up for a run, and puts everything back afterwards."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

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


@contextmanager
def open_runtime(
    experiment: Experiment, context: RunContext, ranks: Ranks | None = None
) -> Iterator[Runtime]:
    ranks = ranks or Ranks()
    # Ranks share the cores, and torchrun gives each its part through OMP_NUM_THREADS.
    threads = context.slot.threads or (torch.get_num_threads() if ranks.size > 1 else None)
    activation = Activation(
        precision=experiment.train.precision,
        deterministic=experiment.deterministic,
        threads=experiment.device.threads or threads,
        owns_process=context.owns_process,
    )
    with ExitStack() as stack:
        stack.enter_context(_torch_settings(activation))
        with explaining(InputError, experiment.label):
            index = context.slot.index + ranks.local_rank
            candidate, notes = stack.enter_context(
                activated(experiment, context.registry, activation, index)
            )
            assert candidate.backend
            device = ActiveDevice(candidate.backend_name, candidate.backend, candidate.device)
            generators = Generators(device)
            stack.enter_context(generators.preserved())
        if ranks.size == 1:
            stack.callback(_retire_if_spoilt, device)
        stack.enter_context(ranks.joined(device.torch_device, candidate.backend.process_group))
        with explaining(InputError, experiment.label):
            _check_devices(ranks.gather((candidate.backend_name, candidate.device, notes)))
        yield Runtime(context, device, ranks, generators, notes, stack.enter_context(ExitStack()))


@contextmanager
def _torch_settings(activation: Activation) -> Iterator[None]:
    """What every run needs, whichever device it trains on."""
    with ExitStack() as undo:
        if activation.owns_process:
            # Pool threads copy this flag when they start, and keep it: so it comes first, and
            # never in a caller's process. It has no getter, but Python's floats obey it too.
            undo.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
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
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _retire_if_spoilt(device: ActiveDevice) -> None:
    if device.fault():
        Worker.retire()


def _check_devices(by_rank: Sequence[tuple[str, Device, list[str]]]) -> None:
    """Each rank gives its backend, its device, and why it passed others over."""
    first_user: dict[str, int] = {}
    cpu = spelling.device("cpu")
    for rank, (backend, device, notes) in enumerate(by_rank):
        if backend != by_rank[0][0]:
            why = " ".join(dict.fromkeys([*by_rank[0][2], *notes]))
            raise InputError(
                f"rank 0 is on {by_rank[0][1].id} and rank {rank} on {device.id}, and "
                f"they need one kind of device. {why} Start fewer ranks, or give {cpu}.",
                key="device",
            )
        if device.uuid and (other := first_user.setdefault(device.uuid, rank)) != rank:
            raise InputError(
                f"ranks {other} and {rank} would share {device.id} ({device.name}), and "
                f"each needs its own. Start at most one rank for each usable device in `gpurun "
                f"devices`, with {spelling.device(backend)} and no index; or give {cpu}.",
                key="device",
            )
