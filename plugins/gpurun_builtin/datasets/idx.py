"""The user's own IDX files."""

from pathlib import Path

import numpy as np

import gpurun
from gpurun_builtin.datasets import arrays, idx_format
from gpurun_builtin.datasets.options import IdxOptions


def build(options: IdxOptions, context: gpurun.Context) -> gpurun.Data:
    if (options.test_inputs is None) != (options.test_targets is None):
        raise gpurun.InputError(
            "Set both dataset.test_inputs and dataset.test_targets, or neither."
        )
    splits = {"train": (_load(options.train_inputs), _load(options.train_targets))}
    if options.test_inputs and options.test_targets:
        splits["test"] = (_load(options.test_inputs), _load(options.test_targets))
    return arrays.to_data(splits, options, context)


def _load(path: Path) -> arrays.Named:
    header, content = idx_format.load(path)
    values = np.frombuffer(content, header.dtype, offset=header.offset)
    return str(path), values.reshape(header.shape)
