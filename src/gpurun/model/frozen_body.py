"""Runs a frozen body once for each row, and keeps what it hands to the head."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.data.batches import Features, forward, split_batch
from gpurun.data.kinds.split import Split
from gpurun.model.precision import Autocast
from gpurun.model.state import evaluating

Pass = Callable[[], Iterable[Any]]
"""Gives all of a split's batches, in order."""
_PLAIN = (bool, int, float, str)


class _Reached(Exception):
    """Ends the model's call where the head would begin."""


def head_inputs(model: nn.Module, head: nn.Module, inputs: Any) -> tuple[Any, ...]:
    """Empty if the model does not call the head."""
    found: list[Any] = []

    def intercept(module: nn.Module, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        found.extend([*arguments, *named.items()])
        raise _Reached

    hook = head.register_forward_pre_hook(intercept, prepend=True, with_kwargs=True)
    with hook, torch.no_grad(), suppress(_Reached):
        forward(model, inputs)
    return tuple(found)


class FrozenBody:
    """Once the body has changed in any way, its features are dropped for good."""

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module,
        splits: Iterable[Split],
        mixed: Autocast | None,
        has_writers: bool,
    ) -> None:
        """`has_writers` says that a callback may write to the weights."""
        self._model, self._head, self._splits = model, head, set(splits)
        self._mixed, self._has_writers = mixed, has_writers
        in_head = set(head.modules())
        self._layers = [layer for layer in model.modules() if layer not in in_head]
        self._settings, self._modes = self._read_settings(), self._read_modes()
        self._kept: dict[Split, tuple[Tensor, Tensor, Tensor]] = {}
        self._copies: list[Tensor] | None = None
        self._is_dropped = False

    def _tensors(self) -> list[Tensor]:
        return [t for m in self._layers for t in (*m.parameters(False), *m.buffers(False))]

    def serves(self, split: Split) -> bool:
        if not self._is_dropped and self._has_changed():
            self._is_dropped = True
            self.forget()
        return not self._is_dropped and split in self._splits

    def batch(self, split: Split, rows: Tensor, whole_pass: Pass) -> tuple[Features, Tensor]:
        """`rows` are entries of `split.rows`."""
        if split not in self._kept:
            self._kept[split] = self._compute(split, whole_pass)
        places, features, targets = self._kept[split]
        index = places.index_select(0, rows.to(places.device))
        return Features(features.index_select(0, index), self._head), targets.index_select(0, index)

    def forget(self) -> None:
        self._kept, self._copies = {}, None

    def _compute(self, split: Split, whole_pass: Pass) -> tuple[Tensor, Tensor, Tensor]:
        """In the split's own order, since a row's last bits may depend on its batch."""
        if self._has_writers and self._copies is None:
            self._copies = [tensor.detach().clone() for tensor in self._tensors()]
        features, targets = [], []
        with evaluating(self._model), self._mixed() if self._mixed else nullcontext():
            for inputs, target in map(split_batch, whole_pass()):
                # A copy, as a view such as a transformer's first token holds on to all the others.
                features.append(head_inputs(self._model, self._head, inputs)[0].clone())
                targets.append(target)
        places = torch.zeros(int(split.rows.max()) + 1, dtype=torch.int64)
        places[split.rows] = torch.arange(len(split))
        return places.to(features[0].device), torch.cat(features), torch.cat(targets)

    def _has_changed(self) -> bool:
        if self._read_settings() != self._settings:
            return True
        if self._model.training and self._read_modes() != self._modes:
            return True
        return self._copies is not None and not all(map(torch.equal, self._copies, self._tensors()))

    def _read_settings(self) -> list[Any]:
        return [
            (
                [parameter.requires_grad for parameter in layer.parameters(False)],
                [*layer._forward_hooks, *layer._forward_pre_hooks],
                [v for k, v in vars(layer).items() if type(v) in _PLAIN and k != "training"],
            )
            for layer in self._layers
        ]

    def _read_modes(self) -> list[bool]:
        return [layer.training for layer in self._layers]

    def state_dict(self) -> dict[str, bool]:
        return {"is_dropped": self._is_dropped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_dropped = state.get("is_dropped", False)
        if self._is_dropped:
            self.forget()
