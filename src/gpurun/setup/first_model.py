"""Builds a run's objective and model, and tries a new run's to learn how to read its outputs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor, nn

from gpurun.checks.first_batch import FirstBatch
from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError, RunError, TooLarge
from gpurun.contract.messages import Inbox, note, send, warn
from gpurun.data.kept_files import KeptFiles
from gpurun.data.kinds.split import Split
from gpurun.data.loading import LoadedData
from gpurun.data.preprocessing import Preprocessor, PreprocessSpec
from gpurun.model import own_loss
from gpurun.model.building import float_type, make_model, make_ready
from gpurun.model.decoding import Decoder, logits_of
from gpurun.model.first_call import FirstRows, count_first_rows
from gpurun.model.functions import make_objective
from gpurun.model.own_loss import Alignment
from gpurun.process.explain import is_out_of_memory
from gpurun.runtime.runtime import Runtime
from gpurun.setup import task
from gpurun.setup.outputs.reader import OutputReader, Reading, Tried
from gpurun.setup.setup import HeldOut, Setup, train_settings
from gpurun.setup.task import Problem


@dataclass(frozen=True, kw_only=True)
class Decisions:
    """What is decided before there is a model."""

    settings: Table
    problem: Problem
    held_out: HeldOut
    given_splits: Mapping[str, Split]
    splits: dict[str, Split]
    spec: PreprocessSpec
    files: KeptFiles
    may_flatten: bool
    """A model that fails on images is built again for flat rows."""
    earlier_decoder: Decoder | None
    """Of the run whose weights this one gets."""


class Outcome(NamedTuple):
    """What the model has shown."""

    is_flattened: bool
    info: DataInfo
    reading: Reading
    own_loss: Alignment | None
    """None unless the run takes the model's own loss."""


class ModelMaker:
    """Builds the objective, and then the model, alike for a new run and for a resumed one."""

    def __init__(
        self,
        experiment: Experiment,
        runtime: Runtime,
        problem: Problem,
        train: Split,
        settings: Table,
        files: KeptFiles,
    ) -> None:
        self.experiment = experiment
        self.runtime = runtime
        self._info = problem.info
        self._train = train
        self._files = files
        # So that a loss's random constants do not depend on which rows have been read.
        runtime.generators.seed(0)
        device = runtime.device.torch_device
        self.objective = make_objective(experiment, problem.loss, problem.info, train, device)
        self._row_count = count_first_rows(train_settings(experiment, settings), self.objective)

    def rows(self, spec: PreprocessSpec) -> FirstRows:
        preprocessor = Preprocessor(spec, float_type(self.experiment))
        return FirstRows(self._train, self._row_count, preprocessor, self.runtime.device)

    def model(self, spec: PreprocessSpec) -> nn.Module:
        """Builds the model for rows that are preprocessed so, on the device."""
        free_bytes = self.runtime.device.memory().free_bytes
        info = replace(self._info, input_shape=spec.model_shape(self._info.input_shape))
        model = make_model(self.experiment, info, self.runtime.generators, self._files, free_bytes)
        make_ready(
            model,
            self.experiment,
            self.objective,
            self.rows(spec),
            is_restoring=self._files.restoring,
            free_bytes=free_bytes,
        )
        return model

    def first_batch(self, model: nn.Module, setup: Setup) -> FirstBatch:
        """Joins the model with the objective, set to read its outputs as the Setup says."""
        objective = self.objective
        if objective.is_models_loss or setup.loss == {"name": own_loss.NAME}:
            alignment = Alignment(setup.label_shift, setup.padding)
            objective = own_loss.objective(setup.info.task, alignment)
        objective = replace(objective, class_axis=setup.loss_class_axis)
        if setup.padding is not None:
            objective = replace(objective, ignored=setup.padding)
        skipped = (self.objective.ignored, setup.padding)
        return FirstBatch(
            model=model,
            objective=objective,
            rows=self.rows(setup.preprocess),
            info=setup.data_info,
            decoder=setup.decoder,
            skipped_labels=frozenset(label for label in skipped if label is not None),
        )


class Examiner:
    """Builds a new run's model and tries it, without moving the random generators."""

    def __init__(self, decided: Decisions, maker: ModelMaker, loaded: LoadedData) -> None:
        self._decided = decided
        self._maker = maker
        self._loaded = loaded
        self._generators = maker.runtime.generators
        self.model: nn.Module | None = None
        """The one that was examined."""
        self._was_built = False
        """The latest attempt got as far as having a model."""
        self._alignment: Alignment | None = None

    def examine(self) -> Outcome:
        decided = self._decided
        spec, model, tried = self._working_model()
        self.model = model
        if spec.flatten and decided.may_flatten:
            shape = decided.problem.info.input_shape
            note(f"The model takes flat rows, so each {shape} is flattened.")
        with self._generators.preserved():
            problem = self._with_true_count(tried)
            task.comment_on_class_count(self._maker.experiment, self._loaded, problem)
            batch = self._maker.rows(spec).on_host()
            reading = self._reader(problem.info).read(model, tried, batch)
        if self._alignment:
            reading = reading._replace(padding=self._alignment.padding)
        if reading.padding not in (None, tried.objective.ignored):
            note(f"The loss skips the label {reading.padding}, so the metrics do.")
        return Outcome(spec.flatten, problem.info, reading, self._alignment)

    def _working_model(self) -> tuple[PreprocessSpec, nn.Module, Tried]:
        """Builds the model for the rows as they are, or else for flat ones.

        Tutorial models often expect the script around them to flatten the images.
        """
        decided = self._decided
        try:
            return self._attempt(decided.spec)
        except Exception as error:
            is_unrelated = is_out_of_memory(error) or isinstance(error, RunError)
            if is_unrelated or not decided.may_flatten or len(decided.problem.info.input_shape) < 2:
                raise
            return self._flat_attempt(error)

    def _flat_attempt(self, first_error: Exception) -> tuple[PreprocessSpec, nn.Module, Tried]:
        """Tries flat rows. If that fails too, the first error stands unless this one says more."""
        try:
            return self._attempt(replace(self._decided.spec, flatten=True))
        except InputError as error:
            says_more = self._was_built or isinstance(error, TooLarge)
            if says_more and not isinstance(first_error, InputError):
                raise error from None
            raise first_error from None
        except Exception:
            raise first_error from None

    def _attempt(self, spec: PreprocessSpec) -> tuple[PreprocessSpec, nn.Module, Tried]:
        maker = self._maker
        self._was_built = False
        # The messages of a model that fails are dropped.
        with Inbox() as inbox:
            model = maker.model(spec)
            self._was_built = True
            with self._generators.preserved():
                objective = maker.objective
                self._alignment = self._own_loss_of(model, maker.rows(spec))
                if self._alignment:
                    objective = own_loss.objective(objective.task, self._alignment)
                reader = self._reader(self._decided.problem.info)
                tried = reader.try_model(model, objective, maker.rows(spec))
        for message in inbox.take():
            send(message)
        return spec, model, tried

    def _own_loss_of(self, model: nn.Module, rows: FirstRows) -> Alignment | None:
        """Returns the alignment of the model's own loss, or None if the run takes another."""
        experiment = self._maker.experiment
        problem = self._decided.problem
        objective = self._maker.objective
        if problem.is_loss_open and not experiment.has_old_rules:
            if experiment.trains:
                _refuse_a_training_step(model)
            return own_loss.as_the_default(model, rows.on_device())
        if objective.is_models_loss:
            return own_loss.find_alignment(model, rows.on_device())
        if objective.loss and problem.info.target_shape:
            _warn_of_a_lost_shift(model, rows)
        return None

    def _with_true_count(self, tried: Tried) -> Problem:
        """Counts the classes in all rows, unless the model has as many outputs as the sample."""
        problem = self._decided.problem
        if not problem.is_count_sampled or _count_outputs(tried) == problem.info.outputs:
            return problem
        info = task.describe(self._loaded.data, self._loaded.splits, problem.loss)
        return problem._replace(info=info, is_count_sampled=False)

    def _reader(self, info: DataInfo) -> OutputReader:
        return OutputReader(
            experiment=self._maker.experiment,
            info=info,
            loss_kind=task.loss_kind(self._decided.problem.loss),
            earlier=self._decided.earlier_decoder,
            is_one_hot=self._decided.problem.is_one_hot,
            is_task_stated=bool(self._loaded.data.task),
        )


def _warn_of_a_lost_shift(model: nn.Module, rows: FirstRows) -> None:
    """Warns if the named loss lacks a shift that the model's own would make."""
    batch = rows.on_device()
    # The run does not need the model to take labels.
    with suppress(Exception):
        alignment = own_loss.as_the_default(model, batch)
        if alignment and alignment.shift:
            warn(
                "The model's own loss compares each output with the next label, and yours does "
                'not, so it may learn to copy its input. Set train.loss = "model".'
            )


def _refuse_a_training_step(model: nn.Module) -> None:
    if not hasattr(model, "training_step"):
        return
    raise InputError(
        "it has a training_step, which gpurun calls only if you say so. Write these two lines, "
        "the first in a file such as steps.py and the second in [train]:\n"
        "  def objective(model, batch): return model.training_step(batch, 0)\n"
        '  objective = "steps.py:objective"\n'
        "To train without it, name a train.loss. Either way, [optimizer] takes the place of "
        "configure_optimizers.",
        key="model",
    )


def _count_outputs(tried: Tried) -> int | None:
    """Counts the classes that the model gives, where it is plain which axis has them."""
    output = logits_of(tried.returned)
    if not isinstance(output, Tensor) or output.ndim < 2:
        return None
    if output.ndim == 2:
        return output.shape[1]
    axis = tried.objective.class_axis
    return output.shape[axis] if axis else None
