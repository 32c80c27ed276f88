"""Writes the tensors that do not train once, in a file that the run's checkpoints refer to.

A checkpoint names such a tensor by its digest, so one that changes after all is saved as usual. A
finished run needs no such file, since its final weights hold the same tensors.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from gpurun.contract.errors import InputError
from gpurun.store import saving, tensor_format, tensors
from gpurun.store.folder import BUFFERS, FROZEN_WEIGHTS, WEIGHTS

_HOLDERS = (FROZEN_WEIGHTS, WEIGHTS, BUFFERS)
# For less, a checkpoint that is whole by itself is worth more.
_FEWEST_BYTES = 1 << 20


def _digest(tensor: Tensor) -> str:
    return tensors.sha256({"": tensor})


def set_apart(
    folder: Path, saved: Mapping[str, Tensor], untrained: Collection[Tensor]
) -> dict[str, str]:
    """Returns the digests of those tensors of a checkpoint that the file holds, by their names.

    If there is no file yet, it is made of `untrained`.
    """
    path = folder / FROZEN_WEIGHTS
    shapes = tensor_format.shapes(path)
    if not shapes and sum(tensor.nbytes for tensor in untrained) >= _FEWEST_BYTES:
        by_digest = {_digest(tensor): tensor for tensor in untrained}
        tensors.save(path, by_digest)
        shapes = {digest: tuple(tensor.shape) for digest, tensor in by_digest.items()}
    held_shapes = set(shapes.values())
    digests = {name: _digest(each) for name, each in saved.items() if each.shape in held_shapes}
    return {name: digest for name, digest in digests.items() if digest in shapes}


def fetch(checkpoint: Path, digests: Mapping[str, str]) -> dict[str, Tensor]:
    """Returns the tensors that a checkpoint refers to, from the files beside it."""
    found: dict[str, Tensor] = {}
    for name in _HOLDERS:
        path = checkpoint.with_name(name)
        if not path.exists() or len(found) == len(digests):
            continue
        held = tensors.load(path).tensors
        if name != FROZEN_WEIGHTS:
            held = {_digest(tensor): tensor for tensor in held.values()}
        # Each gets its own copy, since whoever restores one may write to it.
        found |= {key: held[digest].clone() for key, digest in digests.items() if digest in held}
    if len(found) < len(digests):
        raise InputError(
            f"{checkpoint} lacks its frozen weights, which {FROZEN_WEIGHTS} or {WEIGHTS} held "
            "beside it"
        )
    return found


def drop_if_among(folder: Path, digests: Collection[str], final: Iterable[Tensor]) -> None:
    """Removes the file, if the final weights hold every tensor that the checkpoint refers to."""
    path = folder / FROZEN_WEIGHTS
    if path.exists() and set(digests) <= set(map(_digest, final)):
        saving.remove(path)
