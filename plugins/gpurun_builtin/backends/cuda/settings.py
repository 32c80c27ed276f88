import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

import gpurun


@contextmanager
def cuda_settings(activation: gpurun.Activation) -> Iterator[None]:
    """TF32 and determinism in cuBLAS and cuDNN, put back on exit. Needs no card."""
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
