"""Ways to run gpurun in tests, and small experiments to run."""

import copy
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import tomli_w
import torch
from click.testing import CliRunner

import gpurun
import warm
from gpurun.cli import cli as root_command
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from gpurun.process.context import Observer, RunContext
from gpurun.runner import launch
from gpurun.store.folder import RunFolder
from gpurun.studies.sweep.grid import make_grid
from gpurun.studies.sweep.plan import make_plan

TESTS = Path(__file__).parent
EXPERIMENTS = TESTS.parent / "experiments"
XOR = EXPERIMENTS / "xor.toml"
TOYS = TESTS / "toys.py"
PROGRAM = [sys.executable, "-m", "gpurun"]

spawned = []
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def toy(name, **options):
    return {"name": f"{TOYS}:{name}", **options}


def own(name, **options):
    return {"name": f"{TESTS / 'toy_outputs.py'}:{name}", **options}


def stateful(name, **options):
    return {"name": f"{TESTS / 'toy_state.py'}:{name}", **options}


def given(name, **options):
    return {"name": f"{TESTS / 'toy_data.py'}:{name}", **options}


def stepping(name, **options):
    return {"name": f"{TESTS / 'toy_steps.py'}:{name}", **options}


def callback(name, **options):
    return {"name": f"{TESTS / 'toy_callbacks.py'}:{name}", **options}


def experiment(**changes):
    """A quick classification on the CPU. `train` is merged; the other tables are replaced."""
    train = {"epochs": 2, "batch_size": 16, **changes.pop("train", {})}
    if "steps" in train:
        del train["epochs"]
    return {
        "name": "toy",
        "model": {"name": "mlp", "widths": [8]},
        "dataset": toy("blobs"),
        "device": {"name": "cpu"},
        "optimizer": {"name": "adam", "lr": 0.01},
        "train": train,
        **changes,
    }


def write(folder, document, name="toy.toml"):
    (path := folder / name).write_text(tomli_w.dumps(document), encoding="utf-8")
    return path


def table(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def copy_project(fixture, folder):
    """Copies a user's folder from the fixtures, as if its runs had been made in `folder`."""
    shutil.copytree(fixture, folder, dirs_exist_ok=True)
    for path in (*folder.rglob("*.json"), *folder.rglob("*.toml"), *folder.rglob(".origin")):
        path.write_bytes(path.read_bytes().replace(b"/srv/example", folder.as_posix().encode()))
    return folder


def run(document, **overrides):
    return gpurun.run(document, overrides, quiet=True)


def runs_dir():
    return Path(os.environ["GPURUN_RUNS_DIR"])


def host(observer=None):
    return RunContext(registry=discover(), runs_dir=runs_dir(), observer=observer or Observer())


def plan_of(source, vary=None):
    return make_plan([make_grid(source, vary or {}, discover())], {"name": "local"})


def as_released(plan):
    """A stored plan in the form of release 0.2.0, which had one grid."""
    [grid] = plan.pop("grids")
    del plan["ranks"], grid["trials"]
    return plan | grid


def history(path):
    return [line.as_json() for line in RunFolder(Path(path)).history()]


def weights(path):
    from safetensors.torch import load_file

    return load_file(Path(path) / "model.safetensors")


@contextmanager
def built(document, seeds=1, overrides=None):
    from gpurun.runtime.runtime import open_runtime
    from gpurun.training.build import build

    own = host()
    resolved = resolve(open_source(document).overridden(overrides or {}), own.registry)
    with open_runtime(resolved, own) as runtime:
        yield build(resolved, runtime, seeds=seeds)


class _StopAt(Observer):
    def __init__(self, step):
        self.step = step

    def stepped(self, step, epoch, metrics):
        if step == self.step:
            signal.raise_signal(signal.SIGTERM)


def stopped_at(document, step, overrides=None):
    """The folder of a run that a real signal stopped at this step."""
    before = set(runs_dir().glob("*"))
    with pytest.raises(gpurun.Interrupted, match=f"at step {step}\\."):
        launch.start(open_source(document).overridden(overrides or {}), host(_StopAt(step)))
    (folder,) = set(runs_dir().glob("*")) - before
    return folder


def resume(folder, **overrides):
    return launch.resume(RunFolder(Path(folder)), overrides, host()).as_json()


def assert_same_run(record, whole):
    assert record["status"] == "finished"
    assert record["weights_sha256"] == whole.weights_sha256
    assert record["metrics"] == whole.metrics
    assert history(record["path"]) == history(whole.path)


def assert_resumes_exactly(document, steps=None):
    """Stopped at each of these steps, or at every one. Returns the run that never stopped."""
    whole = run(document)
    for step in steps or range(1, whole.steps):
        record = resume(stopped_at(document, step))
        assert_same_run(record, whole)
        assert record["notes"] == whole.record["notes"]
        # The next resume reads this.
        assert record["experiment"] == whole.record["experiment"]
    return whole


def first_model(document):
    """A copy of the model that the run begins with, for a plain loop."""
    with built(document) as training:
        return copy.deepcopy(training.learner.model)


def assert_weights_are(result, model):
    torch.testing.assert_close(weights(result.path), model.state_dict(), rtol=1e-9, atol=1e-11)


def logged_steps(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def cli(*arguments, status=0):
    """In this process."""
    result = CliRunner().invoke(root_command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.stderr
    return result


def cli_json(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(cli(*arguments, "--json", status=status).stdout, parse_constant=refuse)


def spawn(*arguments, program=PROGRAM, **options):
    """A real process, leading its own process group, as a shell would start it."""
    if warm.is_on and program is PROGRAM and not options:
        spawned.append(process := warm.Command(list(map(str, arguments))))
        return process
    process = subprocess.Popen(
        [*program, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="backslashreplace",
        start_new_session=True,
        **options,
    )
    spawned.append(process)
    return process


def started(*arguments):
    """A real process, and the folder of the run that it has begun."""
    before = set(runs_dir().glob("*/run.json"))
    process = spawn(*arguments)
    (record,) = wait_until(lambda: set(runs_dir().glob("*/run.json")) - before, process)
    return process, record.parent


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(*arguments, ranks=2, status=0, max_restarts=0):
    """Real ranks, which talk over Linux's loopback device."""
    program = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={_free_port()}"),
        *(f"--max-restarts={max_restarts}", "-m", "gpurun"),
    ]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return finish(spawn(*arguments, "--json", program=program, env=environment), status)


def two_ranks(*arguments, status=0):
    """The processes that torchrun would start, without its seconds of start-up."""
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    for rank in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items():
                patch.setenv(name, str(value))
            processes.append(spawn(*arguments, "--json"))
    outputs, errors = zip(*(finish(process, status) for process in processes), strict=True)
    return "".join(outputs), "".join(errors)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert not process or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)))
