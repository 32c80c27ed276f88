"""The limits that Linux control groups, v1 or v2, put on this process. Elsewhere there are none."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# Version 1 writes "no limit" as a number just below 2**63.
_UNLIMITED = 2**62


def cpu_quota(root: Path = ROOT) -> float | None:
    """How many processors' worth of time the process may use."""
    # loky.cpu_count reads only the topmost group, so it misses a Slurm job's or a systemd unit's
    # quota. It also rounds up, and another thread count changes a run's last bits.
    quotas = []
    for group in _groups("cpu", root):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            quotas.append(quota[0] / quota[1])
    return min(quotas, default=None)


def free_memory(root: Path = ROOT) -> int | None:
    """The bytes left under the tightest limit."""
    room = []
    for group in _groups("memory", root):
        limit = _numbers(group, "memory.max", "memory.limit_in_bytes")
        if not limit or limit[0] >= _UNLIMITED:
            continue
        if usage := _numbers(group, "memory.current", "memory.usage_in_bytes"):
            room.append(max(0, limit[0] - usage[0] + _file_cache(group)))
    return min(room, default=None)


def read_text(path: Path) -> str:
    """A kernel file's text, empty where the system has no such file or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def _groups(controller: str, root: Path) -> Iterator[Path]:
    # A parent's limit binds too, and a container may see its own group only, at the top.
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    # "No limit" is written "max" or "-1", and so is left out.
    return [int(w) for file in files for w in read_text(group / file).split() if w.isdigit()]


def _file_cache(group: Path) -> int:
    # Usage counts cached files, which the kernel gives up before it refuses an allocation.
    stat = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
    keys = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{key}", stat.get(key, "0"))) for key in keys)
