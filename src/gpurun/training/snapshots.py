"""A Training's whole state, to and from tensors and JSON."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from gpurun.training.learner import prefixed, section
from gpurun.training.loop import Training
from gpurun.training.progress import Progress, diverged


def take(training: Training) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are the live ones. Every rank must call this at the same step."""
    training.ledger.settle(training.progress)
    parameters = list(training.learner.parameters.values())
    if parameters and not torch.nn.utils.get_total_norm(parameters, torch.inf).isfinite():
        raise diverged(f"the weights are no longer finite after step {training.progress.step}")
    tensors, values = training.learner.state()
    tensors |= prefixed("best", training.best_weights)
    for rank, state in enumerate(training.feed.ranks.gather(training.evaluate.generators.state())):
        tensors |= prefixed(f"random/{rank}", state)
    return tensors, values | {"progress": asdict(training.progress)}


def restore(training: Training, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
    training.ledger.settle(training.progress)
    training.learner.restore(tensors, values)
    training.best_weights = section("best", tensors)
    training.progress = Progress(**copy.deepcopy(values["progress"]))
    # A rank that the saved run did not have keeps its fresh seed.
    if state := section(f"random/{training.feed.ranks.rank}", tensors):
        training.evaluate.generators.restore(state)
