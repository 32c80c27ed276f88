"""Process-wide torch settings, each as a context manager that puts back what it found."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

import gpurun
from gpurun_builtin.backends.host import usable_cores


@contextmanager
def host_settings(activation: gpurun.Activation) -> Iterator[None]:
    """What every run needs, whichever device it trains on."""
    with ExitStack() as undo:
        if activation.owns_process:
            # Pool threads copy this flag when they start, and keep it: so it comes first, and
            # never in a caller's process. It has no getter, but Python's floats obey it too.
            undo.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
            torch.set_flush_denormal(True)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(activation.threads or usable_cores())
        if activation.deterministic:
            # Even with False, this call imports the compiler, which takes seconds.
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def cuda_settings(activation: gpurun.Activation) -> Iterator[None]:
    """TF32 and determinism in cuBLAS and cuDNN. Needs no card."""
    with ExitStack() as undo:

        def assign(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        cudnn = torch.backends.cudnn
        # cuDNN's two default to TF32, and their own value wins over the switch above them.
        for switch in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
            assign(switch, "fp32_precision", "tf32" if activation.precision == "tf32" else "ieee")
        if activation.deterministic:
            assign(cudnn, "deterministic", True)
            assign(cudnn, "benchmark", False)
            # Older torch refuses a deterministic matmul without this.
            if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
                undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        yield
