"""The commands `devices` and `doctor`."""

import functools
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from gpurun.cli import common
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.contract.backend import Finding


@common.command
def devices(call: common.Call) -> None:
    """List every backend and its devices; for one that cannot be used, the reason."""
    from gpurun.devices.selection import list_candidates

    listed = [
        {
            "backend": candidate.backend_name,
            "id": candidate.device.id,
            "name": candidate.device.name,
            "available": candidate.device.available,
            "reason": candidate.device.reason,
        }
        for candidate in list_candidates(call.context().registry)
    ]
    call.print_result(listed, lambda: _devices_table(listed))


def _devices_table(listed: list[dict[str, Any]]) -> str:
    rows = []
    for device in listed:
        if device["available"]:
            rows.append((device["id"], "yes", device["name"]))
        else:
            rows.append((device["id"], "no", device["reason"]))
    return text.table(rows, ("device", "usable", "name, or why not"), wrap_last=True)


@common.command
def doctor(call: common.Call) -> None:
    """Find out why a GPU is not used, or whether it computes right. Exits with 1 on a problem."""
    from gpurun.devices.doctor import examine
    from gpurun.devices.selection import build_backend
    from gpurun.process.context import data_dir

    context = call.context()
    registry = context.registry
    backends = {
        entry.component.name: functools.partial(build_backend, entry)
        for entry in registry.of_kind("backend")
    }
    plugin_failures = {failure.plugin: failure.cause for failure in registry.failures}
    folders = {"data folder": data_dir(), "runs folder": call.runs_dir}
    findings = examine(backends, plugin_failures, folders)
    # Otherwise the findings above say why torch does not import.
    if "torch" in sys.modules:
        from gpurun.studies.device_check import check_training

        findings += check_training(context)
    result = [asdict(finding) for finding in findings]
    call.print_result(result, lambda: _findings_table(findings))
    if any(finding.status == "problem" for finding in findings):
        sys.exit(1)


def _findings_table(findings: list["Finding"]) -> str:
    rows = []
    for finding in findings:
        detail = finding.detail
        if finding.fix:
            detail += f"\nFix: {finding.fix}"
        rows.append((finding.status, finding.check, detail))
    return text.table(rows, wrap_last=True)
