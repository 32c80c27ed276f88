"""Holds a run's optimizers by name: [optimizer], and one for each submodule under [optimizers]."""

from collections.abc import Mapping

from torch import Tensor

from gpurun.optim.optimizers import Named, Optimizer

DEFAULT = "default"
"""The name of the one under [optimizer]."""


class Optimizers:
    """Steps each optimizer with the gradients of its own parameters."""

    def __init__(
        self, by_name: Mapping[str, Optimizer], name_by_parameter: Mapping[str, str]
    ) -> None:
        self.by_name = by_name
        self.name_by_parameter = name_by_parameter
        """The name of each parameter's optimizer, for the frozen ones too."""
        self.first = next(iter(by_name.values()))
        self.scheduled = [optimizer for optimizer in by_name.values() if optimizer.schedule]

    @property
    def checkpointed(self) -> dict[str, Optimizer]:
        """The optimizers by their names in a checkpoint."""
        by_key = {}
        for name, optimizer in self.by_name.items():
            if name == DEFAULT:
                by_key["optimizer"] = optimizer
            else:
                by_key[f"optimizer.{name}"] = optimizer
        return by_key

    @property
    def rates(self) -> dict[str, float | None]:
        """The learning rates of the step that was just taken, by their names in the log."""
        rates: dict[str, float | None] = {"lr": self.first.last_lr}
        for name, optimizer in self.by_name.items():
            if name != DEFAULT:
                rates[f"lr_{name}"] = optimizer.last_lr
        return rates

    def step(self, gradients: Named, skip: Tensor | None) -> None:
        if len(self.by_name) == 1:
            self.first.step(gradients, skip)
            return
        for name, optimizer in self.by_name.items():
            share = self._share_of(name, gradients)
            if share:
                optimizer.step(share, skip)

    def adopt(self, *, added: Named, trained: Named) -> None:
        """Hands each unfrozen parameter to its optimizer.

        `trained` has the `added` parameters already, in the model's order.
        """
        for name in dict.fromkeys(self.name_by_parameter[parameter] for parameter in added):
            optimizer = self.by_name[name]
            optimizer.parameters.clear()
            optimizer.parameters |= self._share_of(name, trained)
            optimizer.adopt(self._share_of(name, added))

    def _share_of(self, optimizer_name: str, tensors: Named) -> dict[str, Tensor]:
        """Returns those of the tensors that belong to this optimizer's parameters."""
        return {
            name: tensor
            for name, tensor in tensors.items()
            if self.name_by_parameter[name] == optimizer_name
        }
