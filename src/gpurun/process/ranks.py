"""The processes that torchrun started for one run. Alone, every method is the identity.

torch is imported where it is used, since the command line asks which rank leads.
"""

from __future__ import annotations

import functools
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from gpurun.contract.errors import Interrupted, RunError

if TYPE_CHECKING:
    import torch

Value = TypeVar("Value")

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
_POLL_SECONDS = 0.01

# The latest run's process group. Were DistributedDataParallel the last to hold it, it would wait
# for gloo's threads while it has the GIL, which they need to free their last tensors.
_kept_group: list[Any] = []


def _distributed() -> Any:
    import torch.distributed

    return torch.distributed


@functools.cache
def _store() -> Any:
    """Returns the keys and values that the ranks share. Under torchrun, they outlast a restart."""
    store, _, _ = next(_distributed().rendezvous("env://"))
    return _distributed().PrefixStore("gpurun", store)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and the operations that they do together."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The number of ranks on this machine, where the launcher says so."""

    @classmethod
    def from_environment(cls) -> Ranks:
        """Reads the variables that torchrun sets. Without them, this is the only rank."""
        if not all(name in os.environ for name in _VARIABLES):
            return cls()
        return cls(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        )

    @property
    def leads(self) -> bool:
        """Whether this is the one rank that writes and prints."""
        return self.rank == 0

    def from_leader(self, text: str) -> str:
        """Returns the leader's text on every rank. This needs no process group.

        Each rank draws a ticket, and the leader answers under that. So no rank reads what was
        meant for one that has been restarted since.
        """
        if self.size == 1:
            return text
        store = _store()
        if self.leads:
            self._answer_tickets(store, text)
            return text
        ticket = store.add("tickets", 1)
        token, answer = json.loads(store.get(f"answer/{ticket}"))
        # Without torchrun the store ends with the leader, which may have nothing more to do.
        with suppress(_distributed().DistError):
            store.add(f"{token}/read", 1)
            store.wait([f"{token}/done"])
        return str(answer)

    def new_claims(self) -> Callable[[str], bool]:
        """Returns a function that is true for only the first rank that calls it with some name."""
        if self.size == 1:
            return lambda name: True
        token = self.from_leader(uuid.uuid4().hex)
        return lambda name: bool(_store().add(f"{token}/{name}", 1) == 1)

    def _answer_tickets(self, store: Any, text: str) -> None:
        """Answers each new ticket, until all the other ranks have read the answer."""
        token = uuid.uuid4().hex
        deadline = time.monotonic() + store.timeout.total_seconds()
        while store.add(f"{token}/read", 0) < self.size - 1:
            if time.monotonic() > deadline:
                raise RunError("another rank has not arrived. Its own error says why.")
            if store.add("answered", 0) < store.add("tickets", 0):
                store.set(f"answer/{store.add('answered', 1)}", json.dumps([token, text]))
            else:
                time.sleep(_POLL_SECONDS)
        store.set(f"{token}/done", "")

    @contextmanager
    def joined(self, device: torch.device, process_group: str) -> Iterator[None]:
        """Joins the other ranks in a process group, for the length of the block."""
        if self.size == 1:
            yield
            return
        # Flags and records travel over gloo, so agreeing never waits for the device.
        backends = "gloo"
        if device.type != "cpu":
            backends = f"cpu:gloo,{device.type}:{process_group}"
        _kept_group.clear()
        # With a prefix that is new each time, or a restarted rank would wait at an old address.
        store = _distributed().PrefixStore(self.from_leader(uuid.uuid4().hex), _store())
        _distributed().init_process_group(
            backends, store=store, rank=self.rank, world_size=self.size
        )
        _kept_group.append(_distributed().group.WORLD)
        try:
            yield
        except Interrupted:
            # torchrun ends every rank once one exits, so all wait until the leader has saved.
            self.gather(None)
            raise
        # Not after a failure, when the others may never arrive.
        _distributed().destroy_process_group()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Adds up every rank's tensor, in place."""
        if self.size > 1:
            _distributed().all_reduce(tensor)
        return tensor

    def largest(self, *values: int) -> list[int]:
        """Returns, for each of the values, the largest that any rank has."""
        if self.size == 1:
            return list(values)
        import torch

        tensor = torch.tensor(values)
        _distributed().all_reduce(tensor, _distributed().ReduceOp.MAX)
        return tensor.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        _distributed().all_gather_object(values, value)
        return values

    def share_buffers(self, model: torch.nn.Module) -> None:
        """Gives every rank the leader's buffers.

        Each rank's BatchNorm saw other rows, and the leader's statistics are the run's.
        """
        if self.size == 1:
            return
        for buffer in model.buffers():
            _distributed().broadcast(buffer, 0)
