"""Sets the process up for a run, and puts everything back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from gpurun.contract.backend import Activation
from gpurun.contract.errors import InputError
from gpurun.devices import activated
from gpurun.experiment.experiment import Experiment
from gpurun.explain import explaining
from gpurun.host import Host
from gpurun.training.placement import Placement
from gpurun.training.randomness import Generators
from gpurun.training.ranks import Ranks


@dataclass(frozen=True)
class Stage:
    host: Host
    placement: Placement
    ranks: Ranks
    notes: list[str]


@contextmanager
def staged(experiment: Experiment, host: Host, ranks: Ranks | None = None) -> Iterator[Stage]:
    ranks = ranks or Ranks()
    # Ranks share the cores, and torchrun gives each its part through OMP_NUM_THREADS.
    threads = host.slot.threads or (torch.get_num_threads() if ranks.size > 1 else None)
    activation = Activation(threads=threads, owns_process=host.owns_process)
    with ExitStack() as stack:
        with explaining(InputError, experiment.label):
            index = host.slot.index + ranks.local_rank
            offer, notes = stack.enter_context(
                activated(experiment, host.registry, activation, index)
            )
            assert offer.backend
            placement = Placement(offer.backend_name, offer.backend, offer.device)
            stack.enter_context(Generators(placement).preserved())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(ranks.joined(placement.torch_device, offer.backend.process_group))
        yield Stage(host, placement, ranks, notes)
