import numpy as np
import pytest
import tomli

import gpurun
from gpurun.config.files import open_source
from gpurun.studies.sweep.plan import Plan
from gpurun.testing import check_plugin
from support import as_released, cli, cli_json, plan_of, run, write

PLUGIN = """
import gpurun

DEFAULTS = {
    "train": {"steps": 7, "clip_norm": 2.0, "batch_size": 2},
    "optimizer": {"name": "adamw", "lr": 0.5, "betas": [0.8, 0.9]},
    "scheduler": "cosine",
    "callbacks": ["ema"],
    "dataset": {"size": 3},
}

def build(options, data, context):
    from torch import nn

    note = context.files / "deep" / "note.txt"
    assert note.exists() == context.restoring and context.offline
    note.parent.mkdir(exist_ok=True)
    note.write_text("kept")
    return nn.Linear(data.input_shape[0], data.outputs)

@gpurun.hookimpl
def gpurun_models():
    return [gpurun.Component(name="opinions", summary="", build=build, defaults=DEFAULTS)]
"""
FILE = {"model": "opinions", "dataset": "xor", "train": {}}


@pytest.fixture(autouse=True)
def plugin(install):
    install("opinions", PLUGIN)


def resolved(here, changes, *flags):
    settings = (word for flag in flags for word in ("--set", flag))
    return tomli.loads(cli("exp", write(here, FILE | changes), "--dry-run", *settings).stdout)


def test_the_file_displaces_defaults_and_flags_the_file(here):
    found = resolved(
        here, {"optimizer": {"lr": 0.1}, "train": {"clip_norm": 3}}, "train.clip_norm=4"
    )
    assert (found["train"]["steps"], found["train"]["clip_norm"]) == (7, 4)
    assert [found["optimizer"][key] for key in ("name", "lr", "betas")] == [
        "adamw",
        0.1,
        [0.8, 0.9],
    ]
    assert (found["scheduler"]["name"], found["callbacks"][0]["name"]) == ("cosine", "ema")
    assert found["dataset"] == {"name": "xor"}


def test_a_rival_key_or_another_name_drops_a_default(here):
    found = resolved(here, {"train": {"epochs": 2}, "optimizer": "adam", "callbacks": []})
    assert "steps" not in found["train"] and "callbacks" not in found
    assert (found["optimizer"]["lr"], found["optimizer"]["betas"]) == (1e-3, [0.9, 0.999])


def test_false_removes_a_default(here):
    in_file = resolved(here, {"scheduler": False, "train": {"clip_norm": False}})
    assert "scheduler" not in in_file and "clip_norm" not in in_file["train"]
    assert resolved(here, {}, "scheduler=false", "train.clip_norm=false") == in_file


def test_false_is_also_taken_where_there_is_no_default(here):
    assert "scheduler" not in resolved(
        here, {"model": "mlp"}, "scheduler=false", "train.clip_norm=false"
    )


def test_a_later_run_keeps_the_data_sets_options_that_the_first_had(here, install):
    install(
        "splits", PLUGIN.replace("opinions", "splits").replace('"size": 3', '"test_fraction": 0.5')
    )
    np.savez("a.npz", x=np.arange(40.0).reshape(20, 2), y=np.arange(20) % 2)
    document = FILE | {"model": "splits", "dataset": {"name": "npz", "path": "a.npz"}}
    first = run(document, **{"dataset.test_fraction": 0.3})
    assert run(document).experiment["dataset"]["test_fraction"] == 0.5
    assert run(document, start_from=first.id).experiment["dataset"]["test_fraction"] == 0.3


def test_defaults_start_no_training():
    assert run({"model": "opinions", "dataset": "xor"}).steps == 0


def test_a_stored_run_gets_no_defaults_and_keeps_its_files():
    first = run(FILE | {"scheduler": False, "train": {"clip_norm": False}})
    assert (first.path / "files/model/deep/note.txt").read_text() == "kept"
    again = cli_json("exp", first.path / "experiment.toml")
    assert (again["experiment"], again["weights_sha256"]) == (
        first.experiment,
        first.weights_sha256,
    )
    longer = cli_json("resume", first.id, "--set", "train.steps=9")
    assert longer["steps"] == 9 and "scheduler" not in longer["experiment"]
    assert gpurun.load(first).out_features == 1
    assert (run(FILE | {"start_from": first.id}).path / "files/model/deep/note.txt").exists()


def test_only_a_sweep_that_began_with_defaults_goes_on_with_them():
    stored = plan_of(open_source(FILE)).stored()
    assert not Plan.from_stored(stored).source_for({}).is_stored
    stored = as_released(stored)
    del stored["source"]["is_stored"]
    assert Plan.from_stored(stored).source_for({}).is_stored


def test_check_plugin_tries_the_defaults(install):
    check_plugin("opinions")
    install("wrong", PLUGIN.replace("opinions", "wrong").replace('"betas"', '"beta"'))
    with pytest.raises(AssertionError, match=r"its defaults: optimizer\.beta: unknown key"):
        check_plugin("wrong")
