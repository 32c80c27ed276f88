"""Real processes: killed, interrupted, doubled and starved of disk."""

import functools
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpurun.store import catalog
from support import (
    callback,
    cli,
    cli_json,
    experiment,
    finish,
    given,
    history,
    logged_steps,
    posix_only,
    resume,
    run,
    runs_dir,
    spawn,
    started,
    stepping,
    stopped_at,
    toy,
    wait_until,
    write,
)

pytestmark = posix_only
KILLS = int(os.environ.get("GPURUN_TEST_KILLS", "6"))


def always_saving(epochs):
    return experiment(
        model=toy("Everything"),
        dataset=toy("pictures"),
        scheduler="cosine",
        preprocess={"flip": True},
        train={"epochs": epochs, "log_every_steps": 1, "checkpoint_every_seconds": 0},
    )


def with_two_optimizers(epochs):
    train = {"step_function": stepping("in_turns"), "loss": "cross-entropy", "workers": 2}
    return always_saving(epochs) | {
        "model": stepping("TwoParts"),
        "dataset": given("noisy"),
        "preprocess": {},
        "optimizers": {"head": {"name": "sgd", "lr": 0.1, "momentum": 0.9}},
        "callbacks": [{"name": "ema", "decay": 0.9}, callback("Sampler")],
        "train": always_saving(epochs)["train"] | train,
    }


def with_callbacks(epochs):
    callbacks = [callback("Averaged"), callback("HalvesTheRate")]
    return always_saving(epochs) | {"callbacks": callbacks, "scheduler": False}


@functools.cache
def never_stopped(job):
    whole = run(job(20), **{"train.checkpoint_every_seconds": 60})
    return whole.weights_sha256, history(whole.path)


@pytest.mark.parametrize("seed", range(KILLS))
def test_killed_at_a_random_point_a_run_resumes_to_the_same_weights(
    tmp_path, seed, record_property
):
    chance, job = (
        random.Random(seed),
        (always_saving, with_two_optimizers, with_callbacks)[seed % 3],
    )
    process, folder = started("exp", write(tmp_path, job(20)), "--quiet")
    step = chance.randrange(40)
    wait_until(lambda: logged_steps(folder) >= step, process)
    time.sleep(chance.uniform(0, 0.01))
    partial = folder / "checkpoint.safetensors.partial"
    # Every other kill is aimed at a checkpoint that is being written.
    while seed % 2 and process.poll() is None:
        if partial.exists():
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            if partial.exists():
                break
            process.send_signal(signal.SIGCONT)
    process.kill()
    finish(process, -signal.SIGKILL)
    record_property("killed_while_writing", partial.exists())
    assert cli_json("show", folder)["status"] == "interrupted"
    record = resume(folder, **{"train.checkpoint_every_seconds": 60})
    assert (record["weights_sha256"], history(folder)) == never_stopped(job)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_says_how_to_go_on_and_a_run_has_one_owner(tmp_path, number, status):
    process, folder = started(
        "exp", write(tmp_path, experiment(train={"epochs": 10**6})), "--quiet"
    )
    wait_until(lambda: logged_steps(folder), process)
    assert cli_json("show", folder)["status"] == "running"
    assert "running in another process" in cli("resume", folder, status=2).stderr
    process.send_signal(number)
    output, errors = finish(process, status)
    assert not output
    assert f"gpurun resume {folder.name}" in errors
    epochs = {"train.epochs": cli_json("show", folder)["epochs"] + 2}
    assert resume(folder, **epochs)["weights_sha256"] == run(experiment(), **epochs).weights_sha256


@pytest.mark.slow
@pytest.mark.cold
def test_what_a_library_writes_to_the_descriptor_stays_out_of_the_json(tmp_path):
    (tmp_path / "net.py").write_text(
        "import os, torch\n"
        "def net():\n"
        "    os.write(1, b'from C\\n')\n"
        "    return torch.nn.Linear(4, 3)\n"
    )
    file = write(tmp_path, experiment(model={"name": "net.py:net"}))
    output, errors = finish(spawn("exp", file, "--json"))
    assert json.loads(output)["status"] == "finished"
    assert "from C" in errors


@pytest.mark.slow
@pytest.mark.cold
def test_a_closed_pipe_does_not_cost_the_run(tmp_path):
    process = spawn("exp", write(tmp_path, experiment()))
    process.stderr.close()
    assert "finished" in process.stdout.read()
    process.wait()
    assert cli_json("show", "last")["status"] == "finished"


@pytest.mark.slow
def test_a_disk_that_takes_no_more_keeps_the_last_good_state():
    import resource

    document = always_saving(3)
    folder = stopped_at(document, 4)
    limit = (folder / "checkpoint.safetensors").stat().st_size // 2
    process = spawn(
        "resume",
        folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    errors = finish(process, 1)[1]
    assert "cannot write" in errors
    assert "Traceback" not in errors
    assert not list(folder.glob("*.partial"))
    assert resume(folder)["weights_sha256"] == run(document).weights_sha256


def test_runs_started_at_once_get_a_folder_each_even_if_their_names_collide(monkeypatch):
    chance = random.Random(0)
    monkeypatch.setattr("secrets.token_hex", lambda count: str(chance.randrange(25)))
    with ThreadPoolExecutor(20) as pool:
        folders = set(pool.map(lambda _: catalog.create(runs_dir(), "xor"), range(20)))
    assert len(folders) == len(list(runs_dir().iterdir())) == 20


@pytest.mark.slow
def test_an_ordinary_run_never_imports_the_compiler_and_has_the_libraries_bits(tmp_path):
    program = [sys.executable, "-X", "importtime", "-m", "gpurun"]
    output, imports = finish(spawn("exp", write(tmp_path, experiment()), "--json", program=program))
    assert " torch.nn\n" in imports
    assert not any(f" {name}\n" in imports for name in ("torch._dynamo", "torchvision", "pandas"))
    assert json.loads(output)["weights_sha256"] == run(experiment()).weights_sha256


def test_the_record_has_the_commit_and_no_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET_TOKEN", "hunter2-hunter2")
    path = write(tmp_path, experiment())

    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    git("init")
    git("add", ".")
    git("commit", "-m", "First")
    assert run(path).record["git"] == {"commit": git("rev-parse", "HEAD").strip(), "dirty": False}
    monkeypatch.chdir(tmp_path)
    assert cli_json("exp", "threshold")["git"] == run(path).record["git"]
    path.write_text(path.read_text() + "\n")
    result = run(path)
    assert result.record["git"]["dirty"]
    assert {"python", "torch", "gpurun", "gpurun-torch"} <= result.record["versions"].keys()
    assert not any(b"hunter2" in f.read_bytes() for f in result.path.rglob("*") if f.is_file())
