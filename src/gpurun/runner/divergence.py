"""Says which rows a run diverged on, and which of their values is not finite."""

from contextlib import suppress

import torch
from torch import Tensor

from gpurun.data.batches import all_tensors, split_batch
from gpurun.data.kinds.split import Split
from gpurun.optim.progress import Diverged
from gpurun.runner.summaries import given_split
from gpurun.training.training import Training

_ROWS_NAMED = 8
_ROWS_READ_AT_ONCE = 256


def with_rows(error: Diverged, training: Training) -> Diverged:
    """Returns the error with the rows of its step, and with a bad value in place of its advice."""
    source = training.batch_source
    step_rows = None
    bad_value = None
    # The user's Dataset is read again, and may fail in any way.
    with suppress(Exception):
        if error.step:
            step_rows = source.row_numbers(error.step - 1)
            # An infinite input may leave its own loss finite, and spoil the next step's weights.
            rows_before = source.row_numbers(max(0, error.step - 2))
            if step_rows is not None and rows_before is not None:
                bad_value = _find(training, source.split, torch.cat([step_rows, rows_before]))
        elif training.splits[error.split].has_row_numbers:
            split = training.splits[error.split]
            bad_value = _find(training, split, split.rows)
    if bad_value:
        name = given_split(training, error.split)
        error = Diverged(f"{error.finding}: in the {name} data, {bad_value}. Mend or remove it.")
    if step_rows is not None:
        error.add_line(f"That step's rows, counted from 0: {_listed(step_rows)}.")
    return error


def _find(training: Training, split: Split, rows: Tensor) -> str | None:
    """Describes the first of these rows that is not finite."""
    for chunk in rows.split(_ROWS_READ_AT_ONCE):
        if not _bad_value(training, split, chunk):
            continue
        for row in chunk.split(1):
            bad_value = _bad_value(training, split, row)
            if bad_value:
                return f"row {int(row)} has {bad_value}"
    return None


def _bad_value(training: Training, split: Split, rows: Tensor) -> str | None:
    """Describes the first value of these rows that is not finite, before any scaling."""
    inputs, target = split_batch(split.take(rows.to(split.device)))
    # A table's empty cells are NaN until they are filled.
    fills_nan = training.setup.preprocess.fill is not None
    for part, tensors in (("input", all_tensors(inputs)), ("target", all_tensors(target))):
        for values in map(torch.flatten, tensors):
            is_bad = values.isinf() if fills_nan and part == "input" else ~values.isfinite()
            if is_bad.any():
                position = int(is_bad.nonzero()[0])
                return f"{values[position].item()} at position {position} of its {part}"
    return None


def _listed(rows: Tensor) -> str:
    text = ", ".join(map(str, rows[:_ROWS_NAMED].tolist()))
    if len(rows) > _ROWS_NAMED:
        text += f" and {len(rows) - _ROWS_NAMED:,} more"
    return text
