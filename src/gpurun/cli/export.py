from pathlib import Path

import click

from gpurun.cli import common
from gpurun.views import text


@common.command
@common.run_argument()
@click.option("-o", "--output", required=True, type=common.FILE, help=".safetensors, .pt2 or .onnx")
def command(call: common.Call, run: str, output: Path) -> None:
    """Write RUN's model to a file, and check it. This runs the code that RUN names."""
    from gpurun.store import catalog

    folder, context = catalog.find_run(call.runs_dir, run), call.context()
    context.import_torch()
    from gpurun.inference.export import export
    from gpurun.inference.trained import open_trained

    written = export(open_trained(folder, context), output)
    call.result(
        written,
        lambda: text.wrapped(
            f"Wrote {output} ({text.size(written['bytes'])}). Its outputs match the model's "
            f"(largest difference {written['largest_difference']:.1g})."
        ),
    )
