import itertools

import pytest
import torch

import gpurun

ROWS = torch.tensor(list(itertools.product((0.0, 1.0), repeat=3)))


def firing(model, rows=ROWS):
    return [f"{index:03b}" for index in model(rows).flatten().nonzero().flatten().tolist()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_011_is_exactly_on_the_threshold(build, dtype):
    assert firing(build("threshold-net", (3,)), ROWS.to(dtype)) == ["001", "011", "101"]
    assert firing(build("threshold-net", (3,), threshold=0.500001)) == ["001", "101"]


def test_a_sum_that_reaches_the_threshold_on_paper_fires(build):
    options = {"hidden_weights": [[0.7, 0.1, 0]], "output_weights": [1], "threshold": 0.8}
    assert firing(build("threshold-net", (3,), **options)) == ["110", "111"]


@pytest.mark.parametrize(
    ("shape", "options", "key"),
    [((2,), {}, "hidden_weights"), ((3,), {"output_weights": [1]}, "output_weights")],
)
def test_weights_must_fit(build, shape, options, key):
    with pytest.raises(gpurun.InputError, match=key):
        build("threshold-net", shape, **options)
