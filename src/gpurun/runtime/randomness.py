"""Randomness as a function of (seed, purpose, epoch), and the global generators' state."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpurun.contract.backend import Backend, Device
from gpurun.devices.active import ActiveDevice
from gpurun.process.ranks import Ranks


def derive(seed: int, purpose: str, index: int = 0) -> int:
    """Returns a 63-bit seed for one use, which depends on these three arguments alone."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """Returns a new generator on the CPU, with the seed that `derive` gives."""
    return torch.Generator().manual_seed(derive(seed, purpose, index))


class _RawState(NamedTuple):
    """The global generators' states, each in its library's own form."""

    host: Tensor
    device: Tensor | None
    python: Any
    numpy: Any


class _NoDevice(Backend):
    """A backend that has no generator of its own."""

    def devices(self) -> list[Device]:
        return [Device(id="cpu", name="")]


class Generators:
    """The generators that models and data draw from: torch's, the device's, Python's, NumPy's."""

    def __init__(self, device: ActiveDevice | None = None) -> None:
        """Covers only the host's generators if no device is given."""
        if device:
            self._backend = device.backend
            self._device = device.device
        else:
            self._backend = _NoDevice()
            self._device = self._backend.devices()[0]

    def seed(self, seed: int) -> None:
        # Not torch.manual_seed, which also reseeds devices that this run does not use.
        torch.default_generator.manual_seed(seed)
        self._backend.seed(self._device, seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts the generators back as they were when the block ends."""
        saved = self._raw_state()
        try:
            yield
        finally:
            self._set_raw_state(saved)

    def position(self) -> object:
        """Returns a value that differs from this one once any generator has drawn."""
        raw = self._raw_state()
        tensors = [each.numpy().tobytes() for each in (raw.host, raw.device) if each is not None]
        _, numpy_keys, *numpy_rest = raw.numpy
        return tensors, raw.python, numpy_keys.tobytes(), numpy_rest

    def state(self) -> dict[str, Tensor]:
        """Returns the generators' states as tensors, for a checkpoint."""
        raw = self._raw_state()
        state = {
            "torch": raw.host,
            "python": _pack_python_state(raw.python),
            "numpy": _pack_numpy_state(raw.numpy),
        }
        if raw.device is not None:
            state[self._device_key] = raw.device
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Undoes `state`. The state of another kind of device is ignored."""
        raw = _RawState(
            host=state["torch"],
            device=state.get(self._device_key),
            python=_unpack_python_state(state["python"]),
            numpy=_unpack_numpy_state(state["numpy"]),
        )
        self._set_raw_state(raw)

    @property
    def _device_key(self) -> str:
        return f"device.{self._device.id.partition(':')[0]}"

    def _raw_state(self) -> _RawState:
        return _RawState(
            device=self._backend.generator_state(self._device),
            host=torch.get_rng_state(),
            python=random.getstate(),
            numpy=np.random.get_state(),
        )

    def _set_raw_state(self, raw: _RawState) -> None:
        torch.set_rng_state(raw.host)
        if raw.device is not None:
            self._backend.set_generator_state(self._device, raw.device)
        random.setstate(raw.python)
        np.random.set_state(raw.numpy)


def _pack_python_state(state: Any) -> Tensor:
    """Returns the 32-bit words, which float64 holds exactly, and the spare Gaussian or NaN."""
    _, words, gaussian = state
    if gaussian is None:
        gaussian = np.nan
    return torch.from_numpy(np.array([*words, gaussian], dtype=np.float64))


def _unpack_python_state(packed: Tensor) -> Any:
    *words, gaussian = packed.tolist()
    if np.isnan(gaussian):
        gaussian = None
    version = 3
    return version, tuple(map(int, words)), gaussian


def _pack_numpy_state(state: Any) -> Tensor:
    _, keys, position, has_gaussian, gaussian = state
    return torch.from_numpy(np.append(keys, [position, has_gaussian, float(gaussian)]))


def _unpack_numpy_state(packed: Tensor) -> Any:
    *keys, position, has_gaussian, gaussian = packed.tolist()
    return "MT19937", np.array(keys, dtype=np.uint32), int(position), int(has_gaussian), gaussian


_HOST = Generators()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the host's generators for the block, and puts them back afterwards.

    It is for reading rows: what is drawn inside depends on the seed alone, and moves nothing.
    """
    with _HOST.preserved():
        _HOST.seed(seed)
        yield


class OwnDraws:
    """Gives a stream the host's generators for itself, in a state that lasts from call to call."""

    def __init__(self, seed: int) -> None:
        with seeded(seed):
            self._state = _HOST._raw_state()

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Swaps the stream's state into the host's generators for the block."""
        with _HOST.preserved():
            _HOST._set_raw_state(self._state)
            yield
            self._state = _HOST._raw_state()

    def state_dict(self) -> dict[str, Tensor]:
        with self.drawing():
            return _HOST.state()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        with self.drawing():
            _HOST.restore(state)


@dataclass(frozen=True)
class RandomState:
    """Every rank's generators, for a checkpoint."""

    generators: Generators
    ranks: Ranks

    def state_dict(self) -> dict[str, Any]:
        by_rank = self.ranks.gather(self.generators.state())
        return {str(rank): state for rank, state in enumerate(by_rank)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get(str(self.ranks.rank))
        # A rank that the saved run did not have keeps its fresh seed.
        if saved:
            self.generators.restore(saved)
