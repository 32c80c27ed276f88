import shutil

import pytest
import torch

import gpurun
from support import (
    assert_same_run,
    built,
    cli,
    cli_json,
    experiment,
    resume,
    run,
    stopped_at,
    toy,
    weights,
)


def demanding(**changes):
    usual = {
        "model": toy("Everything"),
        "dataset": toy("pictures"),
        "preprocess": {"flip": True, "crop": 1},
        "scheduler": "one-cycle",
        "train": {"epochs": 3, "log_every_steps": 2},
    }
    return experiment(**usual | changes)


@pytest.mark.slow
def test_stopped_at_any_step_a_run_ends_the_same():
    whole = run(demanding())
    for step in range(1, whole.steps):
        assert_same_run(resume(stopped_at(demanding(), step)), whole)


@pytest.mark.parametrize(
    "document",
    [
        experiment(),
        experiment(optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
        experiment(dataset=toy("Noisy")),
        experiment(train={"engine": "stacked"}),
        demanding(optimizer={"name": "torch.optim:NAdam"}),
        demanding(optimizer={"name": "torch.optim:Adam", "fused": True}),
        experiment(
            optimizer={"name": "adam", "lr": 0.3},
            scheduler={"name": "plateau", "patience_epochs": 0},
            train={
                "epochs": 50,
                "batch_size": 40,
                "validation": 0.2,
                "early_stop": {"patience": 6},
            },
        ),
    ],
)
def test_every_kind_of_state_survives(document):
    whole = run(document)
    assert_same_run(resume(stopped_at(document, whole.steps - 3)), whole)


def test_the_loss_scale_survives(stand_in_backends, monkeypatch):
    monkeypatch.setattr("gpurun.optim.learner.LossScale.GROWTH_INTERVAL", 2)
    document = experiment(device="plain", train={"precision": "fp16", "epochs": 5})
    assert_same_run(resume(stopped_at(document, 11)), run(document))


def test_a_finished_run_extends_to_what_a_longer_one_gives():
    short, long = run(experiment()), run(experiment(train={"epochs": 4}))
    assert "It has finished" in cli("resume", short.id).stderr
    assert_same_run(cli_json("resume", short.id, "--set", "train.epochs=4"), long)
    assert run(short.path / "experiment.toml").weights_sha256 == long.weights_sha256


def test_a_schedule_shaped_by_the_length_points_to_start_from():
    first = run(experiment(scheduler="cosine"))
    assert "start_from" in cli("resume", first.id, "--set", "train.epochs=4", status=2).stderr
    assert "start_from" in cli("resume", first.id, "--set", "optimizer.lr=1", status=2).stderr
    assert cli_json("show", first.id)["weights_sha256"] == first.weights_sha256


def test_start_from_takes_a_run_or_a_file(here):
    first = run(experiment())
    torch.save(weights(first.path), "plain.pt")
    unchanging = experiment(seed=9, optimizer={"name": "sgd", "lr": 0})
    for origin in (first.id[:6], first.path, first.path / "model.safetensors", "plain.pt"):
        assert run(unchanging, start_from=origin).weights_sha256 == first.weights_sha256
    with pytest.raises(gpurun.InputError, match=r"1.weight has shape \(8, 4\) there and \(9, 4\)"):
        run(unchanging, start_from=first.id, **{"model.widths": [9]})


@pytest.mark.parametrize(
    "change", [{"train.engine": "eager"}, {"device.threads": 2}, {"device.name": "plain"}]
)
def test_under_other_conditions_it_goes_on_and_says_so(stand_in_backends, change):
    document = experiment(train={"precision": "fp64"})
    record = resume(stopped_at(document, 3), **change)
    assert "no longer bit-identical" in " ".join(record["notes"])
    torch.testing.assert_close(weights(record["path"]), weights(run(document).path))


def test_the_recorded_threads_are_used_again(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("gpurun_builtin.backends.machine.usable_cores", lambda: 2)
    folder = stopped_at(experiment(train={"engine": "eager"}), 3)
    monkeypatch.setattr("gpurun_builtin.backends.machine.usable_cores", lambda: 1)
    assert resume(folder)["threads"] == 2


def test_a_tiny_dense_run_keeps_to_one_thread_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr("gpurun_builtin.backends.machine.usable_cores", lambda: 2)
    document = experiment(model={"name": "mlp", "widths": [256, 256]}, train={"batch_size": 4})
    whole = run(document)
    assert (whole.record["threads"], run(document, **{"device.threads": 2}).record["threads"]) == (
        1,
        2,
    )
    assert_same_run(resume(stopped_at(document, 5)), whole)


@pytest.mark.parametrize(("seeds", "threads"), [(4, 1), (100, 2)])
def test_a_stack_takes_threads_by_the_work_of_all_its_seeds(monkeypatch, seeds, threads):
    monkeypatch.setattr("gpurun_builtin.backends.machine.usable_cores", lambda: 2)
    document = experiment(model={"name": "mlp", "widths": [100, 100]}, train={"batch_size": 4})
    with built(document, seeds) as training:
        training.start()
        assert (training.engine.name, torch.get_num_threads()) == ("stacked", threads)


def test_changed_data_and_a_changed_model_are_refused_and_nothing_is_lost():
    folder = stopped_at(experiment(), 3)
    with pytest.raises(gpurun.InputError, match="the data has changed"):
        resume(folder, **{"dataset.seed": 1})
    file = folder / "experiment.toml"
    original = file.read_text()
    file.write_text(original.replace("    8,", "    9,"))
    with pytest.raises(gpurun.InputError, match="the model does not fit the checkpoint"):
        resume(folder)
    file.write_text(original)
    assert_same_run(resume(folder), run(experiment()))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:99])]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage):
    document = experiment(train={"checkpoint_every_seconds": 0, "log_every_steps": 1})
    folder = stopped_at(document, 5)
    damage(folder / "checkpoint.safetensors")
    shutil.copytree(folder, lone := folder.with_name("lone"))
    record = resume(folder)
    assert "is damaged" in " ".join(record["notes"])
    assert_same_run(record, run(document))
    (lone / "checkpoint.previous.safetensors").unlink()
    assert "no whole checkpoint" in cli("resume", lone, status=2).stderr


LABELLED = """
import pathlib, torch

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(500, 4)
        self.labels = (self.inputs[:, 0] > 0).long()
        if pathlib.Path(__file__).with_name("flip").exists():
            self.labels[3] = 1 - self.labels[3]

    def __len__(self):
        return 500

    def __getitem__(self, row):
        return self.inputs[row], self.labels[row]
"""


@pytest.mark.parametrize("cache", [True, False])
def test_one_changed_label_of_a_dataset_is_noticed(here, cache):
    (here / "data.py").write_text(LABELLED)
    folder = stopped_at(experiment(dataset="data.py:Rows", train={"cache": cache}), 3)
    (here / "flip").touch()
    with pytest.raises(gpurun.InputError, match="the labels of its train rows differ"):
        resume(folder)
    (here / "flip").unlink()
    assert resume(folder, **{"train.cache": not cache})["status"] == "finished"
