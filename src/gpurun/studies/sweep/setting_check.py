"""Inside a worker: checks a setting before any trial starts."""

from contextlib import suppress
from dataclasses import replace

from gpurun.checks.answers import Finding
from gpurun.config.experiment import Experiment
from gpurun.contract.errors import InputError
from gpurun.contract.messages import warn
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
from gpurun.studies.sweep import input_checks
from gpurun.studies.sweep.jobs import HELD_OUT, UNCHECKED, CheckedSetting, Job
from gpurun.studies.sweep.plan import Plan
from gpurun.training.build import build
from gpurun.training.training import Training

_FEWEST_ROWS_TO_SPARE = 50
_FEWEST_STACKED_SEEDS = 4


def check(job: Job, context: RunContext) -> CheckedSetting:
    """Builds the setting, and says how it would be trained and ranked."""
    plan = job.plan
    experiment = input_checks.experiment_of(job, job.settings, context)
    with open_runtime(experiment, context) as runtime, explaining(InputError, experiment.label):
        loaded = load_for_new_run(experiment, runtime)
        signature = input_checks.signature_of(job, experiment.seed, loaded.fingerprint)
        signature.start_from_sha256 = source_digest(experiment, context.runs_dir)
        signature = input_checks.without_randomness(job, signature, runtime)

        wants_hold_out = _wants_hold_out(experiment, loaded, plan)
        experiment = _with_telling_seed(experiment, plan, context)
        training, holds_out = _build(experiment, runtime, plan, wants_hold_out)
        metric, direction = _ranking_metric(training, plan)
        if job.expected_answers:
            _require_same_answers(training, job.expected_answers)
        leak = None if metric.startswith("train_") else training.origin.leaks.get("validation")
        return CheckedSetting(
            holds_out=holds_out,
            metric=metric,
            direction=direction,
            is_stacked=training.engine.name == "stacked" and _may_stack(plan),
            warnings=_warnings(training),
            data=signature,
            is_users_data=bool(experiment.dataset.code),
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


def _wants_hold_out(experiment: Experiment, loaded: LoadedData, plan: Plan) -> bool:
    """Whether the sweep needs validation rows of its own, and the data can spare them."""
    return (
        "validation" not in loaded.splits
        and not experiment.train.holds_out
        and len(loaded.splits["train"]) >= _FEWEST_ROWS_TO_SPARE
        and not (plan.metric or "").startswith("train_")
        and (experiment.is_scored or bool(experiment.callbacks and plan.direction))
    )


def _with_telling_seed(experiment: Experiment, plan: Plan, context: RunContext) -> Experiment:
    """Takes another seed than start_from's, to see whether that trained on rows it holds out."""
    earlier = find_trainer(experiment, find_earlier(experiment, context.runs_dir))
    if earlier and earlier.record.experiment["seed"] == experiment.seed:
        return replace(experiment, seed=experiment.seed + plan.seeds - 1)
    return experiment


def _may_stack(plan: Plan) -> bool:
    return not (plan.budget or plan.folds)


def _build(
    experiment: Experiment, runtime: Runtime, plan: Plan, wants_hold_out: bool
) -> tuple[Training, bool]:
    """Builds the run, and says whether the sweep's validation rows could be held out of it."""
    seeds = 1
    if _may_stack(plan) and plan.seeds >= _FEWEST_STACKED_SEEDS:
        seeds = plan.seeds
    if wants_hold_out:
        train = experiment.train.model_copy(update={"validation": HELD_OUT})
        holding_out = replace(experiment, train=train)
        with suppress(NoHoldOut):
            return build(holding_out, runtime, seeds=seeds, warns_of_leaks=False), True
    return build(experiment, runtime, seeds=seeds, warns_of_leaks=False), False


def _ranking_metric(training: Training, plan: Plan) -> tuple[str, str]:
    """Returns the metric to rank by, and its direction."""
    metrics = training.evaluator.metrics
    usual = "train_loss"
    if "validation" in training.splits:
        usual = next((each.name for each in metrics if each.name in ("accuracy", "rmse")), "loss")
    score = training.scores.choose("sweep", plan.metric or usual, plan.direction)
    return score.name, score.direction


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
