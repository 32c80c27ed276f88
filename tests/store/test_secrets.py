"""No token or password reaches a run's files, its report or its trackers."""

import json
import shutil
import sys

import pytest

import gpurun
from gpurun.contract import secrets
from support import cli, experiment, finish, resume, run, runs_dir, spawn, stopped_at, write

ISSUED = "hf_abcdefghij0123456789"


@pytest.mark.parametrize(
    ("secret", "template"),
    [
        *(
            ("s3cr3t", {name: "%"})
            for name in ("token", "hf_token", "api_key", "apiKey", "DB_PASS")
        ),
        ("pw", {"db_password": "%"}),
        ("pw", {"url": "postgres://me:%@host/db"}),
        ("p/w", {"url": "postgres://me@corp:%@host/db"}),
        ("pw", {"connection": "Server=db;Pwd=%;"}),
        ("s3cr3t", {"url": "https://host/rows.csv?page=2&access_token=%"}),
        ("s3cr3t%2B", {"url": "https://host/rows.csv?sv=1&sig=%"}),
        ("Basic s3cr3t", {"headers": {"Authorization": "%"}}),
        ("s3cr3t-s3cr3t", {"error": "refused Authorization: Bearer %"}),
        (ISSUED, {"url": "https://%@host/", "key": "%"}),
        ("s3cr3t", {"notes": ["% was refused"], "model": {"password": "%"}, "texts": {"%": 1}}),
        ("s3cr3t", {"command": ["--set", "model.token=%", "--set", "data={api-key = '%'}"]}),
        ("pw", {"key": "model.password", "value": "%", "text": "%"}),
    ],
)
def test_a_secret_is_masked_and_can_be_given_again(secret, template, monkeypatch):
    value = json.loads(json.dumps(template).replace("%", secret))
    masked = secrets.masked(value)
    variable = secrets.missing(masked)
    assert json.dumps(masked) == json.dumps(template).replace("%", f"${{secret:{variable}}}")
    assert secrets.masked(masked) == masked
    monkeypatch.setenv(variable, secret)
    assert secrets.restored(masked) == value


def test_what_only_looks_like_a_secret_stays(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "falsely")
    monkeypatch.setenv("SORT_KEY", "accuracy")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "mlflow")
    value = {
        "max_tokens": 5,
        "pad_token": "padding",
        "eos_token": "</s>",
        "token": "[CLS]",
        "tokenizer": "falsely",
        "sort_key": "balanced-accuracy",
        "trackers": ["mlflow"],
        "split_token": "|",
        "SOS_token": "SOS",
        "low_pass": "butterworth",
        "signature": "image->label",
        "text": "token=cat",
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


def test_a_sweep_does_not_vary_a_secret_that_it_could_not_read_again(document):
    with pytest.raises(gpurun.InputError, match="vary only those in the environment"):
        gpurun.sweep(document, vary={"dataset.password": ["first-one", "second-one"]})


HARMLESS = """import os
from torch.nn import LazyLinear
def later(token="", signature="", pad_token="nothing-at-all"):
    token = os.environ.get("HF_TOKEN")
    password = input("password: ") + ""
"""


@pytest.mark.parametrize(
    "line",
    [
        None,
        "HF_TOKEN = 'abcdefgh'",
        "os.environ['DB_PASSWORD'] = 'pw'",
        "os.getenv('HF_TOKEN', 'abcdefgh')",
        f"login('{ISSUED}')",
        "login(key='0123456789abcdef0123')",
        "connect({'password': 'pw'})",
        "connect('postgres://me:pw@host')",
    ],
)
def test_a_file_that_spells_one_out_gets_a_warning(here, capsys, line):
    (here / "net.py").write_text(f"{HARMLESS}    {line}\n")
    run(experiment(model={"name": "net.py:LazyLinear", "out_features": 3}))
    said = " ".join(capsys.readouterr().err.split())
    assert "code/net.py seems to hold a secret, in line 6" in said if line else not said


@pytest.mark.parametrize(
    ("variable", "value"), [("HF_AUTH", "planted-one"), ("HUB", "planted-0123456789abcdef")]
)
def test_a_notebooks_constant_from_the_environment_is_read_again(
    cell, monkeypatch, capsys, variable, value
):
    monkeypatch.setenv(variable, value)
    notebook = cell(
        f"import os, torch\nMINE = os.environ['{variable}']\n"
        "def net():\n    layer = torch.nn.Linear(4, 3)\n    layer.given = MINE\n    return layer"
    )
    result = run(experiment(model=notebook.net))
    assert not holding_a_secret(result.path)
    assert gpurun.load(result.id).given == value
    monkeypatch.delenv(variable)
    gpurun.load(result.id)
    assert f"since {variable} is not set" in capsys.readouterr().err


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
