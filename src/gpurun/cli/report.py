from pathlib import Path

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError
from gpurun.views import text


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN...")
@click.option("-o", "--output", required=True, type=common.FILE, metavar="FILE.html")
def command(call: common.Call, references: tuple[str, ...], output: Path) -> None:
    """Write one HTML page about runs and sweeps. It needs no network and has no script."""
    from gpurun.store import catalog, saving

    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"-o {output}: the name must end in .html or .htm")
    with saving.writing(output):
        if output.is_dir():
            raise InputError(f"-o {output}: that is a folder. Name a file.")
        if not output.parent.is_dir():
            raise InputError(f"-o {output}: there is no folder {output.parent}. Make it first.")
    folders = list(dict.fromkeys(catalog.find(call.runs_dir, r).resolve() for r in references))
    from gpurun.views.report.page import render

    page, warnings = render(folders)
    for warning in warnings:
        common.say(f"Warning: {warning}")
    saving.write_bytes(output, content := page.encode())
    call.result(
        {"path": str(output.absolute()), "runs": [folder.name for folder in folders]},
        lambda: text.printable(f"Wrote {output} ({text.size(len(content))})."),
    )
