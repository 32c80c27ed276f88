"""An objective's `rows`."""

import pytest

import gpurun
from support import experiment, run

SOURCE = """
import gpurun, torch

class Numbered(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return torch.tensor([float(row)]), torch.tensor([0.5])

def tensors():
    return gpurun.Data(train=(torch.arange(50.0)[:, None], torch.full((50, 1), 0.5)))

def objective(model, batch, rows):
    gap = (batch[0][:, 0] - rows).abs().max()
    return {"loss": model(batch[0] / 50).square().mean(), "gap": gap}

class Watch(gpurun.Callback):
    def on_evaluation(self, run):
        inputs = torch.cat([inputs for inputs, _ in run.batches("train")])
        run.log(apart=(inputs[:, 0] - run.row_numbers("train")).abs().max())
"""


@pytest.mark.parametrize("dataset", ["Numbered", "tensors"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_they_are_the_data_sets_own_in_training_and_in_scoring(here, dataset, accumulate):
    (here / "own.py").write_text(SOURCE)
    train = {"objective": "own.py:objective", "validation": 0.3, "accumulate": accumulate}
    document = experiment(dataset=f"own.py:{dataset}", train=train, callbacks=["own.py:Watch"])
    metrics = run(document).metrics
    assert [metrics[name] for name in ("train_gap", "validation_gap", "apart")] == [0, 0, 0]


def test_a_stream_has_none(here):
    (here / "own.py").write_text(
        f"{SOURCE}\nclass Stream(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n        return (Numbered()[row] for row in range(50))\n"
    )
    with pytest.raises(gpurun.InputError, match="have no numbers"):
        run(experiment(dataset="own.py:Stream", train={"objective": "own.py:objective"}))
