import csv
from pathlib import Path
from typing import Any

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError
from gpurun.views import text


@common.command
@common.run_argument()
@click.argument(
    "inputs", nargs=-1, metavar="[INPUT]...", type=click.Path(readable=False), callback=paths.expand
)
@click.option("--values", multiple=True, metavar="A,B,C", help="One row of inputs. Repeatable.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy an input column. Repeatable.")
@click.option("--probabilities", is_flag=True, help="Add a column for each class.")
@click.option(
    "-o",
    "--output",
    type=paths.FileToWrite(dir_okay=False, path_type=Path),
    metavar="FILE.csv",
    help="Write the kept columns and the predictions there.",
)
@common.csv_option
def predict(
    call: common.Call,
    run: str,
    inputs: tuple[str, ...],
    values: tuple[str, ...],
    keep: tuple[str, ...],
    probabilities: bool,
    output: Path | None,
    as_csv: bool,
) -> None:
    """Use RUN's model on new inputs. This runs the code that RUN names.

    INPUT is what the run was trained on: an image, a folder of them, or a table.
    """
    from gpurun.store import catalog
    from gpurun.views import predictions

    if bool(inputs) == bool(values):
        raise InputError("give either INPUT files or --values, such as --values 1,0")
    if output:
        predictions.check_output(output, inputs)
    folder, context = catalog.find_run(call.runs_dir, run), call.context()
    context.import_torch()
    from gpurun.inference.predict import predict
    from gpurun.inference.trained import open_trained

    cells = [[cell.strip() for cell in next(csv.reader([row]), [])] for row in values]
    trained = open_trained(folder, context)
    if output:
        predictions.check_output(output, trained.experiment.dataset.arguments.values())
        keep = predictions.to_keep(keep, inputs)
    rows = predict(trained, inputs or cells, context.observer.warn, keep)
    if not output:
        columns = predictions.shown(rows, probabilities)
        call.result(rows, lambda: (predictions.as_csv if as_csv else predictions.as_table)(columns))
        return
    headers = predictions.write(output, rows, trained.target_names, probabilities)
    call.result(
        {"path": str(output), "rows": len(rows), "columns": headers},
        lambda: text.wrapped(
            f"Wrote {output}: {len(rows):,} row{'s' * (len(rows) != 1)} of "
            f"{', '.join(headers[:8])}{', ...' * (len(headers) > 8)}."
        ),
    )


@common.command
@common.run_argument()
@click.option(
    "-o", "--output", required=True, type=paths.OUTPUT, help=".safetensors, .pt2 or .onnx"
)
def export(call: common.Call, run: str, output: Path) -> None:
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
            f"(largest difference {written['largest_difference']:.1g}).{_sizing(written)}"
        ),
    )


def _sizing(written: dict[str, Any]) -> str:
    from gpurun.contract.images import Resize

    if "resize" not in written:
        return ""
    resize = Resize(**written["resize"])
    height, width, _, _ = resize.geometry(*resize.size)
    how = "scale each to cover" if resize.fit == "crop" else "stretch each to"
    return (
        f" It takes images of {resize.size[0]} x {resize.size[1]}: {how} {height} x {width} "
        f"({resize.interpolation}), and keep the centre."
    )
