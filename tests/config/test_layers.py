"""One order of settings: each flag takes effect, in any order, or is an error."""

import random

import pytest
import torch
from torch import nn

import gpurun
from gpurun.config.files import open_source
from gpurun.config.layers import flatten
from support import cli, cli_json, experiment, plan_of, run, runs_dir, write

FILE = {
    "model": {"name": "mlp", "widths": [4], "dropout": 0.1},
    "dataset": "xor",
    "optimizer": {"name": "adam", "lr": 0.02, "eps": 1e-3},
    "train": {"epochs": 2, "batch_size": 2},
    "sweep": {"optimizer.weight_decay": [0.1, 0.2]},
}
# Each is a key, the stored key that shows it, and two values.
FLAGS = [
    ("optimizer", "optimizer.name", ["sgd", "adamw"]),
    ("optimizer.lr", "optimizer.lr", [0.5, 0.00001]),
    ("optimizer.weight_decay", "optimizer.weight_decay", [0.3, 0.4]),
    ("scheduler", "scheduler.name", ["cosine", "linear"]),
    ("scheduler.min_lr", "scheduler.min_lr", [1e-6, 1e-7]),
    ("model", "model.name", ["xor-net", "mnist-mlp"]),
    ("model.hidden", "model.hidden", [3, 5]),
]


@pytest.mark.parametrize("seed", range(6))
def test_each_trial_stores_every_flag_in_any_order(here, seed):
    chance = random.Random(seed)
    flags = chance.sample(FLAGS, len(FLAGS))
    varied = chance.sample(FLAGS, 2)
    arguments = []
    for flag in flags:
        key, _, (one, other) = flag
        arguments += (
            ["--vary", f"{key}={one},{other}"] if flag in varied else ["--set", f"{key}={one}"]
        )
    trials = cli_json("sweep", write(here, FILE), *arguments)["trials"]
    assert len(trials) == 4
    for trial in trials:
        stored = flatten(gpurun.show(trial["id"]).record["experiment"])
        for key, stored_key, values in flags:
            assert stored[stored_key] == trial["settings"].get(key, values[0])


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (["optimizer={lr=0.5}"], {"name": "adam", "lr": 0.5, "eps": 1e-3}),
        (["optimizer={name='adam', lr=0.5}"], {"name": "adam", "lr": 0.5, "eps": 1e-3}),
        (["optimizer={name='adamw'}"], {"name": "adamw", "lr": 1e-3, "eps": 1e-8}),
        (["optimizer.name=sgd"], {"name": "sgd", "lr": 0.02}),
        (["optimizer.lr=0.5", "optimizer=adamw"], {"name": "adamw", "lr": 0.5, "eps": 1e-8}),
        (["optimizer.name=sgd", "optimizer={momentum=0.9}"], {"lr": 0.02, "momentum": 0.9}),
    ],
)
def test_tables_merge_by_key_and_another_component_starts_afresh(here, flags, wanted):
    for order in (flags, flags[::-1]):
        arguments = [word for flag in order for word in ("--set", flag)]
        result = cli_json("exp", write(here, FILE), "--set", "train={epochs=1}", *arguments)
        assert result["experiment"]["optimizer"].items() >= wanted.items()
        assert result["experiment"]["train"].items() >= {"epochs": 1, "batch_size": 2}.items()


@pytest.mark.parametrize(
    "arguments",
    [
        "exp --set optimizer.lr=1 --set optimizer.lr=2",
        "exp --set optimizer={lr=1} --set optimizer.lr=2",
        "exp --set optimizer=sgd --set optimizer.name=adam",
        "exp --seed 1 --set seed=2",
        "sweep --set optimizer.lr=1 --vary optimizer.lr=2,3",
        "sweep --vary optimizer=sgd,adam --vary optimizer.name=sgd,adamw",
        "bench --set optimizer.lr=1 --vary optimizer.lr=2,3",
    ],
)
def test_two_flags_for_one_setting_are_refused(here, arguments):
    command, *flags = arguments.split()
    assert "both set" in cli(command, write(here, FILE), *flags, status=2).stderr
    assert not list(runs_dir().glob("*"))


def test_a_range_gives_floats_where_its_key_takes_them():
    keys = ["optimizer.momentum", "model.dropout", "train.epochs", "train.batch_size"]
    vary = {key: [{"low": 0, "high": 1}] for key in keys} | {"optimizer": ["sgd"]}
    source = open_source(experiment() | {"sweep": {"trials": 9}})
    space = plan_of(source, vary).grids[0].space
    assert [type(space[key]["high"]) for key in keys] == [float, float, int, int]
    assert space["optimizer.momentum"]["high"] == 1 > space["model.dropout"]["high"] > 0.999


def first_lines(capsys, document):
    gpurun.run(document)
    return " ".join(capsys.readouterr().err.split())


def test_the_first_lines_say_how_it_trains(capsys):
    document = experiment(scheduler="cosine")
    said = "loss: cross-entropy; optimizer: adam at lr 0.01; scheduler: cosine"
    assert said in first_lines(capsys, document)
    rows = torch.randn(9, 2), torch.randn(9, 1)
    assert "It trains nothing" in first_lines(capsys, {"model": nn.Linear(2, 1), "dataset": rows})


@pytest.mark.parametrize("is_loaded", [False, True])
def test_frozen_weights_that_are_not_pretrained_are_named(is_loaded):
    def net():
        body = nn.Linear(2, 3).requires_grad_(False)
        if is_loaded:
            body.load_state_dict({"weight": torch.ones(3, 2), "bias": torch.ones(3)})
        return nn.Sequential(body, nn.Linear(3, 1))

    rows = torch.randn(9, 2), torch.randn(9, 1)
    notes = " ".join(run({"model": net, "dataset": rows, "train": {}}).record["notes"])
    assert ("9 frozen weights, such as 0.weight, are not pretrained" in notes) != is_loaded
