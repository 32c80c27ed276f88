"""Data that changes or goes away under a sweep, and failed trials that are tried again."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from support import TESTS, cli, cli_json, experiment, posix_only, run, runs_dir, toy, write

# A seed's first step does what the file cue-SEED says.
NET = """
import multiprocessing, os, pathlib, shutil, signal
import numpy as np
import torch

HERE = pathlib.Path(__file__).parent

class Net(torch.nn.Linear):
    def __init__(self, data, unbuildable=None):
        super().__init__(int(np.prod(data.input_shape)), data.outputs)
        self.seed = torch.initial_seed()
        if self.seed == unbuildable and any(HERE.glob("cue-*")):
            raise ValueError("not with this seed")

    def forward(self, x):
        if self.training and (cue := HERE / f"cue-{self.seed}").exists():
            act(cue)
        return super().forward(x.flatten(1))

def act(cue):
    if (action := cue.read_text()) == "raise":
        raise ValueError("the model gave up")
    cue.unlink()
    if action == "stop":
        os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    else:
        (HERE / "data").rename(HERE / "old")
    if action == "change":
        (HERE / "new").rename(HERE / "data")

def rows(context):
    stored = np.load(HERE / "data" / "rows.npz")
    order = np.random.default_rng(context.seed).permutation(60)
    return stored["x"][order], stored["y"][order]

def unseeded():
    return np.random.default_rng().random((60, 4), dtype="float32"), np.arange(60) % 2

def in_a_sets_order():
    codes = [int(word) for word in {str(number) for number in range(60)}]
    return torch.eye(60)[codes], torch.arange(60) % 2
"""
DATA = {
    "csv": {"name": "csv", "path": "data/rows.csv", "target": "y"},
    "npz": {"name": "npz", "path": "data/rows.npz"},
    "images": {"name": "image-folder", "path": "data/images"},
    "streamed": {"name": "image-folder", "path": "data/images", "max_memory_mb": 0},
    "own": {"name": "net.py:rows"},
}


def write_data(folder, seed):
    x, y = np.random.default_rng(seed).random((60, 4), dtype="float32"), np.arange(60) % 2
    for label in "pq":
        (folder / "images" / label).mkdir(parents=True)
    np.savez(folder / "rows.npz", x=x, y=y)
    lines = [f"{row[0]},{row[1]},{'pq'[label]}\n" for row, label in zip(x, y, strict=True)]
    (folder / "rows.csv").write_text("a,b,y\n" + "".join(lines))
    for number, row in enumerate(x):
        picture = Image.fromarray((row * 255).astype("uint8").reshape(2, 2))
        picture.save(folder / "images" / "pq"[number % 2] / f"{number}.png")


@pytest.fixture
def prepare(here):
    (here / "net.py").write_text(NET)
    write_data(here / "data", 0)
    write_data(here / "new", 1)

    def prepare(dataset, cue=None, **changes):
        if cue:
            seed, action = cue.split()
            (here / f"cue-{seed}").write_text(action)
        dataset = DATA.get(dataset, dataset)
        return write(here, experiment(**{"model": "net.py:Net", "dataset": dataset} | changes))

    return prepare


def put_back(here):
    shutil.rmtree(here / "data", ignore_errors=True)
    (here / "old").rename(here / "data")


def statuses(record=None):
    return [trial["status"] for trial in (record or cli_json("show", "last"))["trials"]]


def require_stopped(result, cause):
    assert cause in result.stderr
    stopped = cli_json("show", "last")
    assert f"gpurun resume {stopped['id']}" in result.stderr
    assert (stopped["status"], stopped["ahead"]) == ("interrupted", None)
    assert "failed" not in statuses(stopped)


def require_same_as_solo_runs(sweep):
    assert set(statuses(sweep)) == {"finished"}
    for trial in sweep["trials"]:
        folder = runs_dir() / sweep["id"] / trial["id"]
        alone = run(folder / "experiment.toml", **{"device.threads": 1})
        assert cli_json("show", folder)["weights_sha256"] == alone.weights_sha256


@pytest.mark.parametrize(
    ("dataset", "cue", "flags", "cause"),
    [
        ("npz", "0 change", [], "the data has changed"),
        ("own", "0 change", ["--jobs", 2, "--vary", "optimizer.lr=0.1,0.2"], "has changed"),
        (
            "images",
            "1 change",
            ["--vary", "optimizer.lr={low=0.1,high=1}", "--trials", 2],
            "has changed",
        ),
        ("npz", "2 change", ["--vary", "dataset.test_fraction=0.05,0.1"], "has changed"),
        ("streamed", "2 change", [], "has changed"),
        ("own", "0 remove", [], "rows.npz"),
        ("streamed", "1 remove", [], "images"),
    ],
)
def test_data_that_changes_or_goes_midway_stops_the_sweep(
    here, prepare, dataset, cue, flags, cause
):
    path = prepare(dataset, cue, device={"name": "cpu", "threads": 1})
    require_stopped(cli("sweep", path, "--seeds", 3, *flags, status=1), cause)
    put_back(here)
    require_same_as_solo_runs(cli_json("resume", "last"))


@pytest.mark.slow
@posix_only
def test_a_resume_waits_for_the_old_data_its_weights_and_its_device(here, prepare):
    first = run(prepare("csv"))
    shutil.copy(first.path / "model.safetensors", "first.safetensors")
    path = prepare("csv", "1 stop", start_from="first.safetensors")
    cli("sweep", path, "--set", "device.threads=1", "--seeds", 3, status=143)
    assert statuses() == ["finished", "interrupted", "waiting"]
    (here / "data").rename(here / "old")
    require_stopped(cli("resume", "last", status=1), "rows.csv does not exist")
    (here / "new").rename(here / "data")
    require_stopped(cli("resume", "last", status=1), "the data has changed")
    put_back(here)
    require_stopped(cli("resume", "last", "--device", "cpu:7", status=1), "no 'cpu:7'")
    (here / "first.safetensors").rename(here / "away")
    require_stopped(cli("resume", "last", status=1), "first.safetensors")
    (here / "away").rename(here / "first.safetensors")
    require_same_as_solo_runs(cli_json("resume", "last"))


@posix_only
def test_a_missing_plugin_fails_no_trial_of_a_search(prepare, stand_in_backends, monkeypatch):
    path = prepare("npz", "1 stop", device="brittle")
    cli("sweep", path, "--vary", "optimizer.lr=0.1,0.2", "--trials", 2, "--seeds", 2, status=143)
    with monkeypatch.context() as patch:
        patch.setenv("GPURUN_DISABLE_PLUGINS", "stand-ins")
        require_stopped(cli("resume", "last", status=1), "brittle")
    assert statuses(cli_json("resume", "last")) == ["finished"] * 4


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(("name", "is_noted"), [("unseeded", True), ("in_a_sets_order", False)])
@pytest.mark.cold
def test_data_that_is_random_without_a_seed_still_runs_and_resumes(prepare, name, is_noted):
    path = prepare(f"net.py:{name}", "1 stop")
    cli("sweep", path, "--vary", "optimizer.lr=0.1,0.2", "--seeds", 2, status=143)
    result = cli_json("resume", "last", "--jobs", 2)
    assert statuses(result) == ["finished"] * 4
    assert any("differs each time" in note for note in result["notes"]) == is_noted
    assert "different rows" not in result["verdict"]


def test_a_sweep_may_vary_its_data(prepare):
    flags = ["--vary", "dataset.path=data/rows.csv,new/rows.csv", "--seeds", 2, "--jobs", 2]
    result = cli_json("sweep", prepare("csv"), *flags)
    assert statuses(result) == ["finished"] * 4
    assert len({trial["fingerprint"] for trial in result["trials"]}) == 4
    assert "different rows" not in result["verdict"]


def test_a_sweep_of_the_first_release_is_held_to_its_trials_data(here):
    shutil.copytree(TESTS / "fixtures" / "format-1" / "project", here, dirs_exist_ok=True)
    (folder,) = here.glob("runs/*-sweep")
    for path in (*folder.rglob("*.json"), *folder.rglob("*.toml")):
        path.write_text(path.read_text().replace("/srv/example", here.as_posix()))
    shutil.rmtree(folder / f"{folder.name}.1")
    old = (here / "homes.csv").read_bytes()
    (here / "homes.csv").write_bytes(b"".join(old.splitlines(keepends=True)[:-1]))
    assert "the data has changed" in cli("resume", folder, status=1).stderr
    (here / "homes.csv").write_bytes(old)
    assert statuses(cli_json("resume", folder)) == ["finished"] * 4
    # As that release left a sweep whose data had changed.
    last = folder / f"{folder.name}.3" / "run.json"
    stored = json.loads(last.read_text())
    stored["data"]["fingerprint"] = "other"
    last.write_text(json.dumps(stored))
    mixed = cli_json("resume", folder)
    assert mixed["ahead"] is None
    assert "different rows" in mixed["verdict"]


@pytest.mark.parametrize("kind", [[], ["--trials", 2]], ids=["grid", "search"])
def test_the_summarys_own_commands_retry_failed_trials_and_show_the_best(here, prepare, kind):
    model = {"name": "net.py:Net", "unbuildable": 1}
    path, elsewhere = prepare("npz", "2 raise", model=model), here / "other runs"
    flags = ["--vary", "optimizer.lr=0.1,0.2", "--seeds", 3, "--runs-dir", elsewhere, *kind]
    failed = cli_json("sweep", path, *flags)
    assert statuses(failed) == ["finished", "failed", "failed"] * 2
    folders = [elsewhere / failed["id"] / trial["id"] for trial in failed["trials"]]
    assert [folder.exists() for folder in folders] == [True, False, True] * 2
    (here / "cue-2").unlink()
    (folders[5] / "run.json").write_text("{")
    untouched = (folders[0] / "run.json").read_bytes()
    plain = cli("resume", failed["path"])
    assert "4 failed" in plain.stdout
    retry, show = (line for line in plain.stdout.splitlines() if line.startswith("  gpurun"))
    result = cli_json(*shlex.split(retry)[1:])
    assert statuses(result) == ["finished"] * 6
    assert not any("error" in trial for trial in result["trials"])
    assert (folders[0] / "run.json").read_bytes() == untouched
    assert cli_json(*shlex.split(show)[1:])["id"] == failed["best"]["run"]
    assert "is for sweeps" in cli("resume", folders[0], "--retry-failed", status=2).stderr


def test_a_searchs_setting_that_cannot_be_built_is_a_failed_trial(here):
    (here / "net.py").write_text(
        "import torch\ndef net(a, b):\n    assert a + b < 2\n    return torch.nn.Linear(4, 3)"
    )
    path = write(here, experiment(model="net.py:net", dataset=toy("blobs")))
    result = cli_json(
        "sweep", path, "--vary", "model.a=0,1", "--vary", "model.b=0,1", "--trials", 4
    )
    failed = [trial["settings"] for trial in result["trials"] if trial["status"] == "failed"]
    assert (result["status"], failed) == ("finished", [{"model.a": 1, "model.b": 1}])


def test_a_worker_parses_a_table_once_for_all_its_seeds(here):
    (here / "rows.csv").write_text(
        "\n".join(["x,y", *(f"{n / 7},{'ab'[n % 2]}" for n in range(99))])
    )
    (here / "net.py").write_text(
        "import sys, torch\n"
        "if not hasattr(sys, 'is_watched'):\n"
        "    sys.is_watched = True\n"
        "    def note(event, arguments):\n"
        "        if event == 'open' and str(arguments[0]).endswith('rows.csv'):\n"
        f"            open({str(here / 'opened')!r}, 'a').write('.')\n"
        "    sys.addaudithook(note)\n"
        "def net(): return torch.nn.Linear(1, 2)"
    )
    dataset, opened = {"name": "csv", "path": "rows.csv", "target": "y"}, []
    path = write(here, experiment(model="net.py:net", dataset=dataset))
    for seeds in (1, 6):
        assert cli_json("sweep", path, "--seeds", seeds)["status"] == "finished"
        opened.append(len((here / "opened").read_text()))
        (here / "opened").unlink()
    assert opened[0] == opened[1]


@posix_only
def test_a_start_that_has_trained_on_stops_the_sweep(prepare):
    first = run(prepare("csv"))
    cli("sweep", prepare("csv", "1 stop", start_from="last"), "--seeds", 3, status=143)
    sweep = cli_json("show", "last")["id"]
    cli("resume", first.id, "--set", "train.epochs=5")
    assert "start_from names have changed" in cli("resume", sweep, status=1).stderr
    assert statuses(cli_json("show", sweep)) == ["finished", "finished", "waiting"]


def test_no_lead_is_claimed_on_rows_that_the_start_was_trained_on(prepare):
    first = run(path := prepare("npz"))
    flags = ["--vary", f"start_from=last,{first.id}", "--set=train.validation=0.3", "--seeds", 2]
    result = cli_json("sweep", path, *flags)
    assert (statuses(result), result["ahead"]) == (["finished"] * 4, None)
    assert "trained on rows that the seeds hold out" in result["verdict"]
    assert not any("Set seed" in note for note in result["notes"])


AUGMENTED = """
class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.labels, self.generator = np.load(HERE / "labels.npy"), np.random.default_rng()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.tensor(self.generator.normal(size=4)), int(self.labels[index])

def by_seed(context):
    return torch.eye(40), torch.tensor(np.load(HERE / f"labels-{context.seed}.npy"))
"""


@posix_only
def test_a_dataset_with_its_own_generator_is_held_to_its_labels_and_keeps_its_work(here, prepare):
    (here / "net.py").write_text(NET + AUGMENTED)
    np.save("labels.npy", labels := np.arange(40) % 2)
    cli("sweep", prepare("net.py:Augmented", "1 stop"), "--seeds", 3, status=143)
    np.save("labels.npy", 1 - labels)
    require_stopped(cli("resume", "last", status=1), "the data has changed")
    np.save("labels.npy", labels)
    result = cli_json("resume", "last")
    assert statuses(result) == ["finished"] * 3
    notes = cli_json("show", result["trials"][1]["id"])["notes"]
    assert any("not bit-identical" in note for note in notes)


def test_a_seeds_own_missing_file_fails_only_its_trials(here, prepare):
    (here / "net.py").write_text(NET + AUGMENTED)
    for seed in (0, 2):
        np.save(f"labels-{seed}.npy", np.arange(40) % 2)
    result = cli_json("sweep", prepare("net.py:by_seed"), "--seeds", 3)
    assert statuses(result) == ["finished", "failed", "finished"]


def test_a_trial_whose_files_changed_under_it_is_kept_aside(prepare):
    errors = cli("sweep", prepare("streamed", "1 change"), "--seeds", 3, status=1).stderr
    (kept,) = runs_dir().glob("*/set-aside/*")
    assert "set-aside/" in errors
    assert cli_json("show", kept)["status"] == "finished"
    assert len(cli_json("runs", "--trials")) == len(list(runs_dir().glob("*/*/run.json")))


def test_a_start_from_other_rows_in_the_same_file_gets_its_verdict(here, prepare):
    run(prepare("npz"))
    shutil.copytree(here / "new", here / "data", dirs_exist_ok=True)
    flags = ["--vary=optimizer.lr=0.1,0.2", "--set=train.validation=0.3", "--seeds", 2]
    result = cli_json("sweep", prepare("npz", start_from="last"), *flags)
    assert "hold out" not in result["verdict"]
