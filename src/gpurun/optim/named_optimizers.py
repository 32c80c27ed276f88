"""A run's optimizers by name: [optimizer], and one for each submodule under [optimizers]."""

from collections.abc import Mapping

from torch import Tensor

from gpurun.optim.optimizers import Named, Optimizer

DEFAULT = "default"


class Optimizers:
    def __init__(self, by_name: Mapping[str, Optimizer], owners: Mapping[str, str]) -> None:
        """`owners` gives each parameter's optimizer, for the frozen ones too."""
        self.by_name, self.owners = by_name, owners
        self.first = next(iter(by_name.values()))
        self.scheduled = [each for each in by_name.values() if each.schedule]

    @property
    def checkpointed(self) -> dict[str, Optimizer]:
        every = self.by_name.items()
        return {"optimizer" if name == DEFAULT else f"optimizer.{name}": o for name, o in every}

    @property
    def rates(self) -> dict[str, float | None]:
        """Of the step that was just taken."""
        named = {f"lr_{name}": o.last_lr for name, o in self.by_name.items() if name != DEFAULT}
        return {"lr": self.first.last_lr, **named}

    def share_of(self, owner: str, tensors: Named) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if self.owners[name] == owner}

    def step(self, gradients: Named, skip: Tensor | None) -> None:
        if len(self.by_name) == 1:
            self.first.step(gradients, skip)
            return
        for name, optimizer in self.by_name.items():
            if own := self.share_of(name, gradients):
                optimizer.step(own, skip)

    def adopt(self, added: Named, trained: Named) -> None:
        """`trained` has the `added` parameters already, in the model's order."""
        for name in dict.fromkeys(self.owners[each] for each in added):
            optimizer = self.by_name[name]
            optimizer.parameters.clear()
            optimizer.parameters |= self.share_of(name, trained)
            optimizer.adopt(self.share_of(name, added))
