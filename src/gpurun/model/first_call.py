"""Calls a model on a few training rows before the first step, without training it."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.config.settings import Train
from gpurun.contract.errors import InputError
from gpurun.data.batches import all_tensors, is_list_of_dicts, sent, split_batch
from gpurun.data.kinds.split import Split
from gpurun.data.preprocessing import Preprocessor
from gpurun.devices.active import ActiveDevice
from gpurun.model.objective import Objective, Scored
from gpurun.model.state import untouched

_FEW_ROWS = 3


@dataclass(frozen=True)
class FirstRows:
    """The first training rows, as a batch that the model can be tried on."""

    split: Split
    count: int
    preprocessor: Preprocessor
    device: ActiveDevice

    def on_host(self, copies: int = 1) -> Any:
        """Returns a new batch, with each row so many times."""
        index = self.split.rows[: self.count].repeat(copies)
        return self.preprocessor.batch(self.split.take(index))

    def on_device(self, copies: int = 1) -> Any:
        return sent(self.on_host(copies), self.device)


def count_first_rows(settings: Train, objective: Objective) -> int:
    """Returns a few, or the batch size where the user's code may count on full batches."""
    if isinstance(settings.batch_size, int) and (settings.drop_last or objective.takes_state):
        return settings.batch_size
    return _FEW_ROWS


def try_batch(model: nn.Module, objective: Objective, data: Any) -> Scored:
    """Scores a batch in eval mode, so that nothing is learnt. Lazy layers get their shapes."""
    inputs, target = split_batch(data)
    if not objective.function and objective.task == "classification":
        # Labels are checked afterwards, by name; on a GPU a bad one would end the process.
        target.zero_()
    model.eval()
    try:
        with warnings.catch_warnings(), untouched(objective.module):
            warnings.filterwarnings("error", "Using a target size")
            return objective(model, data)
    except UserWarning as warning:
        raise InputError(f"train.loss would broadcast: {warning}") from warning
    except Exception as error:
        error.add_note(_describe_failure(inputs, target, objective))
        raise
    finally:
        model.train()


def _describe_failure(inputs: Any, target: Any, objective: Objective) -> str:
    forms = [f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in all_tensors(inputs)]
    if inputs is None:
        return "the objective fails on a first call, whose batch is None:"
    text = "the model fails on a first batch of " + ", ".join(forms).replace("torch.", "")
    if is_list_of_dicts(target) and not objective.function:
        text += '. A detector needs train.loss = "model"'
    elif isinstance(inputs, tuple | Mapping) and not objective.function:
        text += ". All but its target goes to the model; a train.objective can choose"
    return f"{text}:"


def model_output(model: nn.Module, batch: Any) -> Any:
    """Returns what the model alone makes of a batch's inputs, in eval mode."""
    returned = []

    def keep(output: Any, target: Any) -> Tensor:
        returned.append(output)
        return torch.zeros(())

    try_batch(model, Objective(task="other", loss=keep), batch)
    return returned[0]
