"""A run whose length and scorings are counted in steps."""

import os
import re
import subprocess
import sys

import pytest

import gpurun
from support import (
    PROGRAM,
    XOR,
    assert_resumes_exactly,
    built,
    cli,
    cli_json,
    experiment,
    given,
    history,
    run,
    stepping,
    stopped_at,
    toy,
    write,
)


def scored_at(path):
    return [line["step"] for line in history(path) if "test_loss" in line["metrics"]]


def test_steps_take_the_same_path_as_epochs_and_may_end_within_one():
    assert run(experiment(train={"steps": 8})).weights_sha256 == run(experiment()).weights_sha256
    result = run(experiment(train={"steps": 10}))
    assert (result.steps, result.epochs, scored_at(result.path)) == (10, 2, [4, 8, 10])
    assert "epochs" not in result.experiment["train"]


def test_the_training_loss_is_the_mean_since_the_last_scoring():
    train = {"steps": 7, "batch_size": 10, "evaluate_every_steps": 3, "log_every_steps": 1}
    result = assert_resumes_exactly(experiment(train=train))
    lines = [line["metrics"] for line in history(result.path)]
    assert scored_at(result.path) == [3, 6, 7]
    for first, last in ((0, 3), (3, 6), (6, 7)):
        recent = [each["recent_loss"] for each in lines[first:last]]
        assert lines[last - 1]["train_loss"] == pytest.approx(sum(recent) / len(recent))


@pytest.mark.parametrize(
    ("by_steps", "by_epochs"),
    [("steps", "epochs"), ("evaluate_every_steps", "evaluate_every_epochs")],
)
def test_both_keys_are_an_error_unless_a_flag_gives_one(by_steps, by_epochs):
    document = experiment()
    document["train"][by_epochs] = 2
    assert by_epochs not in run(document, **{f"train.{by_steps}": 3}).experiment["train"]
    document["train"][by_steps] = 3
    with pytest.raises(gpurun.InputError, match=f"in place of {by_epochs}"):
        run(document)


def test_extending_equals_one_run_though_the_last_scoring_was_out_of_turn():
    train = {
        "steps": 7,
        "evaluate_every_steps": 3,
        "validation": 0.3,
        "early_stop": {"patience": 9},
    }
    scheduler = {"name": "plateau", "patience_epochs": 0, "factor": 0.5, "warmup_steps": 2}
    document = experiment(train=train, scheduler=scheduler, optimizer={"lr": 1.0})
    whole, short = run(document, **{"train.steps": 20}), run(document)
    assert "--set train.steps=N" in cli("resume", short.id).stderr
    longer = cli_json("resume", short.id, "--set", "train.steps=20")
    assert (longer["weights_sha256"], longer["metrics"]) == (whole.weights_sha256, whole.metrics)
    assert len({line["metrics"]["lr"] for line in history(whole.path)}) > 2


def test_a_cosine_by_steps_cannot_be_extended_nor_a_run_cut_short():
    result = run(experiment(train={"steps": 6}, scheduler="cosine"))
    refusal = cli("resume", result.id, "--set", "train.steps=9", status=2).stderr
    assert "train.steps cannot change" in refusal
    folder = stopped_at(experiment(train={"steps": 9}), 5)
    assert "already past" in cli("resume", folder, "--set", "train.steps=4", status=2).stderr


def test_patience_counts_scorings_and_the_best_step_is_kept():
    train = {
        "steps": 500,
        "evaluate_every_steps": 3,
        "validation": 0.3,
        "early_stop": {"patience": 4},
    }
    result = run(document := experiment(train=train, optimizer={"lr": 0.2}))
    losses = {line["step"]: line["metrics"]["validation_loss"] for line in history(result.path)}
    best = min(losses, key=losses.get)
    assert (result.record["best_step"], result.steps) == (best, best + 12)
    assert f"kept step {best}" in cli("show", result.id).stdout
    # A last scoring out of turn can be the best too.
    assert run(document, **{"train.steps": 4, "optimizer.lr": 0.01}).record["best_step"] == 4
    assert run(document, **{"train.steps": best}).weights_sha256 == result.weights_sha256


def test_a_few_batches_are_scored_from_all_over_a_split():
    document = experiment(train={"batch_size": 5, "evaluate_batches": 2}, dataset=given("noisy"))
    with built(document) as training:
        assert training.splits["test"].rows.tolist() == list(range(0, 20, 2))
    assert run(document).record["data"]["rows"] == {"train": 40, "test": 10}


def test_the_report_goes_by_steps_and_draws_the_rate(here):
    scheduler = {"name": "linear", "warmup_steps": 4}
    result = run(experiment(train={"steps": 20, "evaluate_every_steps": 5}, scheduler=scheduler))
    rates = {line["step"]: line["metrics"]["lr"] for line in history(result.path)}
    assert (rates[1], rates[5]) == (pytest.approx(0.002), 0.01)
    cli("report", result.id, "-o", "page.html")
    page = (here / "page.html").read_text()
    assert "Learning rate" in page and ">step<" in page and ">epoch<" not in page


@pytest.mark.slow
def test_bench_and_a_pruned_search_follow_the_steps(here):
    train = {"steps": 12, "batch_size": 10, "evaluate_every_steps": 2, "validation": 0.2}
    file = write(here, experiment(train=train))
    (cell,) = cli_json("bench", file, "--contenders", "device.name=cpu")["cells"]
    assert (cell["steps"], cell["rows"]) == (12, 120)
    space = "optimizer.lr={low=1e-5,high=0.1,log=true}"
    flags = ["--vary", space, "--trials", 10, "--jobs", 1, "--set", "sweep.metric=loss"]
    trials = cli_json("sweep", file, *flags)["trials"]
    pruned = [cli_json("show", t["id"])["steps"] for t in trials if t["status"] == "pruned"]
    assert pruned and all(steps < 12 and steps % 2 == 0 for steps in pruned)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_the_bar_shows_the_step_and_the_loss(here):
    ours, theirs = os.openpty()
    file = write(here, experiment(train={"steps": 20, "evaluate_every_steps": 20}))
    process = subprocess.Popen([*PROGRAM, "exp", file], stderr=theirs, stdout=subprocess.DEVNULL)
    os.close(theirs)
    assert process.wait(120) == 0
    assert re.search(r"step 1/20.*loss \d\.\d+, ", os.read(ours, 10**5).decode())
    os.close(ours)


def test_why_the_engine_is_eager_is_printed_only_if_a_line_would_change_it(here):
    file = write(here, experiment(model=toy("Everything"), dataset=toy("pictures")))
    assert "is eager, not" not in cli("exp", file).stderr
    assert "is eager, not" in cli("show", "last").stdout
    cli("report", "last", "-o", "page.html")
    assert "is eager, not" not in (here / "page.html").read_text()
    assert "is eager, not" in cli("exp", file, "--dry-run").stderr
    (here / "idle.py").write_text("import gpurun\nclass Idle(gpurun.Callback): pass")
    assert "reads_only" not in cli("exp", file, "--set", "callbacks=idle.py:Idle").stderr
    assert (
        "reads_only"
        in cli("exp", XOR, "--set=callbacks=idle.py:Idle", "--set=train.steps=2").stderr
    )


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"scheduler": "step"}, "the scheduler never acts"),
        ({"scheduler": stepping("halving")}, 'interval = "step"'),
        ({"scheduler": "plateau"}, "no patience can run out"),
        ({"callbacks": [{"name": "unfreeze", "after_epochs": 2, "modules": ["1"]}]}, "`unfreeze`"),
    ],
)
def test_what_counts_epochs_says_so_if_it_never_acts(changes, warning):
    for steps, warns in ((3, True), (9, False)):
        notes = run(experiment(train={"steps": steps}, **changes)).record["notes"]
        assert any(warning in note for note in notes) == warns
