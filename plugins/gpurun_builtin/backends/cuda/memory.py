"""A card's memory. torch counts a graph's pool as free, though only the graph can use it."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import gpurun

# By the card's index: the bytes in live graphs' pools, and the peak before that last changed.
_pooled: Counter[int] = Counter()
_earlier_peak: dict[int, int] = {}


def measure(index: int) -> gpurun.Memory:
    # The driver counts torch's cache as used, but new tensors can have it.
    free = torch.cuda.mem_get_info(index)[0] + _cached(index) - _pooled[index]
    return gpurun.Memory(
        allocated_bytes=torch.cuda.memory_allocated(index), peak_bytes=_peak(index), free_bytes=free
    )


def reset_peak(index: int) -> None:
    _earlier_peak.pop(index, None)
    torch.cuda.reset_peak_memory_stats(index)


@contextmanager
def counting_pool_of(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """What the cache grows by in this block is the graph's, for as long as it lives."""
    index = torch.cuda.current_device()
    torch.cuda.empty_cache()
    before = _cached(index)
    yield
    size = max(0, _cached(index) - before)
    _change_pooled(index, size)
    weakref.finalize(graph, _change_pooled, index, -size).atexit = False


def _cached(index: int) -> int:
    return torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)


def _peak(index: int) -> int:
    return max(_earlier_peak.get(index, 0), torch.cuda.max_memory_allocated(index) + _pooled[index])


def _change_pooled(index: int, change: int) -> None:
    _earlier_peak[index] = _peak(index)
    torch.cuda.reset_peak_memory_stats(index)
    _pooled[index] += change
