import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpurun
from gpurun.engines import backprop, stacked
from gpurun.training.loop import fit
from support import assert_resumes_exactly, built, experiment, run, toy

ACTIVATIONS = ["relu", "gelu", "silu", "tanh", "sigmoid", "leaky-relu", "elu"]
PROBLEMS = st.sampled_from(
    [
        (toy("blobs"), "cross-entropy"),
        (toy("pictures"), {"name": "cross-entropy", "label_smoothing": 0.2}),
        (toy("numbers"), "mse"),
        (toy("numbers", outputs=1), "mae"),
        (toy("numbers", binary=True), "bce-with-logits"),
    ]
)
DECAY = st.sampled_from([0.0, 0.05])
OPTIMIZERS = st.one_of(
    st.just({"name": "sgd", "lr": 0.05}),
    st.sampled_from([{"dampening": 0.4}, {"nesterov": True}, {}]).flatmap(
        lambda extra: DECAY.map(
            lambda d: {"name": "sgd", "lr": 0.02, "momentum": 0.7, "weight_decay": d, **extra}
        )
    ),
    st.fixed_dictionaries(
        {
            "name": st.sampled_from(["adam", "adamw"]),
            "weight_decay": DECAY,
            "amsgrad": st.booleans(),
            "eps": st.just(1e-5),
        }
    ),
)


@st.composite
def experiments(draw, schedulers, clips):
    dataset, loss = draw(PROBLEMS)
    widths = draw(st.lists(st.integers(1, 9), max_size=3) | st.just([257, 258]))
    return experiment(
        seed=draw(st.integers(0, 99)),
        model={"name": "mlp", "widths": widths, "activation": draw(st.sampled_from(ACTIVATIONS))},
        dataset=dataset,
        device={"name": "cpu", "threads": draw(st.integers(1, 2)) if 257 in widths else 1},
        optimizer=draw(OPTIMIZERS),
        scheduler=draw(st.sampled_from([None, "step", "cosine", "one-cycle", *schedulers])),
        train={
            "loss": loss,
            "precision": "fp64",
            "batch_size": draw(st.sampled_from([7, 10, 20, 49, 64])),
            "clip_norm": draw(st.sampled_from([None, *clips])),
        },
    )


def trained(document, engine):
    document = document | {"train": document["train"] | {"engine": engine}}
    with built(document) as training:
        events = list(fit(training))
    return training.learner.tensors(), events[-1].metrics


def assert_same(found, wanted):
    torch.testing.assert_close(found[0], wanted[0], rtol=1e-8, atol=1e-10)
    assert found[1] == pytest.approx(wanted[1], rel=1e-8)


@pytest.mark.slow
@settings(max_examples=120)
@given(experiments(["plateau"], [0.1]))
def test_the_dense_step_matches_autograd(document):
    assert_same(trained(document, "dense"), trained(document, "eager"))


@pytest.mark.slow
@settings(max_examples=80)
@given(experiments(["plateau"], [0.1]), st.sampled_from([0.0, 0.3]), st.booleans())
def test_dropout_and_batch_norm_match_autograd_with_the_same_masks(document, dropout, norms):
    document["model"] |= {"dropout": dropout, "batch_norm": norms or not dropout}
    # Two rows at least are left for the last batch.
    document["train"]["batch_size"] = {7: 8, 49: 47}.get(
        size := document["train"]["batch_size"], size
    )
    assert_same(trained(document, "dense"), trained(document, "eager"))


def test_dropout_and_batch_norm_resume_exactly():
    document = experiment(model={"name": "mlp", "widths": [8], "dropout": 0.3, "batch_norm": True})
    assert assert_resumes_exactly(document).engine == "dense"


def trained_together(document, seeds, spoil=None):
    document = document | {"train": document["train"] | {"engine": "stacked"}}
    trainings = []
    for seed in seeds:
        with built(document | {"seed": seed}) as training:
            trainings.append(training)
    if spoil is not None:
        next(iter(trainings[spoil].learner.parameters.values())).data.fill_(torch.nan)
    stacked.join([training.engine for training in trainings])
    healthy = [training for index, training in enumerate(trainings) if index != spoil]
    *_, last = zip(*map(fit, healthy), strict=True)
    return [(t.learner.tensors(), e.metrics) for t, e in zip(healthy, last, strict=True)]


@pytest.mark.slow
@settings(max_examples=40)
@given(experiments([], []))
def test_each_stacked_seed_matches_its_solo_run_despite_a_nan_beside_it(document):
    together = trained_together(document, (3, 4, 5), spoil=1)
    for seed, found in zip((3, 5), together, strict=True):
        assert_same(found, trained(document | {"seed": seed}, "eager"))


MODEL = """
import random
import torch
import torch.nn.functional as F
from torch import nn

class Loud(nn.Linear):
    pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 3)
        self.calls = 0
        {setup}

    def forward(self, x):
        {body}
        return {result}
"""
USUAL = "self.c(torch.relu(self.b(self.a(x))))"


def model(folder, setup="pass", body="pass", result=USUAL):
    text = MODEL.format(setup=setup, body=body, result=result).replace("        pass\n", "")
    (folder / "net.py").write_text(text)
    return f"{folder / 'net.py'}:Net"


@pytest.mark.parametrize(
    ("code", "loss"),
    [
        ({}, "cross-entropy"),
        (
            {
                "body": "x = self.a(x.view(x.size(0), -1)).tanh()",
                "result": "self.c(F.elu(self.b(x), 0.5))",
            },
            "cross-entropy",
        ),
        (
            {
                "body": "x = F.leaky_relu(self.a(x.reshape(-1, 4)), 0.3, inplace=True)",
                "result": "self.c(self.b(x)).sigmoid()",
            },
            "cross-entropy",
        ),
        ({"result": f"F.log_softmax({USUAL}, dim=1)"}, "nll"),
        *(
            ({"setup": setup}, "cross-entropy")
            for setup in (
                "self.b = nn.Dropout(0.5)",
                "self.b = nn.Dropout(1.0)",
                "self.b = nn.Sequential(nn.Dropout(0.5, inplace=True), nn.Dropout(0.1))",
                "self.a = nn.BatchNorm1d(4, eps=0.1, momentum=0.5)",
                "self.b = nn.BatchNorm1d(4, affine=False)",
                "self.b = nn.BatchNorm1d(4, track_running_stats=False)",
            )
        ),
        ({"body": "x = F.dropout(x, 0.1, self.training)"}, "cross-entropy"),
        (
            {
                "setup": "self.b = nn.ModuleList([nn.Linear(4, 4) for _ in range(3)])",
                "body": "for n, b in enumerate(self.b): x = b(x)",
                "result": "self.c(self.a(x))",
            },
            "cross-entropy",
        ),
    ],
)
def test_a_users_own_mlp_is_recognised_by_what_it_computes(tmp_path, code, loss):
    document = experiment(model=model(tmp_path, **code), train={"precision": "fp64", "loss": loss})
    assert run(document).engine == "dense"
    assert_same(trained(document, "auto"), trained(document, "eager"))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ({"setup": "self.a.register_forward_hook(lambda m, i, o: o * 2)"}, "has a hook"),
        ({"setup": "self.a.weight.register_hook(lambda g: g * 2)"}, "has a hook"),
        ({"setup": "self.b.weight = self.a.weight"}, "tied"),
        ({"setup": "self.a.bias.requires_grad = False"}, "frozen"),
        ({"setup": "self.a = Loud(4, 4)"}, "subclass of Linear"),
        ({"setup": "self.a.forward = lambda x: x"}, "was replaced"),
        ({"setup": "self.spare = nn.Linear(1, 1)"}, "not used"),
        ({"setup": "self.b = nn.BatchNorm1d(4, momentum=None)"}, "momentum=None"),
        ({"setup": "self.b = nn.BatchNorm1d(4).requires_grad_(False)"}, "frozen"),
        ({"setup": "self.b = nn.LayerNorm(4)"}, "uses layer_norm"),
        ({"setup": "self.b = nn.AlphaDropout(0.5)"}, "not among the modules"),
        ({"setup": "self.d = nn.BatchNorm1d(4)", "body": "x = self.d(self.d(x))"}, "tied"),
        (
            {"body": "x = F.dropout(x.view(-1, 2, 2), 0.1, self.training).flatten(1)"},
            "uses dropout",
        ),
        ({"body": "x = x * 2 if self.training else x"}, "not a fixed series"),
        ({"body": "if x.sum() > 1e9: x = -x"}, "not a fixed series"),
        ({"body": "x = F.dropout(x, 0.5 * self.training)"}, "not a fixed series"),
        ({"body": "self.calls += 1"}, "not a fixed series"),
        ({"body": "x = x * random.random()"}, "not a fixed series"),
        ({"body": "x = self.a(x)"}, "tied"),
        ({"result": "self.c(self.b(self.a(x)) + x)"}, "uses add"),
        ({"body": "h = self.a(x); y = h.relu()", "result": "self.c(self.b(h))"}, "not one chain"),
    ],
)
def test_anything_else_goes_eager_and_says_why(tmp_path, code, reason):
    document = experiment(model=model(tmp_path, **code), train={"epochs": 1})
    result = run(document)
    assert result.engine == "eager"
    assert reason in " ".join(result.record["notes"])
    with pytest.raises(gpurun.InputError, match=reason):
        run(document, **{"train.engine": "dense"})


def test_another_loss_goes_eager():
    result = run(experiment(train={"loss": "torch.nn:MultiMarginLoss"}))
    assert result.engine == "eager"
    assert "the loss is not a built-in one" in " ".join(result.record["notes"])


NARROW = """
import torch
from torch import nn

def rows():
    return torch.randn(16, 2**15), torch.arange(16) % 3

def net():
    return nn.Sequential(nn.Linear(2**15, 2), nn.Dropout(), nn.Linear(2, 3))
"""


@pytest.mark.parametrize("is_another_build", [False, True])
def test_dropout_draws_the_same_after_one_output_a_thread(here, monkeypatch, is_another_build):
    if is_another_build:
        monkeypatch.setattr(backprop, "_bernoulli_compares_uniforms", lambda: False)
    (here / "narrow.py").write_text(NARROW)
    document = experiment(
        model="narrow.py:net",
        dataset="narrow.py:rows",
        device={"name": "cpu", "threads": 2},
        optimizer={"name": "sgd", "lr": 1e-4},
        train={"precision": "fp64", "batch_size": 8},
    )
    assert_same(trained(document, "dense"), trained(document, "eager"))


ANNEALED = """
import torch
from torch import nn

class Net(nn.Module):
    share = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(nn.functional.dropout(self.body(x), self.share, self.training))

class Anneal(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        Net.share = min(0.5, 0.25 * self.last_epoch)
        return self.base_lrs

def chained(optimizer):
    return torch.optim.lr_scheduler.ChainedScheduler([Anneal(optimizer)])
"""


@pytest.mark.parametrize("name", ["Anneal", "chained"])
def test_a_scheduler_of_the_users_may_change_the_dropout(here, name):
    (here / "annealed.py").write_text(ANNEALED)
    document = experiment(
        model="annealed.py:Net", scheduler=f"annealed.py:{name}", train={"precision": "fp64"}
    )
    assert_same(trained(document, "auto"), trained(document, "eager"))
    with pytest.raises(gpurun.InputError, match="the scheduler is not one of torch's"):
        trained(document, "dense")
