"""Where a run came from. Never the environment's variables."""

import functools
import os
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from typing import Any


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@functools.cache
def gpurun_version() -> str:
    return metadata.version("gpurun-torch")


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
    """Untracked files do not make it dirty: the runs themselves usually are such."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), "(")
    if commit.startswith("("):
        return None
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}


def origin(folder: str) -> dict[str, Any]:
    """The command line, and the state of the repository that holds the experiment file."""
    git = git_state(folder)
    return {"command": list(sys.orig_argv), **({"git": git} if git else {})}
