import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from gpurun_builtin.backends import machine

needs_affinity = pytest.mark.skipif(not hasattr(psutil.Process, "cpu_affinity"), reason="macOS")


@pytest.fixture(autouse=True)
def no_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def with_cgroups(root: Path, membership: str, files: dict[str, str]) -> Path:
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    return write(root, {"proc/self/cgroup": membership, **tree})


def write(root: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/a", {"other/cpu.max": "100000 100000"}, None),
        (
            "3:cpu,cpuacct:/docker/not-mounted",
            {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "50000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_cpu_quota(tmp_path, membership, files, quota):
    assert machine.cgroup_cpu_quota(with_cgroups(tmp_path, membership, files)) == quota


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job",
            {
                "job/memory.max": "1000",
                "job/memory.current": "900",
                "job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            },
        ),
        (
            "4:memory:/job",
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/memory.usage_in_bytes": "5000",
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/job/memory.usage_in_bytes": "900",
                "memory/job/memory.stat": "inactive_file 7\ntotal_inactive_file 300",
            },
        ),
    ],
)
def test_free_memory_is_within_the_limit_and_counts_cached_files(tmp_path, membership, files):
    assert machine.free_bytes(with_cgroups(tmp_path, membership, files)) == 400


def test_no_memory_limit(tmp_path):
    root = with_cgroups(tmp_path, "0::/", {"memory.max": "max", "memory.current": "900"})
    assert machine.cgroup_free_bytes(root) is None
    assert 0 < machine.free_bytes(root) <= psutil.virtual_memory().total


@pytest.mark.parametrize("quota", ["20000", "190000"])
def test_a_quota_rounds_down_but_not_to_nothing(tmp_path, quota):
    assert machine.usable_cores(with_cgroups(tmp_path, "0::/", {"cpu.max": f"{quota} 100000"})) == 1


@needs_affinity
def test_threads_of_one_core_count_once(tmp_path):
    allowed = psutil.Process().cpu_affinity()
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert machine.usable_cores(write(tmp_path, {name.format(n): "0-63" for n in allowed})) == 1
    apart = write(tmp_path, {name.format(n): str(n) for n in allowed})
    assert machine.usable_cores(apart) == len(allowed)


@pytest.mark.parametrize("value", ["1", " 1,4"])
def test_omp_num_threads_limits(monkeypatch, value):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert machine.usable_cores() == 1


@pytest.mark.parametrize("value", ["", "0", "-2", "many", "100000"])
def test_a_useless_omp_num_threads_is_ignored(monkeypatch, value):
    cores = machine.usable_cores()
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert machine.usable_cores() == cores <= os.cpu_count()


@needs_affinity
def test_affinity_limits_and_nothing_heavy_is_imported_early():
    code = """
import sys
import gpurun_builtin.backends as plugin
assert [component.name for component in plugin.gpurun_backends()] == ["cpu", "cuda", "mps"]
assert not {"torch", "psutil", "pynvml"} & set(sys.modules)
import psutil
from gpurun_builtin.backends.machine import usable_cores
psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
assert usable_cores() == 1
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("system", "answer", "cores"), [("darwin", "6\n", 6), ("darwin", "", 10), ("win32", "6\n", 10)]
)
def test_a_macs_efficiency_cores_do_not_count(tmp_path, monkeypatch, system, answer, cores):
    def sysctl(command, **options):
        assert command == ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return SimpleNamespace(stdout=answer)

    without_affinity = SimpleNamespace(Process=object, cpu_count=lambda logical: 10)
    monkeypatch.setattr(machine, "psutil", without_affinity)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(machine, "subprocess", SimpleNamespace(run=sysctl))
    assert machine.usable_cores(tmp_path) == cores
