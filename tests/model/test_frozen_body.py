import signal

import pytest
import torch
from torch.nn import functional as F

import gpurun
import toys
from gpurun.config.files import open_source
from gpurun.model import frozen_body
from gpurun.studies.bench.contender import Contender
from gpurun.training.loop import fit
from support import (
    TESTS,
    assert_resumes_exactly,
    assert_same_run,
    assert_weights_are,
    built,
    experiment,
    first_model,
    host,
    resume,
    run,
    runs_dir,
    weights,
)


def part(name, **options):
    return {"name": f"{TESTS / 'toy_frozen.py'}:{name}", **options}


def frozen(model=None, train=None, **changes):
    train = {"epochs": 3, "precision": "fp64", "validation": 0.2, **(train or {})}
    return experiment(model=part("Frozen", **model or {}), train=train, **changes)


def assert_same_without_the_cache(document):
    kept, plain = run(document), run(document, **{"train.cache": False})
    torch.testing.assert_close(weights(kept.path), weights(plain.path), rtol=1e-9, atol=1e-11)
    assert kept.metrics == pytest.approx(plain.metrics, rel=1e-9)
    return " ".join(kept.record["notes"])


@pytest.mark.parametrize(("cache", "passes"), [("auto", 1), (False, 3)])
def test_the_body_sees_each_row_once(cache, passes):
    with built(frozen(train={"cache": cache})) as training:
        seen = training.learner.model.seen
        seen.clear()
        list(fit(training))
        rows = len(training.batch_source.split) + sum(map(len, training.splits.values()))
    assert sum(seen) == passes * rows


def test_it_trains_as_a_plain_loop_does():
    document = frozen(train={"validation": 0, "shuffle": False})
    with built(document):
        generator = torch.get_rng_state()
    model, (inputs, targets) = first_model(document), toys.blobs().train
    optimizer = torch.optim.Adam(model.head.parameters(), 0.01)
    torch.set_rng_state(generator)
    for x, y in list(zip(inputs.double().split(16), targets.split(16), strict=True)) * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_weights_are(run(document), model)


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {"accumulate": 2, "sampler": "balanced", "evaluate_batches": 1}},
        {"train": {"early_stop": {"patience": 1}}, "callbacks": [{"name": "ema", "decay": 0.5}]},
        {"callbacks": ["unfreeze"], "optimizers": {"head": {"lr": 0.1}}},
        *({"callbacks": [part("Meddler", how=how)]} for how in ("weights", "attribute", "hook")),
    ],
)
def test_kept_features_change_no_result(changes):
    assert "runs once" in assert_same_without_the_cache(frozen(**changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"extra": "dropout"}}, "acts otherwise in training"),
        ({"model": {"extra": "norm"}}, "acts otherwise in training"),
        ({"model": {"after": 2.0}}, "does more after its head"),
        ({"dataset": part("Noisy")}, "may draw at random"),
    ],
)
def test_a_body_that_cannot_run_once_is_named(changes, cause):
    assert cause in assert_same_without_the_cache(frozen(**changes))


@pytest.mark.parametrize("callbacks", [[], ["unfreeze"], [part("Meddler", how="weights")]])
def test_it_resumes_exactly(callbacks):
    assert_resumes_exactly(frozen(train={"precision": "fp32"}, callbacks=callbacks), [2, 4, 7])


def test_bench_counts_the_pass_in_each_timed_run():
    with Contender(open_source(frozen()), host()) as contender:
        seen = contender._training.learner.model.seen
        # Each timed run begins with the model as it is now, and so with this list.
        in_the_set_up = sum(seen)
        contender.warm_up()
        contender.time_run()
    blobs = toys.blobs()
    assert sum(seen) - in_the_set_up == len(blobs.train[0]) + len(blobs.test[0])


def test_a_signal_ends_the_pass_over_the_rows(monkeypatch):
    whole, real, calls = run(frozen()), frozen_body.head_inputs, []

    def signalling(*arguments):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(gpurun.Interrupted, match="at step 0"):
        patch.setattr(frozen_body, "head_inputs", signalling)
        run(frozen())
    (stopped,) = set(runs_dir().iterdir()) - {whole.path}
    assert len(calls) == 1
    assert_same_run(resume(stopped), whole)
