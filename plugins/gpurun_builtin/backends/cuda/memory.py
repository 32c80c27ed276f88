"""Measures a GPU's memory, with the pools of its CUDA graphs counted as used.

torch counts a graph's pool as free, though only the graph can use it.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

import gpurun

# The bytes in the pools of live graphs, by the GPU's index.
_pooled_bytes: Counter[int] = Counter()
# The peak up to the last change in those pools, by the GPU's index.
_earlier_peak: dict[int, int] = {}


def measure(index: int) -> gpurun.Memory:
    free_in_driver, _ = torch.cuda.mem_get_info(index)
    # The driver counts torch's cache as used, but new tensors can have it.
    free_in_cache = _cached_bytes(index) - _pooled_bytes[index]
    return gpurun.Memory(
        allocated_bytes=torch.cuda.memory_allocated(index),
        peak_bytes=_peak_bytes(index),
        free_bytes=free_in_driver + free_in_cache,
    )


def reset_peak(index: int) -> None:
    _earlier_peak.pop(index, None)
    torch.cuda.reset_peak_memory_stats(index)


@contextmanager
def counting_pool_of(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Counts what the cache grows by in this block as the graph's, for as long as it lives."""
    index = torch.cuda.current_device()
    torch.cuda.empty_cache()
    cached_before = _cached_bytes(index)
    yield
    pool_size = max(0, _cached_bytes(index) - cached_before)
    _change_pooled_bytes(index, pool_size)
    finalizer = weakref.finalize(graph, _change_pooled_bytes, index, -pool_size)
    finalizer.atexit = False


def _cached_bytes(index: int) -> int:
    """Returns what torch has taken from the driver, and no tensor uses."""
    return torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)


def _peak_bytes(index: int) -> int:
    earlier_peak = _earlier_peak.get(index, 0)
    recent_peak = torch.cuda.max_memory_allocated(index) + _pooled_bytes[index]
    return max(earlier_peak, recent_peak)


def _change_pooled_bytes(index: int, change: int) -> None:
    """Records that a pool has come or gone.

    torch's peak starts afresh, so that a pool is added only to the peaks that it lived through.
    """
    _earlier_peak[index] = _peak_bytes(index)
    torch.cuda.reset_peak_memory_stats(index)
    _pooled_bytes[index] += change
