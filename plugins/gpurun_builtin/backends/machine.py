"""This machine's processor and memory, and how much of each this process may use.

On Linux, control groups (cgroups, v1 or v2) may limit both. Importing this imports no torch.
"""

import functools
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import gpurun

ROOT = Path("/")
# cgroup v1 writes "no limit" as a number just below 2**63.
_UNLIMITED_BYTES = 2**62


def read_kernel_file(path: Path) -> str:
    """Returns a file's text, or "" where the system has no such file or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    """Returns a value from macOS's kernel, or "" where there is none."""
    if sys.platform == "darwin":
        with suppress(OSError):
            command = ["/usr/sbin/sysctl", "-n", name]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


# The processor


def processor_name() -> str:
    name = ""
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
        elif sys.platform == "darwin":
            name = _sysctl("machdep.cpu.brand_string")
        else:
            match = re.search(r"model name\s*:(.*)", read_kernel_file(ROOT / "proc/cpuinfo"))
            if match:
                name = match[1]
    return " ".join(name.split()) or platform.machine() or "unknown processor"


def set_default_threads(activation: gpurun.Activation) -> None:
    """Gives torch a thread for each usable core, unless the run names a thread count.

    torch's own default ignores a container's quota.
    """
    import torch

    if not activation.threads:
        torch.set_num_threads(usable_cores())


def usable_cores(root: Path = ROOT) -> int:
    """Counts the physical cores, within the affinity, the cgroup quota and OMP_NUM_THREADS.

    Apple's efficiency cores do not count, as in torch's own default.
    """
    limits = [_physical_cores(root)]
    quota = cgroup_cpu_quota(root)
    if quota:
        limits.append(max(1, int(quota)))
    # The variable may hold one number for each level of nesting.
    omp_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if omp_threads.isdecimal() and int(omp_threads) > 0:
        limits.append(int(omp_threads))
    return min(limits)


def _physical_cores(root: Path) -> int:
    """Counts the physical cores that the process's affinity allows."""
    process = psutil.Process()
    allowed_cpus: list[int] = []
    if hasattr(process, "cpu_affinity"):  # macOS has no affinity.
        allowed_cpus = process.cpu_affinity()

    # On Linux, the logical CPUs of one core have the same list of siblings.
    sibling_lists = set()
    for cpu in allowed_cpus:
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        sibling_lists.add(read_kernel_file(topology / "thread_siblings_list"))
    if sibling_lists and "" not in sibling_lists:
        return len(sibling_lists)

    cores = _performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if allowed_cpus:
        return min(cores, len(allowed_cpus))
    return cores


def _performance_cores() -> int:
    """Counts the cores of the fastest kind, or returns 0 where the system does not rank them.

    torch splits an operation evenly, so a thread on a slow core would hold up the others.
    """
    count = _sysctl("hw.perflevel0.physicalcpu")
    if not count.isdecimal():
        return 0
    return int(count)


# Memory


@functools.cache
def _process(pid: int) -> psutil.Process:
    """Returns psutil's handle for a process, cached.

    Making one takes longer than asking it, and a sweep asks twice for each trial.
    """
    return psutil.Process(pid)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


def peak_bytes() -> int:
    """Returns the most that was resident since the process started, or since `reset_peak`."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux, ru_maxrss starts at the parent's peak.
    match = re.search(r"VmHWM:\s*(\d+) kB", read_kernel_file(ROOT / "proc/self/status"))
    if match:
        return int(match[1]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # macOS counts in bytes, and the others in KiB.
        peak *= 1024
    return peak


def reset_peak() -> None:
    """Resets the peak of resident memory. Only Linux can, and not in every sandbox."""
    if sys.platform == "linux":
        with suppress(OSError):
            (ROOT / "proc/self/clear_refs").write_text("5")


def free_bytes(root: Path = ROOT) -> int:
    """Returns the machine's available memory, within the cgroup limit."""
    available = psutil.virtual_memory().available
    allowed = cgroup_free_bytes(root)
    if allowed is None:
        return available
    return min(available, allowed)


# Control groups


def cgroup_cpu_quota(root: Path = ROOT) -> float | None:
    """Returns how many processors' worth of time the process may use, or None without a limit.

    loky.cpu_count reads only the topmost group, so it misses a Slurm job's or a systemd unit's
    quota. It also rounds up, and another thread count changes a run's last bits.
    """
    quotas = []
    for group in _cgroup_folders("cpu", root):
        numbers = _read_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:
            quota, period = numbers
            quotas.append(quota / period)
    return min(quotas, default=None)


def cgroup_free_bytes(root: Path = ROOT) -> int | None:
    """Returns the bytes that are left under the tightest limit, or None without a limit."""
    free = []
    for group in _cgroup_folders("memory", root):
        limit = _read_numbers(group, "memory.max", "memory.limit_in_bytes")
        if not limit or limit[0] >= _UNLIMITED_BYTES:
            continue
        usage = _read_numbers(group, "memory.current", "memory.usage_in_bytes")
        if usage:
            # Usage counts cached files, which the kernel gives up before it refuses an allocation.
            used = usage[0] - _cached_file_bytes(group)
            free.append(max(0, limit[0] - used))
    return min(free, default=None)


def _cgroup_folders(controller: str, root: Path) -> list[Path]:
    """Returns the folder of the process's own group, and those of its parents.

    A parent's limit binds too, and a container may see its own group only, at the top.
    """
    return _folders_of(read_kernel_file(root / "proc/self/cgroup"), controller, root)


@functools.cache
def _folders_of(memberships: str, controller: str, root: Path) -> list[Path]:
    folders = []
    for line in memberships.splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # v2 has one hierarchy for all controllers.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(name.lstrip("/"))
        folders += [mount / each for each in (group, *group.parents)]
    return folders


def _read_numbers(group: Path, *file_names: str) -> list[int]:
    """Returns the numbers in these files. "max" and "-1" mean "no limit", and are left out."""
    numbers = []
    for file_name in file_names:
        words = read_kernel_file(group / file_name).split()
        numbers += [int(word) for word in words if word.isdigit()]
    return numbers


def _cached_file_bytes(group: Path) -> int:
    lines = read_kernel_file(group / "memory.stat").splitlines()
    counters = dict(line.split() for line in lines)
    total = 0
    for key in ("active_file", "inactive_file"):
        # In v1, only the counter with this prefix includes the groups below.
        count = counters.get(f"total_{key}") or counters.get(key, "0")
        total += int(count)
    return total
