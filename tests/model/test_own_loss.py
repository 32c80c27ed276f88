"""Losses that gpurun did not write: the model's own, and torch's."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset

import gpurun
from support import assert_resumes_exactly, assert_weights_are, run

DRAWS = torch.Generator().manual_seed(0)
TOKENS = torch.randint(6, (24, 9), generator=DRAWS)
LABELS = TOKENS.masked_fill(torch.rand(24, 9, generator=DRAWS) < torch.rand(24, 1), -100)


class Tagger(nn.Module):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift
        self.table = nn.Embedding(6, 6).double()

    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return {"logits": logits}
        scored = logits[:, : logits.shape[1] - self.shift].transpose(1, 2)
        return {"loss": F.cross_entropy(scored, labels[:, self.shift :]), "logits": logits}


def job(model, **train):
    rows = StackDataset(input_ids=TOKENS, labels=LABELS)
    train = {"epochs": 2, "shuffle": False, "precision": "fp64", "metrics": ["perplexity"], **train}
    optimizer = {"name": "sgd", "lr": 1.0}
    return {"model": model, "dataset": (rows, rows), "optimizer": optimizer, "train": train}


def plainly_trained(model, loss_of):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("batch_size", "accumulate"), [(24, 1), (1, 24), (5, 5)])
def test_a_models_own_loss_trains_and_the_metrics_follow_its_shift(shift, batch_size, accumulate):
    model = Tagger(shift)
    plain = plainly_trained(model, lambda net: net(TOKENS, LABELS)["loss"])
    result = run(job(model, batch_size=batch_size, accumulate=accumulate))
    assert result.record["experiment"]["train"]["loss"] == {"name": "model"}
    assert_weights_are(result, plain)
    loss = plain(TOKENS, LABELS)["loss"].item()
    said = plain(TOKENS)["logits"].argmax(2)[:, : 9 - shift]
    labels = LABELS[:, shift:]
    assert result.metrics["test_loss"] == pytest.approx(loss)
    assert result.metrics["test_perplexity"] == pytest.approx(math.exp(loss))
    accuracy = (said == labels)[labels >= 0].double().mean().item()
    assert result.metrics["test_accuracy"] == pytest.approx(accuracy)


def test_a_named_loss_takes_its_place():
    loss = {"name": "cross-entropy", "ignore_index": -100}
    model = Tagger(1)
    plain = plainly_trained(model, lambda net: F.cross_entropy(net(TOKENS)["logits"].mT, LABELS))
    result = run(job(model, batch_size=24, loss=loss))
    assert_weights_are(result, plain)
    assert "may learn to copy its input" in " ".join(result.record["notes"])


def test_a_causal_model_from_transformers_cannot_learn_random_tokens(here):
    pytest.importorskip("transformers")
    (here / "lm.py").write_text(
        "import torch\n"
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "def net():\n"
        "    sizes = dict(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2)\n"
        "    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))\n"
        "def data():\n"
        "    ids = torch.randint(20, (200, 8))\n"
        "    return torch.utils.data.StackDataset(input_ids=ids, labels=ids)\n"
    )
    train = {"epochs": 3, "validation": 0.25, "metrics": ["perplexity"]}
    document = {"model": "lm.py:net", "dataset": "lm.py:data", "optimizer": {"lr": 0.02}}
    metrics = assert_resumes_exactly(document | {"train": train}, [4]).metrics
    assert 19 < metrics["validation_perplexity"] < 25 and metrics["validation_accuracy"] < 0.1


class TwoLosses(nn.Linear):
    def forward(self, x, y):
        output = super().forward(x)
        return {"fit": F.mse_loss(output, y), "size": output.square().mean()}


def test_a_dict_of_losses_is_added_up():
    x = torch.randn(20, 3, dtype=torch.float64)
    model = TwoLosses(3, 1).double()
    plain = plainly_trained(model, lambda net: sum(net(x, x[:, :1]).values()))
    document = job(model, loss="model", metrics=[]) | {"dataset": (x, x[:, :1])}
    assert_weights_are(run(document), plain)
    with pytest.raises(gpurun.InputError, match="returns a Tensor with no loss"):
        run(document | {"model": nn.Bilinear(3, 1, 1).double()})


def test_a_training_step_gets_the_two_lines_that_use_it(here):
    class Module(nn.Linear):
        def training_step(self, batch, index):
            return (self(batch[0]) - 7).square().mean()

    document = {"model": Module(1, 1), "dataset": (torch.ones(8, 1), torch.full((8, 1), -3.0))}
    with pytest.raises(gpurun.InputError) as refusal:
        run(document | {"train": {}})
    _, function, key, _ = str(refusal.value).splitlines()
    (here / "steps.py").write_text(function.strip())
    train = {"epochs": 200, "objective": key.split('"')[1]}
    run(document | {"train": train, "optimizer": {"lr": 0.1}})
    assert document["model"](torch.ones(1)).item() == pytest.approx(7, abs=0.01)


WEIGHT = torch.tensor([1.0, 9, 2, 0.1, 1, 4], dtype=torch.float64)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1),
        nn.NLLLoss(WEIGHT),
        "torch.nn.functional:cross_entropy",
    ],
)
@pytest.mark.parametrize(("batch_size", "accumulate"), [(1, 24), (5, 5)])
def test_torchs_losses_average_over_labels_at_any_batch_size(loss, batch_size, accumulate):
    labels = LABELS.clone()
    labels[:, 0] = TOKENS[:, 0]
    function = F.cross_entropy if isinstance(loss, str) else loss
    model = nn.Sequential(nn.Embedding(6, 6), nn.LogSoftmax(2)).double()
    plain = plainly_trained(model, lambda net: function(net(TOKENS).mT, labels))
    document = job(model, loss=loss, batch_size=batch_size, accumulate=accumulate, metrics=[])
    result = run(document | {"dataset": ((TOKENS, labels), (TOKENS, labels))})
    assert_weights_are(result, plain)
    assert result.metrics["test_loss"] == pytest.approx(function(plain(TOKENS).mT, labels).item())


class Padded(Tagger):
    def forward(self, input_ids, labels=None):
        logits = self.table(input_ids)
        if labels is None:
            return logits
        loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], ignore_index=0)
        return loss, logits, (logits.argmax(2) == labels).double().mean()


@pytest.mark.parametrize("as_pairs", [False, True])
def test_its_own_padding_and_shift_are_found_for_pairs_too(as_pairs):
    rows = (TOKENS, TOKENS) if as_pairs else StackDataset(input_ids=TOKENS, labels=TOKENS)
    model = Padded()
    result = run(job(model, batch_size=5) | {"dataset": (rows, rows)})
    loss = model(TOKENS, TOKENS)[0].item()
    assert result.metrics["test_loss"] == pytest.approx(loss)
    assert result.metrics["test_perplexity"] == pytest.approx(math.exp(loss))


class WithPenalty(Tagger):
    def forward(self, input_ids, **others):
        logits = self.table(input_ids)
        return {"logits": logits, "penalty": logits.square().mean()}


@pytest.mark.parametrize("model", [WithPenalty(), Tagger(shift=1)])
def test_no_default_for_a_loss_that_ignores_the_labels_or_would_shift_them_twice(model):
    rows = StackDataset(input_ids=TOKENS[:, :-1], labels=TOKENS[:, 1:])
    result = run(job(model) | {"dataset": rows, "train": {"epochs": 1, "precision": "fp64"}})
    assert result.record["experiment"]["train"]["loss"]["name"] == "cross-entropy"


class Scorer(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits, "loss": None if labels is None else self.loss(logits, labels)}


@pytest.mark.parametrize(
    ("loss", "classes"), [(F.mse_loss, 1), (F.binary_cross_entropy_with_logits, 1), (F.mse_loss, 3)]
)
def test_a_yes_or_a_one_hot_row_is_read_as_the_models_loss_reads_it(loss, classes):
    x = torch.eye(3).repeat(10, 1)
    model = Scorer(3, classes)
    model.loss = loss
    rows = StackDataset(x=x, labels=x[:, :classes])
    document = {"model": model, "dataset": (rows, rows), "optimizer": {"lr": 0.1}}
    result = run(document | {"train": {"epochs": 60, "evaluate_every_epochs": 60}})
    assert result.record["experiment"]["train"]["loss"]["name"] == "model"
    assert result.metrics["test_accuracy"] == 1
