"""Real Ray nodes, in namespaces with only loopback, whose end kills every process in them."""

import importlib.util
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import gpurun
import real_data
from gpurun_builtin.executors.ray import Resources, divide
from paced import STEPS, PacedProject
from support import (
    PROGRAM,
    XOR,
    cli,
    cli_json,
    experiment,
    finish,
    run,
    runs_dir,
    spawn,
    wait_until,
    wait_until_gone,
    write,
)

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]

NET = """
import os, time
from pathlib import Path
import torch
from helper import WIDTH

def rows():
    inputs = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    return inputs, (inputs[:, 0] > 0).long()

class Net(torch.nn.Sequential):
    def __init__(self, signs, mood="calm"):
        super().__init__(torch.nn.Linear(4, WIDTH), torch.nn.Dropout(), torch.nn.Linear(WIDTH, 2))
        self.signs, self.mood, self.steps = Path(signs), mood, 0

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps == 3:
            print("noise from a trial")
            seen = [os.environ.get("NODE"), Path(__file__).exists(), torch.get_num_threads()]
            with (self.signs / self.mood).open("a") as file:
                print(*seen, os.environ.get("CUDA_VISIBLE_DEVICES") or "-", file=file)
            with (self.signs / "processes").open("a") as file:
                print(os.getpid(), file=file)
            if self.mood == "spoils":
                os.environ["ASSERTED"] = "1"
            if self.mood == "fatal":
                os._exit(1)
            if self.mood == "cross":
                raise ValueError("the model gave up")
        if self.steps >= 3 and self.mood == "slow" and (self.signs / "hold").exists():
            time.sleep(0.5)
        return super().forward(x)
"""


class Cluster:
    def __init__(self, holder, folder):
        self.folder, self.started, self.address = folder, [], "127.0.0.1:6379"
        (first,) = psutil.Process(holder.pid).children()
        self.enter = ["nsenter", f"--target={first.pid}", "--net", "--pid", "--mount"]
        # Without this file, the head asks the clouds' metadata addresses where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.settings = {
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any system, this keeps Ray to 127.0.0.1.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def start(self, *command, **environment):
        process = spawn(*command, program=self.enter, env=os.environ | self.settings | environment)
        self.started.append(process)
        return process

    def node(self, name, cpus, gpus=0, hidden=()):
        hide = "".join(f"mount -t tmpfs none '{path}' && " for path in hidden)
        process = self.start(
            *("unshare", "--mount", "sh", "-c", f'{hide}exec "$@"', "sh", sys.executable),
            *(Path(__file__).with_name("ray_node.py"), cpus, gpus),
            *([] if name == "head" else [self.address]),
            NODE=name,
        )
        ready = next((line for line in process.stdout if line.startswith("ready")), None)
        assert ready, process.stderr.read()
        self.address = ready.split()[1]
        return process

    def gpurun(self, *arguments):
        return self.start(*PROGRAM, *arguments, "--json")

    def sweep(self, file, *arguments):
        return self.gpurun(
            "sweep", file, "--executor", "ray", "--address", self.address, *arguments
        )


def kill(node):
    processes = psutil.Process(node.pid).children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until_gone(processes)


@pytest.fixture
def cluster():
    if not importlib.util.find_spec("ray"):
        real_data.skip_or_fail("needs ray")
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "mount"))):
        real_data.skip_or_fail("needs unshare, nsenter, ip and mount")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        real_data.skip_or_fail("needs the permission to make namespaces")
    # `cat` ends when this process does, however that happens.
    script = "ip link set lo up && echo ready && cat; exit"
    # Not tmp_path, which is too long for the sockets that Ray puts in it.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        spawn("sh", "-c", script, program=UNSHARE, stdin=subprocess.PIPE) as holder,
    ):
        assert holder.stdout.readline() == "ready\n"
        made = Cluster(holder, Path(folder))
        yield made
        holder.stdin.close()
        for process in made.started:
            with process:
                pass


class Project:
    """The user's folder, and `signs`: the one place that both the trials and the test can see."""

    def __init__(self, root):
        self.signs, own = root / "signs", root / "own"
        self.hidden = [own, runs_dir()]
        for folder in (self.signs, *self.hidden):
            folder.mkdir()
        (own / "net.py").write_text(NET)
        (own / "helper.py").write_text("WIDTH = 8\n")
        document = experiment(
            model={"name": "net.py:Net", "signs": str(self.signs)},
            dataset={"name": "net.py:rows"},
            train={"epochs": 100, "engine": "eager"},
        )
        self.file = write(own, document)
        (self.signs / "hold").touch()

    def release(self):
        (self.signs / "hold").unlink()

    def starts(self, mood):
        """For each attempt: its node, whether it sees net.py, its threads and its GPU."""
        file = self.signs / mood
        return file.read_text().splitlines() if file.exists() else []


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def trial(sweep, index):
    return cli_json("show", Path(sweep["path"]) / sweep["trials"][index]["id"])


@pytest.mark.slow
@pytest.mark.system
def test_a_trial_outlives_its_node_and_gives_the_bits_of_a_local_run(cluster, project):
    cluster.node("head", 1, hidden=project.hidden)
    worker = cluster.node("worker", 1, hidden=project.hidden)
    process = cluster.sweep(project.file, "--set", "model.mood=slow", "--seeds", 2)
    wait_until(lambda: len(project.starts("slow")) == 2, process)
    kill(worker)
    project.release()
    sweep = json.loads(finish(process)[0])

    assert sorted(project.starts("slow")) == ["head False 1 -"] * 2 + ["worker False 1 -"]
    for seed in (0, 1):
        record = trial(sweep, seed)
        alone = run(project.file, **{"device.threads": 1, "seed": seed})
        assert (record["status"], record["weights_sha256"]) == ("finished", alone.weights_sha256)
        stored = json.loads(Path(sweep["path"], record["id"], "run.json").read_text())
        assert stored["path"] == record["path"]
    assert gpurun.load(record["path"])[0].out_features == 8

    vary = "model.mood=cross,calm,fatal"
    rows = json.loads(finish(cluster.sweep(project.file, "--vary", vary))[0])["trials"]
    assert [row["status"] for row in rows] == ["failed", "finished", "failed"]
    assert "ValueError: the model gave up" in rows[0]["error"]
    assert "3 times with no new step saved: its process was lost" in rows[2]["error"]
    assert (len(project.starts("cross")), len(project.starts("fatal"))) == (1, 3)


@pytest.mark.slow
@pytest.mark.system
def test_a_sweep_goes_on_after_a_signal_and_after_losing_every_node(cluster, project):
    cluster.node("head", 0)
    worker = cluster.node("worker", 2, hidden=project.hidden)
    process = cluster.sweep(project.file, "--vary", "model.mood=calm,slow", "--jobs", 1)
    wait_until(lambda: project.starts("slow"), process)
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)
    output, errors = finish(process, status=143)
    stopped = cli_json("show", "last")
    assert output == ""
    assert f"gpurun resume {stopped['id']}" in errors
    assert [row["status"] for row in stopped["trials"]] == ["finished", "waiting"]
    assert not list(cluster.folder.glob("gpurun-*"))

    # This needs both of the node's CPUs, so the cancelled trial has let go of them.
    process = cluster.gpurun("resume", "last")
    wait_until(lambda: len(project.starts("slow")) == 2, process)
    kill(worker)
    assert "has no live node with 2 CPUs for a trial" in finish(process, status=1)[1]

    # Ray counts a GPU that it is told of, and the trial itself runs on the CPU.
    cluster.node("spare", 2, gpus=1, hidden=project.hidden)
    project.release()
    sweep = json.loads(finish(cluster.gpurun("resume", "last"))[0])
    assert project.starts("calm") == ["worker False 2 -"]
    assert project.starts("slow") == ["worker False 2 -"] * 2 + ["spare False 2 0"]
    alone = run(project.file, **{"device.threads": 2}).weights_sha256
    assert [trial(sweep, index)["weights_sha256"] for index in (0, 1)] == [alone, alone]


@pytest.mark.slow
@pytest.mark.system
def test_a_trial_goes_on_from_its_checkpoint_where_the_runs_folder_is_shared(cluster, tmp_path):
    project = PacedProject(tmp_path, checkpoint_every_seconds=0.1)
    runs_dir().mkdir()
    cluster.node("head", 0)
    sharing = cluster.node("sharing", 1)
    process = cluster.sweep(project.file)
    project.wait_for_steps(8, process, count=3)
    psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)
    finish(process, status=143)
    stopped_at = len(project.steps(8))
    assert trial(cli_json("show", "last"), 0)["steps"] == stopped_at

    process = cluster.gpurun("resume", "last")
    project.wait_for_steps(8, process, count=3)
    # This one is sent the checkpoint.
    cluster.node("apart", 1, hidden=[runs_dir()])
    kill(sharing)
    project.release()
    sweep = json.loads(finish(process)[0])
    steps = project.steps(8)
    assert steps[: stopped_at + 2] == list(range(1, stopped_at + 3))
    # The kill may have come between a step and its save.
    assert len(steps) <= STEPS + 1
    assert trial(sweep, 0)["weights_sha256"] == project.local_weights(8)


@pytest.mark.slow
@pytest.mark.system
def test_a_gpus_worker_is_kept_until_its_device_is_spoilt(cluster, project, stand_in_backends):
    cluster.node("head", 1, gpus=1)
    flags = ("--device", "brittle", "--vary", "model.mood=first,second,spoils,after")
    rows = json.loads(finish(cluster.sweep(project.file, *flags))[0])["trials"]
    assert [row["status"] for row in rows] == ["finished", "finished", "failed", "finished"]
    first, second, spoils, after = (project.signs / "processes").read_text().split()
    assert first == second == spoils != after


@pytest.mark.slow
@pytest.mark.system
def test_a_missing_cluster_and_a_node_without_gpurun_are_explained(cluster):
    def refusal():
        output, errors = finish(cluster.sweep(XOR), status=1)
        assert output == ""
        assert "Traceback" not in errors
        return errors

    assert f"cannot reach a Ray cluster at {cluster.address}: Connection refused" in refusal()
    cluster.node("head", 1, hidden=[Path(gpurun.__file__).parent])
    assert f"lacks gpurun {gpurun.__version__}" in refusal()
    assert not list(runs_dir().glob("*"))


@pytest.mark.slow
@pytest.mark.system
def test_the_loss_of_the_head_ends_the_sweep(cluster, project):
    head = cluster.node("head", 1)
    process = cluster.sweep(project.file, "--set", "model.mood=slow")
    wait_until(lambda: project.starts("slow"), process)
    kill(head)
    output, errors = finish(process, status=1)
    assert output == ""
    assert "`gpurun resume` goes on" in errors
    assert cli_json("show", "last")["status"] == "interrupted"


@pytest.mark.parametrize(
    ("nodes", "jobs", "slots", "share"),
    [
        ([(8, 0), (4, 0)], None, 12, (1, 0)),
        ([(8, 0), (4, 0)], 99, 12, (1, 0)),
        ([(8, 0), (4, 0)], 4, 4, (2, 0)),
        ([(8, 0), (4, 0), (0, 0)], 1, 1, (4, 0)),
        ([(2, 0), (16, 4), (8, 1)], None, 5, (4, 1)),
        ([(2, 4)], None, 2, (1, 1)),
        ([(0, 1), (2, 0)], None, 2, (1, 0)),
    ],
)
def test_the_cluster_is_divided_among_the_trials(nodes, jobs, slots, share):
    assert divide([Resources(*node) for node in nodes], jobs) == (slots, share)


@pytest.mark.parametrize("address", [None, "local", "auto", "127.0.0.1:99999"])
def test_the_address_must_name_a_running_cluster(address, monkeypatch):
    # Should the check ever let one through, no Ray starts outside a namespace.
    monkeypatch.setitem(sys.modules, "ray", None)
    given = ["--address", address] if address else []
    errors = cli("sweep", XOR, "--executor", "ray", *given, status=2).stderr
    assert "executor.address" in errors
    assert ("HOST:PORT" if address else "required") in errors
