"""Warming up and capturing CUDA graphs, on the current device."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from gpurun_builtin.backends.cuda.memory import counting_pool_of


def rehearse(fn: Callable[[], None]) -> None:
    """Runs `fn` on the stream that a capture will use, and raises if it waits for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with _on_side_stream():
        try:
            _set_sync_debug_mode("error")
            fn()
        finally:
            _set_sync_debug_mode(previous_mode)


def capture(fn: Callable[[], None]) -> Callable[[], None]:
    """Records `fn` as a CUDA graph without running it, and returns what replays it."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    first_error: BaseException | None = None
    # torch.cuda.graph does not switch the stream back when ending the capture raises.
    with _no_garbage_collection(), counting_pool_of(graph), _on_side_stream() as stream:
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
    """Does the clean-up that torch may skip when a capture fails to end.

    Each part raises where it isn't needed.
    """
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
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the collector, since freeing an older graph would spoil a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _on_side_stream() -> Iterator[torch.cuda.Stream]:
    """Runs the block on the side stream, after the current stream's work and before its next."""
    main = torch.cuda.current_stream()
    side = _side_stream(torch.cuda.current_device())
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield side
    finally:
        main.wait_stream(side)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Returns a GPU's one stream for both warm-up and capture.

    They share it because cuBLAS keeps a workspace for every stream that it meets.
    """
    return torch.cuda.Stream(index)


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
        torch.cuda.set_sync_debug_mode(mode)
