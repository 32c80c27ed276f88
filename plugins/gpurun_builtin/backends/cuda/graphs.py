"""Warming up and capturing CUDA graphs, on the current device."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from gpurun_builtin.backends.cuda.memory import counting_pool_of


def rehearse(fn: Callable[[], None]) -> None:
    previous = torch.cuda.get_sync_debug_mode()
    with _on_side_stream():
        try:
            _set_sync_debug_mode("error")
            fn()
        finally:
            _set_sync_debug_mode(previous)


def capture(fn: Callable[[], None]) -> Callable[[], None]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    first_error: BaseException | None = None
    # torch.cuda.graph does not switch the stream back when ending the capture raises.
    with _no_collection(), counting_pool_of(graph), _on_side_stream() as stream:
        try:
            # Under the default mode, another thread that pins memory breaks the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                try:
                    fn()
                except BaseException as error:
                    first_error = error
                    raise
        except BaseException as error:
            _leave_capture_mode(pool, stream)
            # Ending a spoilt capture raises too, and says only that something came before.
            raise first_error or error from None
        finally:
            # Its traceback holds this frame, and so the failed step's memory, in a cycle.
            first_error = None
    return graph.replay


def _leave_capture_mode(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """Do what a capture that fails to end may skip. Each part raises where it isn't needed."""
    with suppress(Exception):
        # The allocator has no public way to stop serving a graph's pool.
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # The generator refuses eager draws until some capture ends well, even an empty one.
    with (
        suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"),
    ):
        pass


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting an older graph in the middle of a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _on_side_stream() -> Iterator[torch.cuda.Stream]:
    main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    # One for warm-up and capture, because cuBLAS keeps a workspace for every stream it meets.
    return torch.cuda.Stream(index)


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
        torch.cuda.set_sync_debug_mode(mode)
