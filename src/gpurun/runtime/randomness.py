"""Randomness as a function of (seed, purpose, epoch), and the global generators' state."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpurun.contract.backend import Backend, Device
from gpurun.devices.active import ActiveDevice
from gpurun.process.ranks import Ranks


def derive(seed: int, purpose: str, index: int = 0) -> int:
    digest = hashlib.blake2b(f"{seed}/{purpose}/{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, purpose, index))


class _NoDevice(Backend):
    def devices(self) -> list[Device]:
        return [Device(id="cpu", name="")]


class Generators:
    """The ones that models and data sets draw from: torch's, the device's, Python's, NumPy's."""

    def __init__(self, device: ActiveDevice | None = None) -> None:
        """Without a device, the host's alone."""
        self._backend = device.backend if device else _NoDevice()
        self._device = device.device if device else self._backend.devices()[0]

    def seed(self, seed: int) -> None:
        # Not torch.manual_seed, which also reseeds devices that this run does not use.
        torch.default_generator.manual_seed(seed)
        self._backend.seed(self._device, seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        saved = self._raw_state()
        try:
            yield
        finally:
            self._set_raw_state(*saved)

    def state(self) -> dict[str, Tensor]:
        host, device, (_, words, gauss), (_, keys, position, has_gauss, cached) = self._raw_state()
        # float64 holds 32-bit words exactly.
        python = np.array([*words, np.nan if gauss is None else gauss], dtype=np.float64)
        state = {
            "torch": host,
            "python": torch.from_numpy(python),
            "numpy": torch.from_numpy(np.append(keys, [position, has_gauss, float(cached)])),
        }
        return state if device is None else state | {self._device_key: device}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        *words, gauss = state["python"].tolist()
        *keys, position, has_gauss, cached = state["numpy"].tolist()
        self._set_raw_state(
            state["torch"],
            state.get(self._device_key),
            (3, tuple(map(int, words)), None if np.isnan(gauss) else gauss),
            ("MT19937", np.array(keys, dtype=np.uint32), int(position), int(has_gauss), cached),
        )

    @property
    def _device_key(self) -> str:
        return f"device.{self._device.id.partition(':')[0]}"

    def _raw_state(self) -> tuple[Tensor, Tensor | None, Any, Any]:
        device = self._backend.generator_state(self._device)
        return torch.get_rng_state(), device, random.getstate(), np.random.get_state()

    def _set_raw_state(self, host: Tensor, device: Tensor | None, python: Any, numpy: Any) -> None:
        torch.set_rng_state(host)
        if device is not None:
            self._backend.set_generator_state(self._device, device)
        random.setstate(python)
        np.random.set_state(numpy)


_HOST = Generators()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For reading rows: what is drawn inside depends on the seed alone, and moves nothing."""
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
        with _HOST.preserved():
            _HOST._set_raw_state(*self._state)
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
        # A rank that the saved run did not have keeps its fresh seed.
        if own := state.get(str(self.ranks.rank)):
            self.generators.restore(own)
