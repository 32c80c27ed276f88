import csv

import click

from gpurun.cli import common
from gpurun.contract.errors import InputError
from gpurun.views import text, vectors


@common.command
@common.run_argument()
@click.argument("inputs", nargs=-1, metavar="[INPUT]...", type=click.Path(readable=False))
@click.option("--values", multiple=True, metavar="A,B,C", help="One row of inputs. Repeatable.")
@common.csv_option
def command(
    call: common.Call, run: str, inputs: tuple[str, ...], values: tuple[str, ...], as_csv: bool
) -> None:
    """Use RUN's model on new inputs. This runs the code that RUN names.

    INPUT is what the run was trained on: an image, a folder of them, or a CSV file.
    """
    from gpurun.store import catalog

    if bool(inputs) == bool(values):
        raise InputError("give either INPUT files or --values, such as --values 1,0")
    folder, context = catalog.find_run(call.runs_dir, run), call.context()
    context.import_torch()
    from gpurun.inference.predict import predict
    from gpurun.inference.trained import open_trained

    cells = [[cell.strip() for cell in next(csv.reader([row]), [])] for row in values]
    trained = open_trained(folder, context)
    results = predict(trained, inputs or cells, context.observer.warn)

    def as_text() -> str:
        headers = (
            [key for key in ("input", "prediction", "probability") if key in results[0]]
            if results
            else []
        )
        if as_csv:
            return text.as_csv([[result[key] for key in headers] for result in results], headers)
        rows = [
            [
                vectors.Cuttable(result["input"] or ""),
                *(vectors.cell(result[k]) for k in headers[1:]),
            ]
            for result in results
        ]
        return vectors.table(rows, headers, "--json or --csv")

    call.result(results, as_text)
