"""Sweeps of variants and of several files, and those that have nothing to rank."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import gpurun
from support import cli, cli_json, experiment, table, write

VARIANTS = {"base": {}, "wide": {"model": {"widths": [16]}, "optimizer": {"lr": 0.1}}}


def record_of(sweep, trial):
    return json.loads(Path(sweep["path"], trial["id"], "run.json").read_text())


def on_a_table(here, name="rows.csv", **options):
    x = [(row * 37 % 127) / 127 for row in range(120)]
    labels = ["ab"[value > 0.5] for value in x]
    (here / name).write_text(table(x=x, z=x[::-1], y=labels, w=labels[::-1]))
    return experiment(dataset={"name": "table", "path": name, "target": "y", **options})


def test_variants_go_by_their_names_and_each_may_have_a_grid(here):
    variants = VARIANTS | {"rates": {"sweep": {"optimizer.lr": [0.2, 0.3]}}}
    path = write(here, on_a_table(here) | {"variants": variants, "tags": ["paper"]})
    sweep = cli_json("sweep", path, "--seeds", 2, "--jobs", 1)
    assert (sweep["name"], sweep["tags"]) == ("toy", ["paper"])
    assert [trial["settings"] for trial in sweep["trials"][::2]] == [
        {"variant": "base"},
        {"variant": "wide"},
        {"variant": "rates", "optimizer.lr": 0.2},
        {"variant": "rates", "optimizer.lr": 0.3},
    ]
    assert sweep["best"] == sweep["groups"][0]
    assert sweep["metric"] == "validation_accuracy"
    trial = record_of(sweep, sweep["trials"][3])
    flags = ["--variant", "wide", "--seed", 1, "--set", "train.validation=0.1"]
    alone = cli_json("exp", path, *flags)
    assert (trial["variant"], trial["weights_sha256"]) == ("wide", alone["weights_sha256"])
    assert "wide" in cli("show", sweep["id"]).stdout
    planned = cli_json("sweep", path, "--variant", "wide", "--dry-run", "--jobs", 1)
    assert [trial["settings"] for trial in planned["trials"]] == [{"variant": "wide"}]


def test_with_one_setting_each_seed_is_the_run_that_exp_gives(here):
    path = write(here, on_a_table(here))
    sweep = cli_json("sweep", path, "--seeds", 2, "--jobs", 1)
    runs = [cli_json("exp", path, "--seed", seed) for seed in (0, 1)]
    for trial, run in zip(sweep["trials"], runs, strict=True):
        assert record_of(sweep, trial)["weights_sha256"] == run["weights_sha256"]
    assert sweep["best"]["values"] == [run["metrics"]["test_accuracy"] for run in runs]
    assert "Scored by test_accuracy" in cli("show", sweep["id"]).stdout


def test_a_queue_of_different_jobs_is_listed_and_resumes(here):
    # Both folders have a net.py and a rows.csv, and each file must get its own.
    paths = []
    for name, outputs, target, seeds in (("a", 2, "y", 2), ("b", 1, "z", 1)):
        folder = here / name
        folder.mkdir()
        code = f"import torch\ndef Net():\n    return torch.nn.LazyLinear({outputs})\n"
        (folder / "net.py").write_text(code)
        document = on_a_table(folder, target=target)
        document |= {"name": name, "model": "net.py:Net", "sweep": {"seeds": seeds}}
        paths.append(write(folder, document))
    sweep = cli_json("sweep", *paths, "--jobs", 1)
    assert (sweep["is_ranked"], sweep["best"], sweep["ahead"]) == (False, None, None)
    groups = [(each["settings"], each.get("metric"), each["n"]) for each in sweep["groups"]]
    assert groups == [({"experiment": "a"}, None, 2), ({"experiment": "b"}, "test_rmse", 1)]
    expected = [
        cli_json("exp", path, "--seed", seed)["weights_sha256"]
        for path, seed in ((paths[0], 0), (paths[0], 1), (paths[1], 0))
    ]
    assert [record_of(sweep, each)["weights_sha256"] for each in sweep["trials"]] == expected
    shown = cli("show", sweep["id"]).stdout
    assert "not ranked" in shown
    assert "best" not in shown

    for trial in sweep["trials"][1:]:
        shutil.rmtree(Path(sweep["path"], trial["id"]))
        trial["status"] = "waiting"
    Path(sweep["path"], "sweep.json").write_text(json.dumps(sweep | {"status": "interrupted"}))
    for path in paths:
        path.unlink()
        (path.parent / "net.py").unlink()
    resumed = cli_json("resume", sweep["id"])
    assert [record_of(resumed, each)["weights_sha256"] for each in resumed["trials"]] == expected


@pytest.mark.parametrize(
    ("change", "is_ranked"),
    [
        ({"dataset": {"target": "w"}}, False),
        ({"train": {"validation": 0.5}}, False),
        ({"seed": 100}, False),
        ({"sweep": {"metric": "loss"}}, False),
        ({"dataset": {"features": ["x"]}}, True),
        ({"train": {"validation": 0.1, "early_stop": {}}}, True),
    ],
)
def test_settings_are_ranked_only_by_one_metric_of_the_same_targets(here, change, is_ranked):
    document = on_a_table(here) | {"variants": {"base": {}, "other": change}}
    study = gpurun.sweep(document, jobs=1, quiet=True)
    assert (study.record["best"] is not None) is is_ranked
    assert ("validation_loss" in study.record["trials"][0]["metrics"]) is is_ranked


def test_files_on_the_same_data_are_ranked(here):
    one = write(here, on_a_table(here) | {"name": "one"}, "one.toml")
    two = {"extends": "one.toml", "name": "two", "optimizer": {"lr": 1e-6}, "variants": VARIANTS}
    study = gpurun.sweep([one, two], jobs=1, quiet=True)
    assert study.record["best"]["settings"] != {"experiment": "two", "variant": "base"}
    assert sorted(study.table["experiment"]) == ["one", "two", "two"]


def test_the_same_data_is_ranked_however_it_is_written(here):
    one = on_a_table(here) | {"name": "one"}
    two = on_a_table(here, "copy.csv", test_fraction=0.2) | {"name": "two"}
    assert gpurun.sweep([one, two], jobs=1, quiet=True).record["best"]


def test_a_queued_files_grid_is_still_scored_on_validation_rows(here):
    grid = on_a_table(here) | {"name": "grid", "sweep": {"optimizer.lr": [0.1, 0.2]}}
    alone = gpurun.sweep(grid, jobs=1, quiet=True).record
    queue = gpurun.sweep([grid, experiment()], jobs=1, quiet=True)
    assert list(queue.table["metric"]) == ["validation_accuracy"] * 2 + ["test_accuracy"]
    for own, queued in zip(alone["trials"], queue.record["trials"], strict=False):
        assert own["metrics"] == queued["metrics"]


def test_a_variant_keeps_its_tags_and_an_overridden_one_gets_a_warning(here):
    variants = {"old": {"tags": ["baseline"]}, "new": {"tags": ["ours"], "optimizer": {"lr": 0.5}}}
    path = write(here, experiment(variants=variants))
    done = cli("sweep", path, "--vary", "optimizer.lr=0.1", "--jobs", 1)
    for output in (done.stderr, done.stdout):
        assert "The variant new sets optimizer.lr in vain" in output
    for flags in (["--tag", "ours"], ["--where", "variant=new"]):
        assert [run["name"] for run in cli_json("runs", "--trials", *flags)] == ["toy-new"]


def test_namesakes_keep_apart_in_the_table_and_a_later_seed_joins_its_row(here):
    for folder, bias in (("a", True), ("b", False)):
        (here / folder).mkdir()
        code = f"import torch\ndef Net():\n    return torch.nn.Linear(2, 1, bias={bias})\n"
        (here / folder / "net.py").write_text(code)
        write(here / folder, experiment(model="net.py:Net", dataset="xor"))
    paths = [str(Path(folder, "toy.toml")) for folder in "ab"]
    cli("sweep", *paths, "--id", "both", "--jobs", 1)
    cli("exp", paths[1], "--seed", 1, "--id", "later")
    rows = cli_json("table", "both", "later")["rows"]
    assert [(row["settings"]["experiment"], row["seeds"]) for row in rows] == [
        (paths[0], 1),
        (paths[1], 2),
    ]
    assert "file mode" not in cli("compare", "both.0", "both.1", "--code").stdout


def test_a_variant_takes_a_callers_objects():
    class Small(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 1)

    variants = {"mlp": {}, "small": {"model": Small}}
    study = gpurun.sweep(experiment(dataset="xor", variants=variants), jobs=1, quiet=True)
    assert record_of(study.record, study.record["trials"][1])["parameters"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toy.toml"], "toy.toml is given twice"),
        (["--variant", "wid"], "Did you mean 'wide'?"),
        (["--vary", "variant=base,wide"], "is no key of an experiment"),
        (["--trials", 2, "--vary", "optimizer.lr=0.1,0.2"], "a search takes one experiment"),
        (["--set", "model.hidden=3"], "--set model.hidden=3: unknown key"),
    ],
)
def test_what_cannot_be_swept_is_refused(here, arguments, message):
    write(here, experiment(variants=VARIANTS))
    assert message in cli("sweep", "toy.toml", *arguments, status=2).stderr
