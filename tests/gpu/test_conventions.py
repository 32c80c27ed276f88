"""On a real card: batches that are objects, a detector, LoRA and a job with no data."""

import pytest
import torch

from support import EXPERIMENTS, experiment, run, weights
from toy_conventions import part

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("collate", ["Moving", "frozen"])
def test_objects_train_as_on_the_cpu(collate):
    document = experiment(model=part("OfObjects"), dataset=part("objects", collate=collate))
    on_card = run(document, **{"device.name": "cuda"})
    torch.testing.assert_close(weights(on_card.path), weights(run(document).path))


@pytest.mark.parametrize(
    ("name", "metric"),
    [("graphs", "test_accuracy"), ("detector", "test_ap"), ("lora", "test_accuracy")],
)
def test_an_example_learns(name, metric):
    result = run(EXPERIMENTS / "examples" / f"{name}.toml", **{"device.name": "cuda"})
    assert result.device["backend"] == "cuda" and result.metrics[metric] > 0.85


def test_a_job_without_data_learns():
    result = run(EXPERIMENTS / "examples" / "pinn.toml", **{"device.name": "cuda"})
    assert result.device["backend"] == "cuda" and result.metrics["error"] < 0.01
