"""The commands `predict` and `export`, which run the code that a run names."""

import csv
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpurun.cli import common, paths
from gpurun.contract.errors import InputError
from gpurun.views import text

if TYPE_CHECKING:
    from gpurun.inference.trained import Trained

_MOST_COLUMNS_NAMED = 8


def _open_trained(call: common.Call, run: str) -> "Trained":
    """Finds the run, and only then imports torch and rebuilds the model."""
    from gpurun.store import catalog

    folder = catalog.find_run(call.runs_dir, run)
    context = call.context()
    context.fix_hash_seed(folder.record())
    context.import_torch()
    from gpurun.inference.trained import open_trained

    return open_trained(folder, context)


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
    from gpurun.views import predictions

    if bool(inputs) == bool(values):
        raise InputError("give either INPUT files or --values, such as --values 1,0")
    if output:
        predictions.check_output(output, inputs)
    trained = _open_trained(call, run)
    from gpurun.inference.predict import predict

    if output:
        predictions.check_output(output, trained.experiment.dataset.arguments.values())
        keep = predictions.to_keep(keep, inputs)
    typed_rows = [_split_cells(row) for row in values]
    prints_json = call.as_json and not output
    answers = predict(trained, inputs or typed_rows, keep, probabilities or prints_json)
    if output:
        headers = predictions.write(output, answers, trained.target_names, probabilities)
        result = {"path": str(output), "rows": len(answers), "columns": headers}
        call.print_result(result, lambda: _describe_predictions(output, len(answers), headers))
        return
    columns = predictions.shown(answers, probabilities)
    if as_csv:
        call.print_result(answers, lambda: predictions.as_csv(columns))
    else:
        call.print_result(answers, lambda: predictions.as_table(columns))


def _split_cells(row: str) -> list[str]:
    """Splits one --values as a line of CSV, so that a quoted cell may hold a comma."""
    cells = next(csv.reader([row]), [])
    return [cell.strip() for cell in cells]


def _describe_predictions(output: Path, row_count: int, headers: list[str]) -> str:
    rows = "row" if row_count == 1 else "rows"
    columns = ", ".join(headers[:_MOST_COLUMNS_NAMED])
    if len(headers) > _MOST_COLUMNS_NAMED:
        columns += ", ..."
    return text.wrapped(f"Wrote {output}: {row_count:,} {rows} of {columns}.")


@common.command
@common.run_argument()
@click.option(
    "-o", "--output", required=True, type=paths.OUTPUT, help=".safetensors, .pt2 or .onnx"
)
def export(call: common.Call, run: str, output: Path) -> None:
    """Write RUN's model to a file, and check it. This runs the code that RUN names."""
    trained = _open_trained(call, run)
    from gpurun.inference.export import export

    result = export(trained, output)
    has_own_data = trained.experiment.dataset.code is not None
    call.print_result(result, lambda: _describe_export(output, result, has_own_data))


def _describe_export(output: Path, result: dict[str, Any], has_own_data: bool) -> str:
    sentences = [f"Wrote {output} ({text.size(result['bytes'])})."]
    difference = result["largest_difference"]
    if difference is not None:
        sentences.append(f"Its outputs match the model's (largest difference {difference:.1g}).")
    if "inputs" in result:
        inputs = result["inputs"].items()
        forms = [f"{name} ({', '.join(map(str, shape))})" for name, shape in inputs]
        sentences.append(f"It takes {', '.join(forms)}.")
    if has_own_data:
        sentences.append("Your data set's own transforms are not in it, so apply them first.")
    if "resize" in result:
        sentences.append(_describe_resizing(result["resize"]))
    return "\n".join(map(text.wrapped, sentences))


def _describe_resizing(options: dict[str, Any]) -> str:
    """Says how the exported file's caller must resize an image."""
    from gpurun.contract.images import Resize

    resize = Resize(**options)
    height, width = resize.size
    scaled_height, scaled_width, _, _ = resize.geometry(height, width)
    scaling = "scale each to cover" if resize.fit == "crop" else "stretch each to"
    return (
        f"Its images are {height} x {width}: {scaling} {scaled_height} x {scaled_width} "
        f"({resize.interpolation}), and keep the centre."
    )
