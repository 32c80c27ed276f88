from gpurun.cli import common
from gpurun.views import text


@common.command
def command(call: common.Call) -> None:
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
