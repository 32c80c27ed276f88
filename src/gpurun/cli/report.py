from pathlib import Path

import click

from gpurun.cli import common, paths
from gpurun.views import text


@common.command
@common.run_argument("references", nargs=-1, required=True, metavar="RUN...")
@click.option("-o", "--output", required=True, type=paths.OUTPUT, metavar="FILE.html")
def command(call: common.Call, references: tuple[str, ...], output: Path) -> None:
    """Write one HTML page about runs and sweeps. It needs no network and has no script."""
    from gpurun.views.report import writing

    folders = writing.write(call.runs_dir, references, output)
    call.result(
        {"path": str(output.absolute()), "runs": [folder.name for folder in folders]},
        lambda: text.printable(f"Wrote {output} ({text.size(output.stat().st_size)})."),
    )
