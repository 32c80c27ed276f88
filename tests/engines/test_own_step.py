"""Several optimizers, a step function, LBFGS and a carried state, against plain loops."""

import json
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gpurun
import toy_steps
import toys
from support import (
    assert_resumes_exactly,
    assert_weights_are,
    built,
    cli,
    cli_json,
    experiment,
    first_model,
    given,
    history,
    resume,
    run,
    stepping,
    toy,
    two_ranks,
    weights,
    write,
)

LBFGS = {"name": "torch.optim:LBFGS", "max_iter": 4}
HEAD = {"head": {"name": "sgd", "lr": 0.1, "momentum": 0.9}}


def two_parts(train=None, **changes):
    train = {"shuffle": False, "precision": "fp64", "batch_size": 10, **(train or {})}
    return experiment(**{"model": stepping("TwoParts"), "train": train, **changes})


def batches(split="train", size=10):
    inputs, labels = getattr(toys.blobs(), split)
    return list(zip(inputs.double().split(size), labels.split(size), strict=True))


def apart(model):
    rest = [*model.body.parameters(), *model.neck.parameters()]
    return torch.optim.Adam(rest, lr=0.01), torch.optim.SGD(model.head.parameters(), 0.1, 0.9)


@pytest.mark.slow
def test_a_body_and_a_head_have_their_own_rates_under_one_clip_and_one_schedule():
    scheduler = {"name": "torch.optim.lr_scheduler:ExponentialLR", "gamma": 0.5}
    document = two_parts({"clip_norm": 0.3}, optimizers=HEAD, scheduler=scheduler)
    optimizers = apart(model := first_model(document))
    for _ in range(2):
        for inputs, labels in batches():
            model.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] /= 2
    assert_weights_are(result := assert_resumes_exactly(document), model)
    last = history(result.path)[-1]["metrics"]
    assert (last["lr"], last["lr_head"]) == (0.005, 0.05)


def test_a_table_without_a_name_changes_the_main_optimizer_and_flags_reach_it(here):
    optimizer, nested = {"name": "sgd", "momentum": 0.5}, {"body": {"0": {"lr": 0.3}}}
    file = write(here, two_parts(optimizer=optimizer, optimizers=nested))
    flags = ["--set=optimizers.body.0.lr=.2", "--set=optimizers.head=torch.optim:Adagrad"]
    stored = (record := cli_json("exp", file, *flags))["experiment"]["optimizers"]
    assert (stored["body.0"]["name"], stored["body.0"]["lr"]) == ("sgd", 0.2)
    assert (stored["body.0"]["momentum"], stored["head"]) == (0.5, {"name": "torch.optim:Adagrad"})
    assert resume(record["path"], **{"train.epochs": 3})["epochs"] == 3


@pytest.mark.slow
def test_update_clears_clips_and_steps_one_optimizer_alone():
    train = {"step_function": stepping("in_turns", every=3), "clip_norm": 0.3}
    document = two_parts(train, optimizers=HEAD)
    rest, head = apart(model := first_model(document))

    def update(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.3)
        optimizer.step()
        return loss.item()

    others = []
    for step, (inputs, labels) in enumerate(2 * batches()):
        update(F.cross_entropy(model(inputs), labels), head)
        if step % 3 == 0:
            others.append(update(model(inputs).square().mean(), rest))
    assert_weights_are(result := assert_resumes_exactly(document), model)
    assert result.metrics["train_body"] == pytest.approx(sum(others[2:]) / 2)
    assert "test_loss" not in result.metrics
    assert not any("step function" in note for note in result.record["notes"])
    assert any("test rows are not scored" in note for note in result.record["notes"])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_usual_step_written_out_is_the_usual_step_and_is_called_once_a_step(
    precision, stand_in_backends
):
    train = {"precision": precision, "clip_norm": 0.5, "loss": "cross-entropy", "engine": "eager"}
    device = "plain" if precision == "fp16" else "cpu"
    usual = run(document := two_parts(train, device=device))
    own = run(document, **{"train.step_function": stepping("usual")})
    assert own.weights_sha256 == usual.weights_sha256
    assert own.metrics == usual.metrics | {"train_calls": 8}
    document["train"]["step_function"] = stepping("typed")
    typed = assert_resumes_exactly(document, [3])
    assert typed.metrics["train_bits"] == int(precision[2:])


@pytest.mark.parametrize("search", [{}, {"line_search_fn": "strong_wolfe", "history_size": 3}])
@pytest.mark.parametrize("train", [{"batch_size": "all"}, {"batch_size": 20, "accumulate": 3}])
def test_lbfgs_takes_the_usual_step(search, train):
    document = experiment(
        train={"epochs": 4, "precision": "fp64", **train}, optimizer=LBFGS | search
    )
    model, ((inputs, labels),) = first_model(document), batches(size=50)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, **search)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(4)]
    result = assert_resumes_exactly(document)
    torch.testing.assert_close(weights(result.path), model.state_dict(), rtol=1e-6, atol=1e-8)
    assert [line["metrics"]["train_loss"] for line in history(result.path)] == pytest.approx(losses)


def test_lbfgs_trains_a_convolution_and_warns_of_batches():
    document = experiment(
        model=toy("Everything"), dataset=toy("pictures"), optimizer=LBFGS | {"lr": 0.01}
    )
    assert any('batch_size = "all"' in note for note in run(document).record["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"step_function": stepping("remembering_step")}])
def test_a_state_lasts_for_an_epoch_and_each_scoring_has_its_own(more):
    train = {"objective": stepping("remembers"), "evaluate_every_steps": 3, **more}
    model = first_model(document := two_parts(train))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(2):
        state = {}
        for batch in batches():
            optimizer.zero_grad()
            toy_steps.remembers(model, batch, state)["loss"].backward()
            optimizer.step()
            state["last"] = state["last"].detach()
    assert_weights_are(result := assert_resumes_exactly(document), model)
    state = {}
    losses = [
        toy_steps.remembers(model.eval(), b, state)["loss"] * len(b[1]) for b in batches("test")
    ]
    assert result.metrics["test_loss"] == pytest.approx(sum(losses).item() / 23)


STEP, STATE = {"step_function": stepping("usual")}, {"objective": stepping("remembers")}


def faulty(fault):
    return two_parts({"step_function": stepping("faulty", fault=fault)}, optimizers=HEAD)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (two_parts(optimizers={"haed": {}}), "no such submodule.*'head'"),
        (
            two_parts(optimizers={"body": {"lr": 1, "0": {"lr": 2}}}),
            "belongs to optimizers.body too",
        ),
        (
            two_parts(model=stepping("TwoParts", tied=True), optimizers={"body": {}, "neck": {}}),
            "only one optimizer",
        ),
        (two_parts(optimizers={"name": "adam"}), "a submodule's table"),
        (two_parts(optimizers={"head": {"rl": 1}}), "optimizers.head.rl: unknown key"),
        (two_parts(STEP | {"accumulate": 2}), "step_function.*accumulate"),
        (two_parts(STEP | {"engine": "dense"}), "step_function.*dense"),
        (two_parts(STEP | {"metrics": ["accuracy"]}), "names a train.loss"),
        (two_parts(STEP | {"validation": 0.2}), "names a train.loss"),
        (two_parts(STEP, optimizer=LBFGS), "step_function.*LBFGS"),
        (two_parts(STATE, optimizer=LBFGS), "state.*LBFGS"),
        (two_parts(STATE | {"validation": 0.2}), "would tear"),
        (experiment(train=STATE), "train.shuffle"),
        (two_parts({"objective": stepping("remembers", odd=True)}), "`state`.*odd"),
        (two_parts({"clip_norm": 1}, optimizer=LBFGS), "LBFGS.*clip_norm"),
        (two_parts(optimizer=LBFGS, optimizers=HEAD), "LBFGS.*other optimizers"),
        (faulty("name"), "no optimizer 'haed'.*'head'"),
        (faulty("vector"), "one number"),
        (faulty("text"), "one number"),
        (faulty("detached"), "does not depend on the parameters of default"),
    ],
)
def test_what_cannot_work_is_refused_by_name_and_by_a_dry_run(here, document, message):
    refusal = cli("exp", write(here, document), "--dry-run", status=2).stderr
    assert re.search(message, refusal), refusal
    with pytest.raises(gpurun.InputError, match=message):
        run(document)


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("idle", "optimizer 'default'"),
        ("backward", "calls backward"),
        ("later backward", "calls backward"),
    ],
)
def test_a_step_that_loses_work_gets_a_warning(fault, warning):
    assert any(warning in note for note in run(faulty(fault)).record["notes"])


@pytest.mark.parametrize("train", [STEP, STATE], ids=["step", "state"])
def test_several_ranks_are_refused(here, train):
    assert "several ranks" in two_ranks("exp", write(here, two_parts(train)), status=2)[1]


def test_two_ranks_with_two_optimizers_a_sampler_and_workers_equal_one(here):
    document = experiment(
        dataset=given("loaders", kind="batch_sampler", num_workers=1),
        optimizers={"1": {"lr": 0.1}},
    )
    document["train"] = {"epochs": 2, "precision": "fp64"}
    record = json.loads(two_ranks("exp", write(here, document))[0])
    torch.testing.assert_close(weights(record["path"]), weights(run(document).path))


def test_it_runs_on_another_device(stand_in_backends):
    train = {"step_function": stepping("remembering_step"), "precision": "fp32", **STATE}
    document = two_parts(
        train, optimizer="sgd", optimizers=HEAD, callbacks=["ema"], device="remote"
    )
    result = assert_resumes_exactly(document, [3])
    torch.testing.assert_close(weights(result.path), weights(run(document, device="cpu").path))


def test_a_kept_graph_cannot_run_back_through_weights_that_were_stepped():
    with pytest.raises(gpurun.RunError, match="needs a new forward pass"):
        run(faulty("stale"))


def test_a_rate_that_reaches_no_parameter_gets_a_warning():
    def warns(head):
        optimizers = {"body": {"lr": 0.1}, "neck": {"lr": 0.1}, "head": head}
        return any(
            "optimizer.lr is" in n for n in run(two_parts(optimizers=optimizers)).record["notes"]
        )

    assert warns({"lr": 0.1}) and not warns({"eps": 1e-6})


def test_an_autoencoder_on_labelled_rows_is_no_classifier_and_its_sum_is_named():
    result = run(experiment(model=stepping("Autoencoder"), train={"objective": stepping("summed")}))
    of_loss, _, of_labels = result.record["notes"][:3]
    assert "does not use the labels" in of_labels and "a sum over the batch" in of_loss
    (row,) = cli_json("predict", result.id, "--values", "1,2,3,4")
    wanted = gpurun.load(result)(torch.tensor([[1.0, 2, 3, 4]]))[0]
    assert row["prediction"] == pytest.approx(wanted.flatten().tolist(), rel=1e-5)


def test_a_sweep_says_why_it_ranks_a_step_function_on_its_training_loss(here):
    file = write(here, two_parts(STEP))
    notes = cli_json("sweep", file, "--vary", "optimizer.lr=0.1,0.2", "--seeds", 1)["notes"]
    assert any("no train.loss or objective" in note for note in notes)


def test_a_contrastive_loss_is_not_taken_for_a_sum():
    with built(experiment(train={"objective": stepping("contrastive")})) as training:
        assert not any("a sum over the batch" in each for each in training.inbox.texts("warning"))


@pytest.mark.parametrize("holds", [False, True])
def test_a_frozen_part_that_leaves_eval_mode_gets_a_warning(holds):
    with built(experiment(model=stepping("Taught", holds=holds))) as training:
        assert training.learner.model.teacher.training != holds
        assert (
            any("teacher.1 was made in eval" in each for each in training.inbox.texts("warning"))
            != holds
        )


def test_packed_sequences_train_as_in_a_plain_loop():
    document = experiment(model=stepping("ReadsPacked"), dataset=stepping("packed_rows"))
    document["train"] = {"epochs": 1, "precision": "fp64"}
    model = first_model(document)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for packed, labels in toy_steps.packed_rows():
        optimizer.zero_grad()
        F.cross_entropy(model(packed), labels).backward()
        optimizer.step()
    assert_weights_are(run(document), model)
