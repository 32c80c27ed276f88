"""torch's global switches for cuBLAS and cuDNN: TF32 and determinism."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import gpurun


@contextmanager
def cuda_settings(activation: gpurun.Activation) -> Iterator[None]:
    """Sets TF32 and determinism for a run, and restores them on exit. Needs no card."""
    with ExitStack() as undo:
        _set_tf32(undo, allowed=activation.precision == "tf32")
        if activation.deterministic:
            _set_deterministic(undo)
        yield


def _set_deterministic(undo: ExitStack) -> None:
    _assign(undo, torch.backends.cudnn, "deterministic", True)
    _assign(undo, torch.backends.cudnn, "benchmark", False)
    # Older torch refuses a deterministic matmul without this.
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def _set_tf32(undo: ExitStack, *, allowed: bool) -> None:
    """Sets both of torch's kinds of switch, `fp32_precision` and the legacy `allow_tf32`.

    torch's compiler reads both kinds, and reading a legacy one raises where they disagree.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    # A switch at "none" reads as the one above it, so those are cleared from the top down.
    for switch in (backends, cudnn):
        _assign(undo, switch, "fp32_precision", "none")
    # The legacy matmul precision spans oneDNN too. With these off, any value of it can be read.
    for switch in (*operations, backends.mkldnn.matmul):
        _assign(undo, switch, "fp32_precision", "ieee")
    with _without_legacy_warning():
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, cudnn, "allow_tf32", _legacy_cudnn_tf32())
        backends.cuda.matmul.allow_tf32 = allowed
        cudnn.allow_tf32 = allowed
    precision = "ieee"
    if allowed:
        precision = "tf32"
    for switch in (cudnn, *operations):
        switch.fp32_precision = precision


def _legacy_cudnn_tf32() -> bool:
    """Reads `cudnn.allow_tf32` while the newer switches are off.

    If it is True, it then disagrees with them, and reading it raises.
    """
    try:
        return bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:
        return True


@contextmanager
def _without_legacy_warning() -> Iterator[None]:
    """Hides torch 2.9's advice against the legacy switches, which it gives once a process."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")
        yield


def _assign(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Sets an attribute, and has `undo` restore it."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
