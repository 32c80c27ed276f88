"""One command that starts a run, goes on with it or prints its result."""

import json
import signal

import pytest
import torch
from torch import nn

import gpurun
from gpurun.config.files import open_source
from gpurun.runner import launch
from gpurun.store import ids
from support import (
    _StopAt,
    assert_same_run,
    cli,
    cli_json,
    experiment,
    finish,
    host,
    logged_steps,
    posix_only,
    run,
    runs_dir,
    spawn,
    table,
    toy,
    two_ranks,
    wait_until,
    write,
)

NET = "import torch\ndef net(token=None):\n    return torch.nn.Linear(4, 3)\n"


def stopped(source, step=3, run_id="a"):
    with pytest.raises(gpurun.Interrupted):
        launch.start(open_source(source), host(_StopAt(step)), run_id=run_id)
    return runs_dir() / run_id


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@posix_only
def test_one_command_goes_on_with_its_run_and_then_prints_its_result(here):
    file = write(here, experiment())
    folder = stopped(file)
    result = cli("exp", file, "--id", "a", "--json")
    assert "Going on with a." in result.stderr
    record = json.loads(result.stdout)
    assert (record["id"], record["path"]) == ("a", str(folder))
    before = contents(folder)
    assert cli_json("exp", file, "--id", "a", "--set", "tags=[x]", "--set", "note=y") == record
    assert contents(folder) == before
    assert list(runs_dir().iterdir()) == [folder]
    assert_same_run(record, run(experiment()))


@pytest.mark.windows
def test_other_settings_are_refused_by_their_keys(here):
    document = experiment(scheduler="cosine", train={"clip_norm": 1})
    cli("exp", write(here, document), "--id", "a")
    before = contents(runs_dir())
    other = experiment(dataset=toy("blobs", rows=50), seed=1, train={"epochs": 1})
    for flags in ([], ["--dry-run"]):
        errors = cli("exp", write(here, other), "--id", "a", *flags, status=2).stderr
        lines = [line.strip() for line in errors.splitlines()[1:-2]]
        assert sorted(lines) == [
            "dataset.rows is unset, not 50",
            'scheduler.name is "cosine", not unset',
            "seed is 0, not 1",
            "train.clip_norm is 1.0, not unset",
            "train.epochs is 2, not 1",
        ]
    assert contents(runs_dir()) == before


def test_a_model_that_was_only_evaluated_is_not_a_trained_one():
    document = {"model": "mlp", "dataset": "xor", "device": "cpu"}
    gpurun.run(document, id="a", quiet=True)
    with pytest.raises(gpurun.InputError, match=r"\[train\] is in only one"):
        gpurun.run(document | {"train": {}}, id="a")


def test_the_same_settings_may_be_spelled_otherwise(here):
    first = cli_json("exp", write(here, experiment(seed=0)), "--id", "a")
    spelled = experiment(
        name="other", optimizer={}, train={"loss": "cross-entropy", "shuffle": True}
    )
    file = write(here, spelled, "other.toml")
    assert cli_json("exp", file, "--id", "a", "--set", "optimizer.lr=1e-2") == first


def test_a_flags_steps_replace_the_files_epochs_each_time(here):
    command = ("exp", write(here, experiment()), "--id", "a", "--set", "train.steps=3")
    assert cli_json(*command) == cli_json(*command)


def test_a_run_with_a_random_id_can_be_asked_for_too():
    first = run(experiment())
    assert gpurun.run(experiment(), id=first.id).record == first.record
    with pytest.raises(gpurun.InputError, match="seed is 0, not 2"):
        gpurun.run(experiment(), id=first.id, seed=2)


@posix_only
def test_a_run_takes_what_a_resume_can_change(here):
    file = write(here, experiment())
    stopped(file)
    record = cli_json("exp", file, "--id", "a", "--set", "train.checkpoint_every_seconds=5")
    assert record["experiment"]["train"]["checkpoint_every_seconds"] == 5
    longer = cli_json("exp", file, "--id", "a", "--set", "train.epochs=3")
    assert longer["weights_sha256"] == run(experiment(train={"epochs": 3})).weights_sha256
    assert "train.epochs is 3, not 2" in cli("exp", file, "--id", "a", status=2).stderr


def test_the_data_may_move_but_not_change(here):
    rows = {"x": range(40), "y": [number % 2 for number in range(40)]}
    (here / "a.csv").write_text(table(**rows))
    (here / "moved.csv").write_text(table(**rows))
    (here / "other.csv").write_text(table(**rows | {"x": range(0, 400, 10)}))
    # This model's defaults depend on the data.
    document = {"model": "table-net", "device": "cpu", "train": {"steps": 4}}
    file = write(here, document | {"dataset": {"name": "table", "path": "a.csv", "target": "y"}})
    first = cli_json("exp", file, "--id", "a")
    assert cli_json("exp", file, "--id", "a") == first
    refused = cli("exp", file, "--id", "a", "--set", "dataset.path=moved.csv", status=2)
    assert "dataset.path is" in refused.stderr
    (here / "a.csv").unlink()
    assert cli_json("exp", file, "--id", "a", "--set", "dataset.path=moved.csv") == first
    refused = cli("exp", file, "--id", "a", "--set", "dataset.path=other.csv", status=2)
    assert "the data has changed" in refused.stderr
    (here / "other.csv").replace(here / "a.csv")
    assert "the data has changed" in cli("exp", file, "--id", "a", status=2).stderr


def test_edited_code_is_refused_even_where_only_running_imports_it(here):
    (here / "net.py").write_text(NET + "__import__('helper')\n")
    (here / "helper.py").write_text("SCALE = 1\n")
    file = write(here, experiment(model="net.py:net"))
    first = cli_json("exp", file, "--id", "a")
    assert cli_json("exp", file, "--id", "a") == first
    (here / "helper.py").write_text("SCALE = 2\n")
    assert "other code in helper.py." in cli("exp", file, "--id", "a", status=2).stderr
    (here / "net.py").write_text(NET)
    assert "helper.py, net.py." in cli("exp", file, "--id", "a", status=2).stderr


@posix_only
def test_a_secret_is_given_again_by_the_command_and_is_never_stored(here):
    (here / "net.py").write_text(NET)
    (here / "calls.py").write_text(
        "import gpurun\ndef call(token):\n    assert token.startswith('hunter')\n"
        "    return gpurun.Callback()\n"
    )

    def with_token(token):
        callbacks = [{"name": "calls.py:call", "token": token}]
        return experiment(model={"name": "net.py:net", "token": token}, callbacks=callbacks)

    folder = stopped(write(here, with_token("hunter2hunter2")))
    result = cli("exp", write(here, with_token("hunter3hunter3")), "--id", "a", "--json")
    assert json.loads(result.stdout)["status"] == "finished"
    assert not [path for path, content in contents(folder).items() if b"hunter2" in content]
    assert not [path for path, content in contents(folder).items() if b"hunter3" in content]


@posix_only
def test_a_callers_objects_are_checked_and_its_module_gets_the_weights():
    class Net(nn.Module):
        def __init__(self, activation=torch.relu, dropout=0.0):
            super().__init__()
            torch.manual_seed(0)
            self.layers = nn.ModuleList([nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 2)])
            self.activation = activation

        def forward(self, rows):
            return self.layers[2](self.layers[1](self.activation(self.layers[0](rows))))

    rows = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    data = (rows, (rows[:, 0] > 0).long())

    def call(model, dataset=data):
        return gpurun.run(experiment(model=model, dataset=dataset), id="a", quiet=True)

    whole = Net()
    run(experiment(model=whole, dataset=data))
    stopped(experiment(model=Net(), dataset=data))
    for model in (Net(), Net()):
        call(model)
        torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(gpurun.InputError, match="the data has changed"):
        call(Net(), (rows + 1, data[1]))
    with pytest.raises(gpurun.InputError, match="other code in what came from Python"):
        call(Net(dropout=0.5))
    refused = Net(activation=torch.tanh)
    with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
        call(refused)
    torch.testing.assert_close(refused.state_dict(), Net().state_dict(), rtol=0, atol=0)


@pytest.mark.windows
@pytest.mark.parametrize(
    "run_id",
    [
        *("", ".", "..", "../a", "a/b", "a\\b", "c:a", "a b", "a*", "-a", ".a", "a.", "a\n", "é"),
        *("~", "nul", "CON.txt", "com1", "last", "x.3", "a" * 81, 3),
    ],
)
def test_an_unsafe_id_is_refused(run_id):
    with pytest.raises(gpurun.InputError, match=r"^id: "):
        gpurun.run(experiment(), id=run_id)
    assert not runs_dir().exists()


@pytest.mark.windows
@pytest.mark.parametrize("run_id", ["a", "7", "lr_0.1-b", "v1.2x", "console", "_a"])
def test_a_safe_id_is_taken(run_id):
    assert ids.check(run_id) == run_id


@pytest.mark.windows
@pytest.mark.parametrize("name", ["a", "a/notes.txt", "a/run.json", "a/code/net.py"])
def test_what_is_not_a_run_is_never_written_into(here, name):
    (runs_dir() / name).parent.mkdir(parents=True)
    (runs_dir() / name).write_text("{}")
    before = list(runs_dir().rglob("*"))
    cli("exp", write(here, experiment()), "--id", "a", status=2)
    assert list(runs_dir().rglob("*")) == before
    assert (runs_dir() / name).read_text() == "{}"


def test_wrong_input_and_a_dry_run_leave_no_folder(here):
    cli("exp", write(here, experiment()), "--id", "a", "--dry-run")
    cli("exp", write(here, experiment(model=toy("missing"))), "--id", "a", status=2)
    assert not runs_dir().exists()


@pytest.mark.windows
def test_a_run_that_was_killed_before_its_record_starts_again(here):
    with ids.claim(runs_dir(), "a") as folder:
        (folder / "code").mkdir()
        for name in ("code/.origin", "code/old.py", "experiment.toml"):
            (folder / name).write_text("half")
    assert_same_run(cli_json("exp", write(here, experiment()), "--id", "a"), run(experiment()))
    assert not (folder / "code" / "old.py").exists()
    (folder / "run.json").unlink()
    assert "lost its record" in cli("exp", "toy.toml", "--id", "a", status=2).stderr


@pytest.mark.slow
@posix_only
def test_of_processes_that_start_at_once_one_trains_and_after_a_kill_it_starts_again(here):
    train = {"epochs": 10**6, "log_every_steps": 1}
    file = write(here, experiment(train=train))
    processes = [spawn("exp", file, "--id", "a") for _ in range(3)]
    wait_until(lambda: sum(process.poll() is not None for process in processes) >= 2)
    (winner,) = [process for process in processes if process.poll() is None]
    for process in processes:
        if process is not winner:
            assert "another process" in finish(process, 2)[1]
    wait_until(lambda: logged_steps(runs_dir() / "a"), winner)
    winner.kill()
    finish(winner, -signal.SIGKILL)
    assert not list(runs_dir().glob("a/*.safetensors"))
    record = cli_json("exp", file, "--id", "a", "--set", "train.epochs=2")
    assert_same_run(record, run(experiment(train=train | {"epochs": 2})))


@pytest.mark.slow
@posix_only
def test_ranks_share_an_id(here):
    file = write(here, experiment())
    two_ranks("exp", file, "--id", "a")
    longer = ("exp", file, "--set", "train.epochs=3")
    record = json.loads(two_ranks(*longer, "--id", "a")[0])
    assert json.loads(two_ranks(*longer, "--id", "a")[0]) == record
    assert record["weights_sha256"] == json.loads(two_ranks(*longer)[0])["weights_sha256"]
