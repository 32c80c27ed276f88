"""Decides a new run's Setup, or reads a stored one, and builds the model and the objective."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gpurun.checks.first_batch import FirstBatch
from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, note, send
from gpurun.data.batches import split_batch, without_extras
from gpurun.data.kept_files import KeptFiles
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.model import own_loss
from gpurun.runtime.runtime import Runtime
from gpurun.setup import model_defaults, task
from gpurun.setup.first_model import Decisions, Examiner, ModelMaker
from gpurun.setup.scaling import fit_preprocessing
from gpurun.setup.setup import RowForm, Setup
from gpurun.setup.sharing import Shared
from gpurun.setup.stored import ResumedRun, StoredRun
from gpurun.setup.task import Problem
from gpurun.setup.validation import draw_held_out_rows, with_held_out
from gpurun.setup.zero_one_targets import may_be_flags, with_class_numbers

_STEPS_BETWEEN_EVALUATIONS = 500


class Prepared(NamedTuple):
    """A Setup, with what was built by it."""

    setup: Setup
    given_splits: Mapping[str, Split]
    """Before any training rows were held out."""
    splits: dict[str, Split]
    """With the validation rows held out."""
    first_batch: FirstBatch
    """Holds the model and the objective."""
    model_files: dict[str, bytes]


def decide(
    experiment: Experiment,
    runtime: Runtime,
    loaded: LoadedData,
    earlier: StoredRun | None,
    shared: Shared | None = None,
) -> Prepared:
    """Decides a new run's Setup. `earlier` is the run that start_from names.

    The model is built on the way, since only its outputs show how they are to be read.
    """
    if shared is None or not loaded.is_in_memory:
        # Reading the user's Dataset may change it, so every seed reads it alike.
        shared = Shared()
    attempt = partial(_decide, experiment, runtime, loaded, earlier, shared)
    if experiment.has_old_rules or not may_be_flags(loaded):
        return attempt(has_integer_flags=False)
    return _as_sequence_or_flags(attempt)


def _as_sequence_or_flags(attempt: Callable[..., Prepared]) -> Prepared:
    """Takes rows of the integers 0 and 1 for several labels, unless the model scores a sequence."""
    try:
        with Inbox() as inbox:
            prepared = attempt(has_integer_flags=False)
    except Exception as first_error:
        try:
            return attempt(has_integer_flags=True)
        except Exception as error:
            first_error.add_note(f"(As several labels a row, it fails too: {error!s:.200})")
            raise first_error from None
    if prepared.setup.metric_decoder.task == "binary":
        return attempt(has_integer_flags=True)
    for message in inbox.take():
        send(message)
    return prepared


def _decide(
    experiment: Experiment,
    runtime: Runtime,
    loaded: LoadedData,
    earlier: StoredRun | None,
    shared: Shared,
    has_integer_flags: bool,
) -> Prepared:
    """Decides the task, the held-out rows and the preprocessing, and then tries the model."""
    data = loaded.data
    seed = experiment.seed if loaded.depends_on_seed else None
    rows_key = (loaded.fingerprint, seed, has_integer_flags)
    settings = batch_settings(experiment, loaded.splits["train"])
    problem = shared.once(
        ("problem", rows_key),
        lambda: task.decide_problem(
            experiment, loaded, earlier, runtime.context.registry, has_integer_flags
        ),
    )
    given = shared.once(("given", rows_key), lambda: _given(loaded, problem.one_hot_classes))
    inputs = model_defaults.as_trained(experiment, earlier)
    inputs = model_defaults.for_the_data(inputs, data, problem.info)
    settings |= inputs.changes_to(experiment)
    if earlier and not Path(experiment.start_from or "").is_file():
        settings["start_from"] = str(earlier.folder.path)
    held_out = draw_held_out_rows(experiment, loaded, given, problem.info)
    splits = with_held_out(given, held_out)
    if not experiment.has_old_rules:
        settings |= model_defaults.lengths_for_the_data(experiment, splits["train"])
    spec = shared.once(
        ("preprocessing", rows_key, held_out),
        lambda: fit_preprocessing(
            inputs, data, problem.info, splits["train"], earlier, experiment.trains
        ),
    )
    files = KeptFiles("model", restoring=bool(experiment.start_from))
    earlier_decoder = None
    if earlier:
        files = earlier.model_files(experiment.model)
        earlier_decoder = earlier.setup.decoder
    decided = Decisions(
        settings=settings,
        problem=problem,
        held_out=held_out,
        given_splits=given,
        splits=splits,
        spec=spec,
        files=files,
        may_flatten=inputs.preprocess.flatten is None and not inputs.preprocess.shape,
        earlier_decoder=earlier_decoder,
    )
    return finish(decided, experiment, runtime, loaded, shared)


def restore(
    setup: Setup, resumed: ResumedRun, experiment: Experiment, runtime: Runtime, loaded: LoadedData
) -> Prepared:
    """Builds the model and the objective by a stored Setup, and infers nothing."""
    given = _given(loaded, setup.one_hot_classes)
    splits = with_held_out(given, setup.held_out)
    loss = setup.loss_part(experiment, runtime.context.registry)
    problem = Problem(setup.data_info, loss, is_loss_open=False)
    files = resumed.model_files(experiment.model)
    maker = ModelMaker(experiment, runtime, problem, splits["train"], setup.settings, files)
    model = maker.model(setup.preprocess)
    return Prepared(setup, given, splits, maker.first_batch(model, setup), files.contents)


def _given(loaded: LoadedData, one_hot_classes: int) -> Mapping[str, Split]:
    """Returns the data set's splits, with the targets that the run uses."""
    if one_hot_classes:
        return with_class_numbers(loaded.splits, one_hot_classes)
    return loaded.splits


def batch_settings(experiment: Experiment, train: Split) -> Table:
    """Returns the keys of [train] that a DataLoader or a stream decides."""
    settings = {f"train.{key}": fixed.value for key, fixed in train.fixed_settings().items()}
    is_scheduled = experiment.written & {"evaluate_every_steps", "evaluate_every_epochs"}
    steps = _STEPS_BETWEEN_EVALUATIONS
    if not experiment.has_data:
        tenth = max(1, (experiment.train.steps or 0) // 10)
        asked = experiment.train.evaluate_every_steps
        settings["train.evaluate_every_steps"] = asked or min(steps, tenth)
    elif experiment.trains and train.length is None and not is_scheduled:
        settings["train.evaluate_every_steps"] = steps
        note(f"The stream may have no end, so train.evaluate_every_steps is {steps}.")
    return settings


def finish(
    decided: Decisions, experiment: Experiment, runtime: Runtime, loaded: LoadedData, shared: Shared
) -> Prepared:
    """Builds the model, learns from it how to read its outputs, and completes the Setup."""
    problem = decided.problem
    train = decided.splits["train"]
    maker = ModelMaker(experiment, runtime, problem, train, decided.settings, decided.files)
    examiner = Examiner(decided, maker, loaded)
    key = ("outputs", repr(problem.info), repr(decided.spec.resize))
    outcome = shared.once(key, examiner.examine)
    spec = replace(decided.spec, flatten=outcome.is_flattened)
    model = examiner.model
    if model is None:
        # Another seed's was examined, and its messages have been sent.
        with Inbox():
            model = maker.model(spec)

    info = outcome.info
    reading = outcome.reading
    chosen_loss: Table | None = None
    if outcome.own_loss and not experiment.loss:
        chosen_loss = {"name": own_loss.NAME}
    elif problem.loss and not experiment.loss:
        chosen_loss = problem.loss.table()
    with runtime.generators.preserved():
        row_fields = _describe_rows(loaded, train)
    setup = Setup(
        info=replace(info, input_shape=spec.model_shape(info.input_shape)),
        raw_shape=info.input_shape,
        state=dict(loaded.data.state),
        preprocess=spec,
        held_out=decided.held_out,
        settings=decided.settings,
        loss=chosen_loss,
        decoder=reading.decoder,
        metric_decoder=reading.metric_decoder,
        loss_class_axis=reading.loss_class_axis,
        padding=reading.padding,
        one_hot_classes=problem.one_hot_classes,
        label_shift=outcome.own_loss.shift if outcome.own_loss else 0,
        doubt=reading.doubt,
        own_scoring=bool(reading.doubt),
        **row_fields,
    )
    first_batch = maker.first_batch(model, setup)
    model_files = decided.files.contents
    return Prepared(setup, decided.given_splits, decided.splits, first_batch, model_files)


def _describe_rows(loaded: LoadedData, train: Split) -> dict[str, Any]:
    """Returns the fields of a Setup that tell `predict` and `export` what a row is like."""
    data = loaded.data
    fields: dict[str, Any] = {"whole_batches": train.has_unknown_layout}
    inputs = without_extras(split_batch(train.first(1))[0])
    if isinstance(inputs, Tensor):
        dtype = str(inputs.dtype).removeprefix("torch.")
        form = RowForm(shape=tuple(inputs.shape[1:]), dtype=dtype)
        # Rows that need a `collate` may differ in shape.
        if not data.collate:
            fields["row"] = form
        elif inputs.ndim == 2 and not inputs.is_floating_point():
            fields["tokens"] = form
    if isinstance(data.train, tuple | list) and hasattr(data.train[0], "columns"):
        fields["input_columns"] = list(map(str, data.train[0].columns))
    elif data.input_names:
        row = fields.get("row")
        if not row or row.shape != (len(data.input_names),):
            raise InputError("its input_names need one name for each input column", key="dataset")
        fields["input_columns"] = list(data.input_names)
    if data.target_names:
        fields["target_names"] = list(data.target_names)
    return fields
