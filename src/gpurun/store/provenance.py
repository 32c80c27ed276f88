"""Describes where a run came from: time, machine, command and commit.

It never reads the environment's variables.
"""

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


def origin(folder: str) -> dict[str, Any]:
    """Returns the command line, and the state of the repository that holds the experiment file."""
    fields: dict[str, Any] = {"command": list(sys.orig_argv)}
    git = git_state(folder)
    if git:
        fields["git"] = git
    return fields
