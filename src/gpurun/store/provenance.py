"""Describes where a run came from: time, machine, libraries, command and commit."""

import functools
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@functools.cache
def gpurun_version() -> str:
    return metadata.version("gpurun-torch")


def versions() -> dict[str, str]:
    """Returns the version of Python, of gpurun, and of each distribution that has been imported."""
    found = {"python": platform.python_version(), "gpurun": gpurun_version()}
    if "torch" in sys.modules:
        # Only this names the build.
        found["torch"] = str(sys.modules["torch"].__version__)
    imported = sys.modules.keys()
    for folder in filter(os.path.isdir, sys.path):
        with suppress(OSError):
            for info, packages in _distributions_in(folder, os.stat(folder).st_mtime_ns):  # noqa: PTH116
                if not imported.isdisjoint(packages):
                    found.setdefault(*_name_and_version(info))
    return found


@functools.lru_cache(maxsize=64)
def _distributions_in(folder: str, changed_at: int) -> list[tuple[Path, set[str]]]:
    """Lists a folder's distributions, each with its top-level modules.

    importlib.metadata.packages_distributions gives the same, and takes a second for it.
    """
    distributions = []
    for info in sorted(Path(folder).glob("*.*-info")):
        packages = {re.split(r"[-.]", info.name)[0].lower()}
        with suppress(OSError):
            if (info / "top_level.txt").exists():
                packages.update((info / "top_level.txt").read_text(encoding="utf-8").split())
            elif not any(Path(folder, name).is_dir() for name in packages):
                paths = (info / "RECORD").read_text(encoding="utf-8")
                packages.update(
                    re.findall(r"^(?!__pycache__)(\w+)(?:/|\.py,)", paths, re.MULTILINE)
                )
        distributions.append((info, packages))
    return distributions


@functools.cache
def _name_and_version(info: Path) -> tuple[str, str]:
    name, _, version = info.stem.partition("-")
    with suppress(OSError, TypeError), (info / "METADATA").open("rb") as file:
        head = file.read(1024).decode(errors="replace")
        fields = dict(re.findall(r"^(Name|Version): (\S+)", head, re.MULTILINE))
        return fields.get("Name", name), fields.get("Version", version)
    return name, version.partition("-")[0]


@functools.cache
def hardware() -> dict[str, Any]:
    import psutil

    return {
        "system": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def git_state(folder: str) -> dict[str, Any] | None:
    """Returns the commit that is checked out, and whether files have changed since.

    Untracked files are not counted, since the runs themselves usually are untracked. The result
    is None outside a repository, and before its first commit.
    """
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commits = [line.split()[2] for line in lines if line.startswith("# branch.oid ")]
    if not commits or commits[0] == "(initial)":
        return None
    is_dirty = any(not line.startswith("#") for line in lines)
    return {"commit": commits[0], "dirty": is_dirty}


def _command_line(is_gpuruns: bool) -> list[str]:
    """Returns the command. A script's arguments may be secrets, so only its flags stay."""
    command = list(sys.orig_argv)
    if is_gpuruns:
        return command
    # Not by sys.argv, which a script may have changed.
    start = _first_argument(command)
    return command[:start] + [_without_value(word) for word in command[start:]]


def _first_argument(command: list[str]) -> int:
    """Returns the position of the first word after Python's flags and the script's name."""
    for position, word in enumerate(command[1:], 1):
        if word.startswith("-"):
            continue
        if "-c" in command[:position]:
            # The code itself may hold a secret.
            return position
        return position + 1
    return 1


def _without_value(word: str) -> str:
    flag = re.fullmatch(r"(--[\w-]+|-\w)(=.*)?", word, re.DOTALL)
    if not flag:
        return "***"
    if flag[2]:
        return f"{flag[1]}=***"
    return word


def origin(folder: str, is_a_command: bool) -> dict[str, Any]:
    """Returns the command line, and the state of the repository that holds the experiment file."""
    fields: dict[str, Any] = {"command": _command_line(is_a_command)}
    git = git_state(folder)
    if git:
        fields["git"] = git
    return fields
