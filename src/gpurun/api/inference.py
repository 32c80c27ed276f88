"""gpurun.load, predict and export, which run the code that a run names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpurun.api.calls import Call, PathLike, Reference, calling, optional_path, reference
from gpurun.api.objects import passed_again
from gpurun.store import catalog
from gpurun.views import predictions

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from gpurun.inference.trained import Trained


def _open_trained(call: Call, run: Reference, model: Any, dataset: Any = None) -> Trained:
    """Rebuilds a run's model, with the caller's objects in place of those that it lacks."""
    from gpurun.inference.trained import open_trained

    folder = catalog.find_run(call.runs_dir, reference(run))
    given = {"model": model, "dataset": dataset}
    objects = passed_again(folder.record().experiment, given, run)
    return open_trained(folder, call.context, objects)


def load(
    run: Reference,
    *,
    runs_dir: PathLike | None = None,
    preprocess: bool = True,
    model: Any = None,
    dataset: Any = None,
) -> nn.Module:
    """A run's model, on the CPU and in eval mode. This runs the code that the run names.

    With `preprocess`, the model flattens and normalizes its input as in training, and gives a
    regression's output in the target's units. Pixels go in as floats from 0 to 1.

    `model` is for a run that has no copy of its model: a module made as that one was, which is
    copied and left as it is. `dataset` is taken as by `resume`, and never needed.
    """
    from gpurun.inference.trained import with_preprocessing

    with calling(runs_dir) as call:
        trained = _open_trained(call, run, model, dataset)
    if preprocess:
        return with_preprocessing(trained)
    return trained.model


def predict(
    run: Reference,
    rows: Any,
    *,
    keep: str | Sequence[str] = (),
    probabilities: bool = False,
    output: PathLike | None = None,
    model: Any = None,
    runs_dir: PathLike | None = None,
) -> pd.DataFrame:
    """A run's answers: `prediction`, and for a class its `probability`. This runs the run's code.

    `rows` is a DataFrame, whose index the answers get; a tensor, an array or a list of rows, in the
    form of the training inputs; or files, folders or texts, as the command takes them.

    `keep` copies input columns, and `probabilities` adds a column for each class. `output` names a
    CSV file to write, with the prediction under the target's name. `model` is as for `load`.
    """
    from gpurun.inference import given_rows
    from gpurun.inference.predict import predict

    with calling(runs_dir) as call:
        trained = _open_trained(call, run, model)
        file = optional_path(output)
        keep = given_rows.column_names(keep)
        with given_rows.as_inputs(trained, rows, keep) as given:
            if file:
                dataset_options = trained.experiment.dataset.arguments.values()
                predictions.check_output(file, [*given.names, *dataset_options])
                keep = predictions.to_keep(keep, given.names)
            answers = predict(trained, given.inputs, keep, lists_classes=probabilities)
        given.check_count(len(answers))
        if file:
            predictions.write(file, answers, trained.target_names, probabilities)
        columns = predictions.shown(answers, probabilities)
    if not keep and not given.names:
        # The first column is `input`, which has nothing to say of rows without names.
        del columns[0]
    table = _as_frame(columns, given.index)
    table["prediction"] = given_rows.with_class_types(table["prediction"], trained, rows)
    return _with_original_columns(table, rows, keep)


def _as_frame(columns: predictions.Columns, index: Any) -> pd.DataFrame:
    """Makes a DataFrame of the columns, two of which may have one name."""
    import pandas as pd

    by_position = {position: cells for position, (_, cells) in enumerate(columns)}
    names = [name for name, _ in columns]
    return pd.DataFrame(by_position, index=index).set_axis(names, axis=1)


def _with_original_columns(table: pd.DataFrame, rows: Any, keep: Sequence[str]) -> pd.DataFrame:
    """Puts back the kept columns of a caller's DataFrame as they were, in place of their text."""
    import pandas as pd

    from gpurun.inference.given_rows import columns_of

    if not isinstance(rows, pd.DataFrame):
        return table
    kept = {name: cells for name, cells in columns_of(rows).items() if name in keep}
    return table.assign(**kept)


def export(
    run: Reference, output: PathLike, *, model: Any = None, runs_dir: PathLike | None = None
) -> dict[str, Any]:
    """Write a run's model as .safetensors, .pt2 or .onnx, and check the file against the model.

    Returns its `path`, `bytes` and `largest_difference`, and for .pt2 and .onnx the shapes of its
    `inputs`. The difference is None if the model could not be called. `model` is as for `load`.
    """
    from gpurun.inference.export import export

    with calling(runs_dir) as call:
        trained = _open_trained(call, run, model)
        return export(trained, Path(output))
