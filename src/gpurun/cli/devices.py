import functools
import sys
from dataclasses import asdict

from gpurun.cli import common
from gpurun.views import text


@common.command
def devices(call: common.Call) -> None:
    """List every backend and its devices; for one that cannot be used, the reason."""
    from gpurun.devices.selection import list_candidates

    found = [
        {
            "backend": candidate.backend_name,
            "id": candidate.device.id,
            "name": candidate.device.name,
            "available": candidate.device.available,
            "reason": candidate.device.reason,
        }
        for candidate in list_candidates(call.context().registry)
    ]
    rows = [
        (d["id"], "yes" if d["available"] else "no", d["name"] if d["available"] else d["reason"])
        for d in found
    ]
    call.result(found, lambda: text.table(rows, ("device", "usable", "name, or why not"), True))


@common.command
def doctor(call: common.Call) -> None:
    """Find out why a GPU is not used, or whether it computes right. Exits with 1 on a problem."""
    from gpurun.devices.doctor import examine
    from gpurun.devices.selection import build_backend
    from gpurun.process.context import data_dir

    context = call.context()
    registry = context.registry
    findings = examine(
        {
            e.component.name: functools.partial(build_backend, e)
            for e in registry.of_kind("backend")
        },
        {failure.plugin: failure.cause for failure in registry.failures},
        {"data folder": data_dir(), "runs folder": call.runs_dir},
    )
    # The findings above say why torch does not import.
    if "torch" in sys.modules:
        from gpurun.studies.device_check import check_training

        findings += check_training(context)
    rows = [(f.status, f.check, f.detail + (f"\nFix: {f.fix}" if f.fix else "")) for f in findings]
    call.result([asdict(finding) for finding in findings], lambda: text.table(rows, wrap_last=True))
    if any(finding.status == "problem" for finding in findings):
        sys.exit(1)
