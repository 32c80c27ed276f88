"""A fault is found before the first step, or else costs no training."""

import re

import pytest

import gpurun
from support import (
    cli,
    cli_json,
    experiment,
    history,
    resume,
    run,
    runs_dir,
    stateful,
    stopped_at,
    write,
)


@pytest.mark.parametrize(
    ("changes", "message", "status"),
    [
        ({"train": {"metrics": [stateful("misspelt")]}}, "itme", 2),
        ({"optimizer": stateful("Unsaveable", lr=0.1)}, "lock", 1),
    ],
)
def test_a_dry_run_finds_what_would_fail_after_training(here, changes, message, status):
    assert (
        message in cli("exp", write(here, experiment(**changes)), "--dry-run", status=status).stderr
    )
    assert not list(runs_dir().glob("*"))


def test_an_optimizer_that_cannot_be_saved_fails_at_its_first_step():
    with pytest.raises(gpurun.Error, match="lock"):
        run(experiment(optimizer=stateful("Unsaveable", lr=0.1), train={"epochs": 10**6}))


FICKLE_METRIC = {"train": {"epochs": 3, "metrics": [stateful("fickle_metric")]}}
FICKLE_ROWS = {"dataset": stateful("fickle_rows"), "train": {"epochs": 9}}


@pytest.mark.parametrize(
    ("changes", "calls"),
    [(FICKLE_METRIC, 3), (FICKLE_METRIC, 4), (FICKLE_ROWS, 400), (FICKLE_ROWS, 421)],
)
def test_a_late_failure_leaves_the_run_usable_and_exactly_resumable(monkeypatch, changes, calls):
    document = experiment(**changes)
    monkeypatch.setenv("CALLS_TO_FAILURE", str(calls))
    with pytest.raises(gpurun.RunError, match=r"(?s)the drive has gone.*The run is saved"):
        run(document)
    (folder,) = runs_dir().iterdir()
    assert cli_json("show", folder)["steps"] > 3
    assert cli_json("predict", folder, "--values", "1,2,3,4")
    run(experiment(start_from=folder.name))
    resumed, whole = resume(folder), run(document)
    assert resumed["weights_sha256"] == whole.weights_sha256
    assert history(folder) == history(whole.path)


def test_a_dataset_with_its_own_generator_resumes_with_a_warning():
    resumed = resume(stopped_at(experiment(dataset=stateful("Jittered")), 2))
    assert resumed["status"] == "finished"
    assert any("not bit-identical" in note for note in resumed["notes"])


@pytest.mark.parametrize("finishes", [True, False])
def test_a_refused_resume_names_a_start_from_that_works(finishes):
    document = experiment(scheduler={"name": "cosine"})
    folder = run(document).path if finishes else stopped_at(document, 3)
    refusal = cli("resume", folder, "--set", "train.epochs=9", status=2).stderr
    (named,) = re.findall(r'start_from = "(.+)"', refusal)
    assert run(experiment(start_from=named)).status == "finished"
