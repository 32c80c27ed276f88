from gpurun.cli import common
from gpurun.views import text


@common.command
def command(call: common.Call) -> None:
    """List every backend and its devices; for one that cannot be used, the reason."""
    from gpurun.devices import offers

    found = [
        {
            "backend": offer.backend_name,
            "id": offer.device.id,
            "name": offer.device.name,
            "available": offer.device.available,
            "reason": offer.device.reason,
        }
        for offer in offers(call.host().registry)
    ]
    rows = [
        (d["id"], "yes" if d["available"] else "no", d["name"] if d["available"] else d["reason"])
        for d in found
    ]
    call.result(found, lambda: text.table(rows, ("device", "usable", "name, or why not"), True))
