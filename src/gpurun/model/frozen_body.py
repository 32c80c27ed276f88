"""Runs a frozen body once for each row, and keeps what it hands to the head."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpurun.data.batches import Features, forward, split_batch
from gpurun.data.kinds.split import Split
from gpurun.model.precision import Autocast
from gpurun.model.state import evaluating

Pass = Callable[[], Iterable[Any]]
"""Gives all of a split's batches, in order."""
_SETTING_TYPES = (bool, int, float, str)


class _Cached(NamedTuple):
    """A whole split's features and targets."""

    positions: Tensor
    """For each row's number in the data set, where it is in the other two."""
    features: Tensor
    targets: Tensor


class _Reached(Exception):
    """Ends the model's call where the head would begin."""


def head_inputs(model: nn.Module, head: nn.Module, inputs: Any) -> tuple[Any, ...]:
    """Runs the model up to its head, and returns what that would get. Empty if it is not called."""
    found: list[Any] = []

    def intercept(module: nn.Module, arguments: tuple[Any, ...], named: Mapping[str, Any]) -> None:
        found.extend([*arguments, *named.items()])
        raise _Reached

    hook = head.register_forward_pre_hook(intercept, prepend=True, with_kwargs=True)
    with hook, torch.no_grad(), suppress(_Reached):
        forward(model, inputs)
    return tuple(found)


class FrozenBody:
    """Serves batches of cached features.

    Once the body has changed in any way, its features are dropped for good.
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module,
        splits: Iterable[Split],
        mixed: Autocast | None,
        has_writers: bool,
    ) -> None:
        """Starts with no features kept.

        `has_writers` says that a callback may write to the weights.
        """
        self._model = model
        self._head = head
        self._splits = set(splits)
        self._mixed = mixed
        self._has_writers = has_writers
        in_head = set(head.modules())
        self._layers = [layer for layer in model.modules() if layer not in in_head]
        self._settings = self._read_settings()
        self._modes = self._read_modes()
        self._cache: dict[Split, _Cached] = {}
        self._copies: list[Tensor] | None = None
        """Of the body's weights when the features were computed, if a callback may write."""
        self._is_dropped = False

    def serves(self, split: Split) -> bool:
        """Whether it can give this split's batches. Drops the features if the body has changed."""
        if not self._is_dropped and self._has_changed():
            self._is_dropped = True
            self.forget()
        return not self._is_dropped and split in self._splits

    def batch(self, split: Split, rows: Tensor, whole_pass: Pass) -> tuple[Features, Tensor]:
        """Returns the features and the targets of `rows`, which are entries of `split.rows`."""
        if split not in self._cache:
            self._cache[split] = self._compute(split, whole_pass)
        positions, features, targets = self._cache[split]
        index = positions.index_select(0, rows.to(positions.device))
        inputs = Features(features.index_select(0, index), self._head)
        return inputs, targets.index_select(0, index)

    def forget(self) -> None:
        """Frees the features. They are computed again when they are next needed."""
        self._cache = {}
        self._copies = None

    def _compute(self, split: Split, whole_pass: Pass) -> _Cached:
        """Runs the body on a whole split.

        It goes in the split's own order, since a row's last bits may depend on its batch.
        """
        if self._has_writers and self._copies is None:
            self._copies = [tensor.detach().clone() for tensor in self._weights()]
        features = []
        targets = []
        with evaluating(self._model), ExitStack() as stack:
            if self._mixed:
                stack.enter_context(self._mixed())
            for batch in whole_pass():
                inputs, target = split_batch(batch)
                # A copy, as a view such as a transformer's first token holds on to all the others.
                features.append(head_inputs(self._model, self._head, inputs)[0].clone())
                targets.append(target)
        positions = torch.zeros(int(split.rows.max()) + 1, dtype=torch.int64)
        positions[split.rows] = torch.arange(len(split))
        return _Cached(positions.to(features[0].device), torch.cat(features), torch.cat(targets))

    def _has_changed(self) -> bool:
        if self._read_settings() != self._settings:
            return True
        if self._model.training and self._read_modes() != self._modes:
            return True
        if self._copies is None:
            return False
        return not all(map(torch.equal, self._copies, self._weights()))

    def _weights(self) -> list[Tensor]:
        weights: list[Tensor] = []
        for layer in self._layers:
            weights += layer.parameters(recurse=False)
            weights += layer.buffers(recurse=False)
        return weights

    def _read_settings(self) -> list[Any]:
        """Returns, for each layer, which weights train, its hooks and its plain attributes."""
        settings = []
        for layer in self._layers:
            trains = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
            hooks = [*layer._forward_hooks, *layer._forward_pre_hooks]
            attributes = [
                value
                for name, value in vars(layer).items()
                if type(value) in _SETTING_TYPES and name != "training"
            ]
            settings.append((trains, hooks, attributes))
        return settings

    def _read_modes(self) -> list[bool]:
        return [layer.training for layer in self._layers]

    def state_dict(self) -> dict[str, bool]:
        return {"is_dropped": self._is_dropped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_dropped = state.get("is_dropped", False)
        if self._is_dropped:
            self.forget()
