"""Data sets that list every possible input, so the test rows are the training rows."""

import itertools

import torch

import gpurun


def build_xor(options: gpurun.Options, context: gpurun.Context) -> gpurun.Data:
    return _truth_table(2, true_rows={(0, 1), (1, 0)})


def build_preferences(options: gpurun.Options, context: gpurun.Context) -> gpurun.Data:
    return _truth_table(3, true_rows={(0, 0, 1), (0, 1, 1), (1, 0, 1)})


def _truth_table(width: int, true_rows: set[tuple[int, ...]]) -> gpurun.Data:
    rows = list(itertools.product((0, 1), repeat=width))
    split = (
        torch.tensor(rows, dtype=torch.float32),
        torch.tensor([[row in true_rows] for row in rows], dtype=torch.float32),
    )
    return gpurun.Data(train=split, test=split, task="binary", state={"shape": [width]})
