"""Data sets that list every possible input, so the test rows are the training rows."""

import itertools

import torch

import gpurun
from gpurun_builtin.common.reading import Reading


def build_xor(options: gpurun.Options, context: gpurun.Context) -> gpurun.Data:
    return _truth_table(2, true_rows={(0, 1), (1, 0)})


def build_preferences(options: gpurun.Options, context: gpurun.Context) -> gpurun.Data:
    return _truth_table(3, true_rows={(0, 0, 1), (0, 1, 1), (1, 0, 1)})


def _truth_table(width: int, true_rows: set[tuple[int, ...]]) -> gpurun.Data:
    """Lists every row of `width` bits, with the target 1 for those in `true_rows`."""
    rows = list(itertools.product((0, 1), repeat=width))
    inputs = torch.tensor(rows, dtype=torch.float32)
    targets = torch.tensor([[row in true_rows] for row in rows], dtype=torch.float32)
    split = (inputs, targets)
    state = {"shape": [width], "reading": Reading().as_json()}
    return gpurun.Data(train=split, test=split, task="binary", state=state)
