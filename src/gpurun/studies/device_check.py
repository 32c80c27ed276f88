"""For `gpurun doctor`: checks a few real steps on each device against a plain loop on the CPU."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from gpurun.contract.backend import Finding
from gpurun.contract.errors import Error, RunError
from gpurun.devices.selection import DeviceCandidate, list_candidates
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runtime.runtime import open_runtime
from gpurun.training.build import build
from gpurun.training.loop import fit

# Enough to get past the graph engine's warm-up and checks.
_STEPS = 8
_BATCH = 16
_CLASSES = 4
# Of how far the weights moved. fp32's rounding stays a hundred times below it.
_TOLERANCE = 0.01


def rows() -> tuple[Tensor, Tensor]:
    """Returns small random images, with labels that can be learnt from them."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(_STEPS * _BATCH, 3, 8, 8, generator=generator)
    return images, images[:, 0, 0, :_CLASSES].argmax(1)


# Smooth layers only: at a ReLU or a max, one rounding can change a whole gradient.
def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.Tanh(), nn.Linear(32, _CLASSES))


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(8, 8, 3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32, _CLASSES),
    )


_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "mlp": ("Adam", {"lr": 0.01, "eps": 1e-4}),
    "cnn": ("SGD", {"lr": 0.05, "momentum": 0.9}),
}


def check_training(context: RunContext) -> list[Finding]:
    """Trains two small models on each usable device, and says whether it computes rightly."""
    return [
        _finding(candidate, context)
        for candidate in list_candidates(context.registry)
        if candidate.device.available
    ]


def _finding(candidate: DeviceCandidate, context: RunContext) -> Finding:
    device = candidate.device.id
    fix = f"Do not trust results from {device} until this passes. Update torch and the driver."
    try:
        with explaining(RunError):
            gaps = {model: _gap(model, device, context) for model in _OPTIMIZERS}
    except Error as error:
        detail = f"{device} cannot train a small model: {error}"
        return Finding(check="training", status="problem", detail=detail, fix=fix)
    for model, gap in gaps.items():
        if not gap <= _TOLERANCE:
            detail = f"{device} computes wrongly: a small {model.upper()} ends {gap:.1%} off course"
            return Finding(check="training", status="problem", detail=detail, fix=fix)
    detail = (
        f"{device} trains an MLP and a CNN as the CPU does in fp64, to {max(gaps.values()):.0e}"
    )
    return Finding(check="training", status="ok", detail=detail)


def _gap(name: str, device: str, context: RunContext) -> float:
    """Returns how far the weights end from the plain loop's, as a share of how far those moved."""
    optimizer, options = _OPTIMIZERS[name]
    document = {
        "model": f"{__name__}:{name}",
        "dataset": f"{__name__}:rows",
        "device": device,
        "optimizer": {"name": optimizer.lower(), **options},
        "train": {"epochs": 1, "batch_size": _BATCH, "shuffle": False, "loss": "cross-entropy"},
    }
    experiment = resolve(open_source(document), context.registry)
    with open_runtime(experiment, context) as runtime:
        training = build(experiment, runtime)
        model = training.learner.model
        reference = copy.deepcopy(model).cpu().double()
        start = _flat(reference)
        for _ in fit(training):
            pass
        plain_optimizer = getattr(torch.optim, optimizer)(reference.parameters(), **options)
        _train_plainly(reference, plain_optimizer)
        end = _flat(reference)
        return float((_flat(model) - end).norm() / (end - start).norm())


def _train_plainly(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    images, labels = rows()
    for inputs, target in zip(images.double().split(_BATCH), labels.split(_BATCH), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()


def _flat(model: nn.Module) -> Tensor:
    """Returns the model's weights and statistics as one vector."""
    tensors = [each for each in model.state_dict().values() if each.is_floating_point()]
    return torch.cat([tensor.cpu().double().flatten() for tensor in tensors])
