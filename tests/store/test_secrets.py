"""No token or password reaches a run's files, its report or its trackers."""

import shutil
import sys

import pytest

import gpurun
from gpurun.contract import secrets
from support import cli, experiment, finish, resume, run, runs_dir, spawn, stopped_at, write


@pytest.mark.parametrize(
    "value",
    [
        *({name: "s3cr"} for name in ("token", "hf_token", "api_key", "apiKey", "db_password")),
        {"url": "postgres://me:s3cr@host/db"},
        {"url": "https://host/rows.csv?page=2&access_token=s3cr"},
        {"headers": {"Authorization": "Bearer s3cr"}},
        {"notes": ["s3cr3t was refused"], "model": {"password": "s3cr3t"}},
        {"command": ["--set", "model.token=s3cr", "--set", 'data={api-key = "s3cr"}']},
        {"key": "model.token", "value": "s3cr", "text": "s3cr"},
    ],
)
def test_a_secret_is_masked_and_can_be_given_again(value, monkeypatch):
    masked = secrets.masked(value)
    assert "s3cr" not in repr(masked)
    assert secrets.masked(masked) == masked
    with pytest.raises(gpurun.InputError, match="variable GPURUN_SECRET_") as refused:
        secrets.require(masked)
    variable = str(refused.value).split()[-1].rstrip(".")
    secret = next(text for text in ("s3cr3t", "Bearer s3cr", "s3cr") if text in repr(value))
    monkeypatch.setenv(variable, secret)
    assert secrets.restored(masked) == value


def test_what_only_looks_like_a_secret_stays(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "falsely")
    value = {
        "max_tokens": 5,
        "pad_token": "padding",
        "eos_token": "</s>",
        "token": "[CLS]",
        "tokenizer": "falsely",
        "sort_key": "length",
        "url": "https://me@host:8080/a:b@c",
        "notes": ["Set train.steps=100 or pad_token=none"],
    }
    assert secrets.masked(value) == value


PARTS = """
import os, torch

def rows(hf_token, url, password):
    given = hf_token, url, password
    assert given == (os.environ["MY_HUB"], "https://me:" + "planted-url@host/", "planted-typed")
    inputs = torch.randn(48, 4)
    return inputs, inputs[:, :3].argmax(1)
""".replace('"planted-', '"planted" "-')
DATASET = {
    "name": "parts.py:rows",
    "hf_token": "planted-environment",
    "url": "https://me:planted-url@host/",
    "password": "planted-typed",
}


@pytest.fixture
def document(here, monkeypatch):
    (here / "parts.py").write_text(PARTS)
    monkeypatch.setenv("MY_HUB", "planted-environment")
    return experiment(dataset=DATASET)


def holding_a_secret(*folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if b"planted-" in file.read_bytes()]


def test_a_resume_reads_the_environment_again_and_asks_for_the_rest(document, monkeypatch):
    whole, folder = run(document), stopped_at(document, 3)
    assert whole.experiment["dataset"]["hf_token"] == "${secret:MY_HUB}"
    cli("predict", folder, "--values", "1,2,3,4")
    assert "GPURUN_SECRET_URL_PASSWORD" in cli("resume", folder, status=2).stderr
    monkeypatch.setenv("GPURUN_SECRET_URL_PASSWORD", "planted-url")
    assert "dataset.password: a run stores no secret" in cli("resume", folder, status=2).stderr
    resumed = resume(folder, **{"dataset.password": "planted-typed"})
    assert resumed["weights_sha256"] == whole.weights_sha256
    assert not holding_a_secret(runs_dir())


def test_a_sweep_and_a_bench_hold_none_and_the_sweep_goes_on(document, here, monkeypatch):
    file = write(here, document | {"dataset": DATASET | {"password": "x"}})
    flag = ("--set", "dataset.password=planted-typed")
    printed = cli("sweep", file, *flag, "--seeds", "2", "--json").stdout
    (folder,) = runs_dir().iterdir()
    saved = ("--save", runs_dir() / "bench.json")
    cli("bench", file, *flag, "--contenders", "device.name=cpu", "--repeats", "2", *saved)
    assert "planted-" not in printed
    assert not holding_a_secret(runs_dir())
    shutil.rmtree(next(folder.glob("*.1")))
    record = folder / "sweep.json"
    record.write_text(record.read_text().replace('"finished"', '"interrupted"'))
    asked = cli("resume", folder, status=2).stderr
    for variable in [word.rstrip(".") for word in asked.split() if "GPURUN_SECRET" in word]:
        monkeypatch.setenv(variable, "planted-url" if "URL" in variable else "planted-typed")
    assert [each["status"] for each in gpurun.resume(folder).record["trials"]] == ["finished"] * 2


def test_a_file_that_spells_one_out_gets_a_warning(here, capsys):
    (here / "net.py").write_text(
        "import os\nfrom torch.nn import LazyLinear\npad_token = 'none'\n"
        "token = os.environ.get('TOKEN')\nHF_TOKEN = 'abcdef'\n"
    )
    run(experiment(model={"name": "net.py:LazyLinear", "out_features": 3}))
    said = " ".join(capsys.readouterr().err.split())
    assert "code/net.py holds a secret: line 5 has a value for HF_TOKEN" in said


SCRIPT = """
import os, gpurun, torch
KEY = os.environ["SERVICE_TOKEN"]
HEADERS = {"Authorization": f"Bearer {KEY}"}

def rows(password):
    assert HEADERS["Authorization"].endswith(os.environ["SERVICE_TOKEN"]) and KEY
    inputs = torch.randn(48, 4)
    return inputs, inputs[:, :3].argmax(1)

class Tells(gpurun.Callback):
    def on_finish(self, run):
        run.log_text("asked", f"with {KEY}")

trackers = [
    {"name": "mlflow", "tracking_uri": "sqlite:///tracked/mlflow.db"},
    "wandb",
    {"name": "diary", "path": "diary", "fails_in": "log", "failure": os.environ["SERVER"]},
]
dataset = {"name": rows, "password": os.environ["ANY_NAME"]}
job = {"model": "mlp", "dataset": dataset, "callbacks": [Tells], "train": {"epochs": 1}}
gpurun.report(gpurun.run(job | {"trackers": trackers}), output="tracked/report.html")
"""


@pytest.mark.slow
def test_none_reaches_the_run_the_report_or_a_tracker(here, monkeypatch, stand_in_backends):
    (here / "job.py").write_text(SCRIPT)
    (here / "tracked").mkdir()
    monkeypatch.setenv("SERVICE_TOKEN", "planted-global")
    monkeypatch.setenv("ANY_NAME", "planted-option")
    monkeypatch.setenv("SERVER", "no answer from http://me:planted-error@127.0.0.1/api")
    arguments = ("job.py", "planted-first", "--key", "planted-second", "--auth=planted-third")
    finish(spawn(*arguments, program=[sys.executable]))
    record = gpurun.show("last").record
    assert record["command"][1:] == ["job.py", "***", "--key", "***", "--auth=***"]
    assert [note.split()[2] for note in record["notes"] if "tracker" in note] == ["'diary'"]
    assert list(runs_dir().glob("*/wandb/offline-run-*/*.wandb"))
    assert not holding_a_secret(runs_dir(), here / "tracked", here / "mlruns")
    longer = ("resume", "last", "--set", "train.epochs=2", "--set", "trackers=[]")
    cli(*longer)
    monkeypatch.delenv("SERVICE_TOKEN")
    longer = ("resume", "last", "--set", "train.epochs=3")
    assert "environment variable SERVICE_TOKEN" in cli(*longer, status=2).stderr
