import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpurun
from gpurun.devices.doctor import examine
from gpurun_builtin.backends.cpu import CpuBackend
from gpurun_builtin.backends.cuda.backend import CudaBackend
from support import cli_json, runs_dir

BUILT_IN = {"cpu": CpuBackend, "cuda": CudaBackend}


def by_check(findings):
    return {finding.check: finding for finding in findings}


def test_the_checks_come_in_order_and_create_nothing(tmp_path):
    folders = {"data folder": tmp_path, "runs folder": tmp_path / "new" / "runs"}
    found = by_check(examine(BUILT_IN, {}, folders))
    first = ["card", "driver", "torch build", "torchvision", "kernel", "cpu", "plugins"]
    assert list(found) == [*first, *folders]
    assert {found[check].status for check in ("torchvision", "cpu", "plugins", *folders)} == {"ok"}
    assert list(tmp_path.iterdir()) == []


def test_a_machine_without_a_card_is_healthy():
    found = by_check(examine(BUILT_IN, {}, {}))
    if found["card"].detail != "no NVIDIA card found":
        pytest.skip("this machine has a card")
    assert all(finding.status != "problem" for finding in found.values())


class Rubbish(gpurun.Backend):
    def devices(self):
        return []

    def diagnose(self):
        return ["fine"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: sys.exit("bye"), "bye"), (Rubbish, "Finding")],
)
def test_a_broken_backend_does_not_stop_the_rest(build, cause):
    found = by_check(examine({"tpu": build, "cpu": CpuBackend}, {}, {}))
    assert (found["tpu"].status, found["cpu"].status) == ("problem", "ok")
    assert cause in found["tpu"].detail


def test_training_on_each_device_is_compared_with_the_cpu(stand_in_backends):
    findings = cli_json("doctor", status=1)
    found = {f["detail"].split()[0]: f for f in findings if f["check"] == "training"}
    assert {found[device]["status"] for device in ("cpu", "recorder", "remote")} == {"ok"}
    assert (found["wrong"]["status"], found["meta"]["status"]) == ("problem", "problem")
    assert "computes wrongly: a small CNN" in found["wrong"]["detail"]
    assert "cannot train a small model" in found["meta"]["detail"]
    assert "cards" not in found
    assert not runs_dir().exists()


def test_a_failed_plugin_is_a_problem():
    finding = by_check(examine({}, {"extras": "ImportError: no yaml"}, {}))["plugins"]
    assert finding.status == "problem"
    assert "no yaml" in finding.detail
    assert "GPURUN_DISABLE_PLUGINS=extras" in finding.fix


def test_a_file_in_a_folders_way_is_a_problem(tmp_path):
    (tmp_path / "file").touch()
    folders = {"data folder": tmp_path / "file", "runs folder": tmp_path / "file" / "runs"}
    found = by_check(examine({}, {}, folders))
    for check in folders:
        assert found[check].status == "problem"
        assert found[check].detail == f"{tmp_path / 'file'} is not a folder"


def test_read_only_is_a_note_for_data_and_a_problem_for_runs(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    folder = tmp_path / "locked"
    folder.mkdir(mode=0o555)
    if os.access(folder, os.W_OK):  # Permission bits don't bind root, or Windows.
        monkeypatch.setattr(Path, "touch", refuse)
    found = by_check(examine({}, {}, {"data folder": folder, "runs folder": folder}))
    assert (found["data folder"].status, found["runs folder"].status) == ("note", "problem")
    assert "GPURUN_RUNS_DIR" in found["runs folder"].fix


@pytest.mark.parametrize(
    ("package", "check"), [("torch", "torch build"), ("torchvision", "torchvision")]
)
def test_a_package_that_does_not_import_is_one_problem(tmp_path, package, check):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise OSError('libgone.so: not found')")
    code = """
import dataclasses, json
from functools import partial
from gpurun.contract.component import load_callable
from gpurun.devices.doctor import examine
from gpurun_builtin.backends import gpurun_backends

builders = {c.name: partial(load_callable(c.build), c.options()) for c in gpurun_backends()}
print(json.dumps([dataclasses.asdict(finding) for finding in examine(builders, {}, {})]))
"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    output = subprocess.check_output(
        [sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}
    )
    findings = [gpurun.Finding(**fields) for fields in json.loads(output)]
    (problem,) = [finding for finding in findings if "libgone.so" in finding.detail]
    assert (problem.check, problem.status) == (check, "problem")
    assert "Reinstall" in problem.fix
    assert by_check(findings)["cpu"].status == "ok"
