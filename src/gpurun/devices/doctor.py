"""The checks behind `gpurun doctor`. They work when torch does not import."""

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from gpurun.contract.backend import Backend, Finding

# Each of these depends on those before it. Checks by other names follow.
_ORDER = ("card", "driver", "torch build", "torchvision", "kernel")
_DATA_FOLDER = "data folder"
_REINSTALL = "Reinstall torch and torchvision in one command, with the selector at pytorch.org."


def examine(
    backends: Mapping[str, Callable[[], Backend]],
    plugin_failures: Mapping[str, str],
    folders: Mapping[str, Path],
) -> list[Finding]:
    """Checks the backends, torchvision, the plugins and the folders, in the order to fix them."""
    findings = []
    for name, build in backends.items():
        findings += _check_backend(name, build)
    findings.append(_check_torchvision(findings))
    findings.sort(key=_place_in_order)
    findings += _check_plugins(plugin_failures)
    for check, path in folders.items():
        findings.append(_check_folder(check, path))
    return findings


def _place_in_order(finding: Finding) -> int:
    if finding.check in _ORDER:
        return _ORDER.index(finding.check)
    return len(_ORDER)


def _check_backend(name: str, build: Callable[[], Backend]) -> list[Finding]:
    try:
        findings = list(build().diagnose())
        if not all(isinstance(finding, Finding) for finding in findings):
            raise TypeError("diagnose() must return gpurun.Finding values")
    except (Exception, SystemExit) as error:
        detail = f"the {name} backend failed: {_describe(error)}"
        fix = "Update or uninstall the plugin that provides it; `gpurun plugins` names it."
        return [Finding(check=name, status="problem", detail=detail, fix=fix)]
    return findings


def _check_torchvision(earlier: list[Finding]) -> Finding:
    check = "torchvision"
    # Importing a half-loaded torch again gives a different error, which would mislead.
    if any(finding.check == "torch build" and finding.status == "problem" for finding in earlier):
        return Finding(check=check, status="note", detail="not checked until torch is put right")
    try:
        import torch
        import torchvision

        # A mismatched pair can import, and fail only at the first compiled operator.
        torchvision.ops.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
    except Exception as error:
        detail = f"torchvision does not work with this torch: {_describe(error)}"
        return Finding(check=check, status="problem", detail=detail, fix=_REINSTALL)
    detail = f"torchvision {torchvision.__version__} works with torch {torch.__version__}"
    return Finding(check=check, status="ok", detail=detail)


def _check_plugins(failures: Mapping[str, str]) -> list[Finding]:
    if not failures:
        return [Finding(check="plugins", status="ok", detail="all loaded")]
    return [
        Finding(
            check="plugins",
            status="problem",
            detail=f"{name} failed to load: {cause}",
            fix=f"Update or uninstall it, or set GPURUN_DISABLE_PLUGINS={name}.",
        )
        for name, cause in failures.items()
    ]


def _check_folder(check: str, path: Path) -> Finding:
    """Checks that the folder can be written to, or made if it does not exist yet."""
    path = path.absolute()
    nearest = _nearest_existing(path)
    variable = "GPURUN_DATA_DIR" if check == _DATA_FOLDER else "GPURUN_RUNS_DIR"
    fix = f"Set {variable} to a folder that you can write to."
    # Unlike Path.is_dir, this does not raise for a link into a forbidden folder.
    if not os.path.isdir(nearest):  # noqa: PTH112
        return Finding(check=check, status="problem", detail=f"{nearest} is not a folder", fix=fix)
    try:
        # Permission bits miss read-only mounts, quotas and Windows's access lists.
        probe = nearest / f".gpurun-{uuid.uuid4().hex}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        detail = f"cannot write to {path}: {error.strerror}"
        if check == _DATA_FOLDER:
            fix = f"Data already there can be used, but nothing can be downloaded. {fix}"
            return Finding(check=check, status="note", detail=detail, fix=fix)
        return Finding(check=check, status="problem", detail=detail, fix=fix)
    detail = str(path)
    if nearest != path:
        detail += " (made when first needed)"
    return Finding(check=check, status="ok", detail=detail)


def _nearest_existing(path: Path) -> Path:
    for candidate in (path, *path.parents):
        if os.path.lexists(candidate):
            return candidate
    return path


def _describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
