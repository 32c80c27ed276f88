"""Inside a worker: checks a setting before any trial starts."""

import re
from contextlib import suppress
from dataclasses import replace

from gpurun.checks.answers import Finding
from gpurun.config.experiment import Experiment
from gpurun.config.layers import Table, as_table
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
from gpurun.data.batches import all_tensors, split_batch
from gpurun.data.kinds.split import NoHoldOut
from gpurun.data.loading import LoadedData
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runtime.runtime import Runtime, open_runtime
from gpurun.setup.loading import load_for_new_run
from gpurun.setup.stored import find_earlier, find_trainer
from gpurun.start_from.weights import source_digest
from gpurun.store.checkpoints import digest
from gpurun.store.records import Json
from gpurun.studies.sweep import outside_faults
from gpurun.studies.sweep.grid import Grid
from gpurun.studies.sweep.jobs import HELD_OUT, UNCHECKED, CheckedSetting, Job
from gpurun.training.build import build
from gpurun.training.training import Training

_FEWEST_ROWS_TO_SPARE = 50
_FEWEST_STACKED_SEEDS = 4
_COMPARED_ROWS = 256


def check(job: Job, context: RunContext) -> CheckedSetting:
    """Builds the setting, and says how it would be trained and ranked."""
    grid = job.grid
    experiment = outside_faults.experiment_of(job, job.settings, context)
    with open_runtime(experiment, context) as runtime, explaining(InputError, experiment.label):
        for expected in job.expected_data.values():
            outside_faults.require_unchanged(job, expected, runtime)
            outside_faults.require_same_start(job, experiment, context)
        loaded = load_for_new_run(experiment, runtime)
        signature = outside_faults.signature_of(job, experiment.seed, loaded.fingerprint)
        signature.start_from_sha256 = source_digest(experiment, context.runs_dir)
        signature = outside_faults.without_randomness(job, signature, runtime)

        wants_hold_out = grid.is_compared and _wants_hold_out(experiment, loaded, grid)
        experiment = _with_telling_seed(experiment, grid, context)
        training, holds_out = _build(experiment, runtime, grid, wants_hold_out)
        metric, direction = _metric(training, job)
        if job.expected_answers:
            _require_same_answers(training, job.expected_answers)
        leak = None if metric.startswith("train_") else training.origin.leaks.get("validation")
        return CheckedSetting(
            holds_out=holds_out,
            metric=metric,
            direction=direction,
            is_stacked=training.engine.name == "stacked" and _may_stack(grid),
            warnings=_warnings(training),
            data=signature,
            is_users_data=bool(experiment.dataset.code),
            dataset=_given_dataset(job, experiment),
            held_out=_held_out(training, grid),
            scored_targets=_scored_targets(training),
            ranks_on_trained_rows=bool(leak and leak.is_certain),
            shares_split=loaded.data.times is not None,
            why_unvalidated=_why_unvalidated(experiment, wants_hold_out),
            project_files=experiment.project_files(),
            answers=_first_answers(training, job),
        )


def _first_answers(training: Training, job: Job) -> Json | None:
    """Returns what the untrained model makes of a few rows, with a digest in place of those."""
    if not job.plan.objects_of_the_model(job.settings):
        return None
    answers = training.probe.record(training.check_rows)
    return answers | {"rows": digest({"rows": training.check_rows}), "settings": job.settings}


def _require_same_answers(training: Training, expected: Json) -> None:
    finding = Finding(obstacle="the data differs each time it is loaded")
    if expected["rows"] == digest({"rows": training.check_rows}):
        finding = training.probe.compare(expected | {"rows": training.check_rows})
    if finding.difference:
        raise InputError(
            "the model or the loss has other code or weights than when the sweep began, so its "
            f"trials could not be ranked together: {finding.difference}. Pass it as it was, or "
            "start a new sweep."
        )
    if finding.obstacle:
        with training.inbox:
            warn(f"{UNCHECKED}: {finding.obstacle}.")


def _wants_hold_out(experiment: Experiment, loaded: LoadedData, grid: Grid) -> bool:
    """Whether the sweep needs validation rows of its own, and the data can spare them."""
    return (
        "validation" not in loaded.splits
        and not experiment.train.holds_out
        and len(loaded.splits["train"]) >= _FEWEST_ROWS_TO_SPARE
        and not (grid.metric or "").startswith("train_")
        and (experiment.is_scored or bool(experiment.callbacks and grid.direction))
    )


def _with_telling_seed(experiment: Experiment, grid: Grid, context: RunContext) -> Experiment:
    """Returns the experiment with another seed than start_from's, so that a leak can show."""
    earlier = find_trainer(experiment, find_earlier(experiment, context.runs_dir))
    if earlier and earlier.record.experiment["seed"] == experiment.seed:
        return replace(experiment, seed=experiment.seed + grid.seeds - 1)
    return experiment


def _may_stack(grid: Grid) -> bool:
    return not (grid.trials or grid.folds)


def _build(
    experiment: Experiment, runtime: Runtime, grid: Grid, wants_hold_out: bool
) -> tuple[Training, bool]:
    """Builds the run, and says whether the sweep's validation rows could be held out of it."""
    seeds = 1
    if _may_stack(grid) and grid.seeds >= _FEWEST_STACKED_SEEDS:
        seeds = grid.seeds
    if wants_hold_out:
        train = experiment.train.model_copy(update={"validation": HELD_OUT})
        holding_out = replace(experiment, train=train)
        with suppress(NoHoldOut):
            return build(holding_out, runtime, seeds=seeds, warns_of_leaks=False), True
    return build(experiment, runtime, seeds=seeds, warns_of_leaks=False), False


def _metric(training: Training, job: Job) -> tuple[str, str]:
    """Returns the metric to rank or to list by, and its direction.

    Where nothing is chosen by it, the test rows stand in for missing validation rows.
    """
    splits = training.splits
    uses_test_rows = not job.grid.is_compared and "test" in splits and "validation" not in splits
    scores = training.scores
    if uses_test_rows:
        scores = replace(scores, splits=["validation"])
    usual = "train_loss"
    if "validation" in scores.splits:
        names = (each.name for each in training.evaluator.metrics)
        usual = next((name for name in names if name in ("accuracy", "rmse")), "loss")
    score = scores.choose("sweep", job.grid.metric or usual, job.grid.direction)
    if uses_test_rows and not score.is_logged:
        return re.sub("^validation_", "test_", score.name), score.direction
    return score.name, score.direction


def _given_dataset(job: Job, experiment: Experiment) -> Table:
    given = as_table(job.grid.source_for(job.settings).merged().get("dataset", {}))
    table = experiment.dataset.table()
    return {key: value for key, value in table.items() if key in given or key == "name"}


def _held_out(training: Training, grid: Grid) -> tuple[float, int] | None:
    """Returns what decides the rows that are held out: their share, and the first seed."""
    share = training.experiment.train.validation
    if not share:
        return None
    return share, grid.first_seed


def _scored_targets(training: Training) -> str | None:
    """Returns a digest of a sample of the validation rows' targets, if there are such."""
    split = training.splits.get("validation")
    if split is None:
        return None
    _, target = split_batch(split.at_most(_COMPARED_ROWS, in_sequence=False).first(_COMPARED_ROWS))
    tensors = list(all_tensors(target))
    if not tensors:
        return None
    return digest({"rows": split.length, "targets": tensors})


def _warnings(training: Training) -> list[str]:
    """Returns the run's warnings, and the sweep's own for each leak.

    A run's warning of a leak advises another seed, which is no use to a sweep.
    """
    warnings = training.inbox.texts("warning")
    trainer = "start_from" if training.experiment.start_from else "The module"
    for split in training.origin.leaks:
        warnings.append(
            f"{trainer} may have trained on a seed's {split} rows, "
            f"so the {split} scores may be too good."
        )
    return warnings


def _why_unvalidated(experiment: Experiment, wants_hold_out: bool) -> str:
    if not experiment.has_data:
        return "There is no data set to validate on"
    if not experiment.is_scored:
        return "The step function has no train.loss or objective beside it to be scored by"
    if wants_hold_out:
        return "The data has no validation split, and its rows cannot be held out"
    return "There are too few rows to spare for validation"
