"""The work that speed.py gives to gpurun and to each peer."""

import itertools
from typing import NamedTuple


class Workload(NamedTuple):
    experiment: str
    settings: tuple[str, ...]
    data: str | None
    """torchvision's name for it; None for XOR."""
    widths: tuple[int, ...]
    """Empty for the CNN."""
    optimizer: str
    lr: float
    batch: int
    shuffle: bool
    epochs: int
    evaluate_every: int = 1

    def operations(self, epochs):
        """In the matrix products of training. The first layer needs no gradient for its input."""
        products = [a * b for a, b in itertools.pairwise(self.widths)]
        products = products or [28 * 28 * 9 * 32, 14 * 14 * 9 * 32 * 64, 3136 * 128, 1280]
        return 2 * (3 * sum(products) - products[0]) * (60_000 if self.data else 4) * epochs


def _xor(hidden):
    widths = (2, *[hidden] * 4, 1)
    return Workload(
        "xor", (f"model.hidden={hidden}",), None, widths, "SGD", 0.1, 4, False, 1000, 100
    )


WORKLOADS = {
    "mnist": Workload("mnist", (), "MNIST", (784, 500, 10), "Adam", 1e-3, 100, True, 5),
    "fashion-mnist": Workload(
        "fashion-mnist", (), "FashionMNIST", (784, 512, 512, 10), "SGD", 1e-3, 64, False, 10
    ),
    "xor": _xor(1024),
    "xor-64": _xor(64),
    "cnn": Workload("mnist", ("model=cnn",), "MNIST", (), "Adam", 1e-3, 100, True, 1),
}
