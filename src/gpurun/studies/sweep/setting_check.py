"""Inside a worker: checks a setting before any trial starts."""

from contextlib import suppress
from dataclasses import replace

from gpurun.callbacks.monitors import selectable
from gpurun.contract.errors import InputError
from gpurun.data.kinds.split import NoHoldOut
from gpurun.process.context import RunContext
from gpurun.process.explain import explaining
from gpurun.runtime.runtime import open_runtime
from gpurun.setup.loading import load_for_new_run
from gpurun.setup.stored import find_earlier
from gpurun.start_from.weights import source_digest
from gpurun.studies.sweep import input_checks
from gpurun.studies.sweep.jobs import HELD_OUT, Checked, Job
from gpurun.training.build import build

_FEWEST_ROWS_TO_SPARE = 50
_FEWEST_STACKED_SEEDS = 4
_LEAK = "start_from may have trained on a seed's {0} rows, so the {0} scores may be too good."


def check(job: Job, context: RunContext) -> Checked:
    """Builds the setting, and says how it would be trained and ranked."""
    experiment, plan = input_checks.experiment_of(job, job.settings, context), job.plan
    with open_runtime(experiment, context) as runtime, explaining(InputError, experiment.label):
        loaded = load_for_new_run(experiment, runtime)
        splits, own = loaded.splits, input_checks.seen(job, experiment.seed, loaded.fingerprint)
        own.start_from_sha256 = source_digest(experiment, context.runs_dir)
        witness = input_checks.first_witness(job, own, runtime)
        holds_out = (
            "validation" not in splits
            and not experiment.train.holds_out
            and len(splits["train"]) >= _FEWEST_ROWS_TO_SPARE
            and plan.metric != "train_loss"
        )
        earlier = find_earlier(experiment, context.runs_dir)
        if earlier and earlier.record.experiment["seed"] == experiment.seed:
            # Another seed, to see whether the earlier run has trained on rows that it holds out.
            experiment = replace(experiment, seed=experiment.seed + plan.seeds - 1)
        may_stack = plan.seeds >= _FEWEST_STACKED_SEEDS and not (plan.budget or plan.folds)
        seeds, training = plan.seeds if may_stack else 1, None
        why = "There are too few rows to spare for validation"
        if not experiment.is_scored:
            why = "The step function has no train.loss or objective beside it to be scored by"
        elif holds_out:
            why = "The data has no validation split, and its rows cannot be held out"
            train = experiment.train.model_copy(update={"validation": HELD_OUT})
            with suppress(NoHoldOut):
                training = build(replace(experiment, train=train), runtime, seeds=seeds)
        holds_out, training = bool(training), training or build(experiment, runtime, seeds=seeds)
        metrics = training.evaluator.metrics
        usual = next((m.name for m in metrics if m.name in ("accuracy", "rmse")), "loss")
        wanted = plan.metric or (usual if "validation" in training.splits else "train_loss")
        metric, direction = selectable("sweep.metric", wanted, training.splits, metrics)
        stacks = training.engine.name == "stacked" and not (plan.budget or plan.folds)
        is_users = bool(experiment.dataset.code)
        # Their advice, to change the seed, is no use to a sweep.
        leaked = [leak.warning for leak in training.origin.leaks.values()]
        notes = [each for each in training.inbox.texts("warning") if each not in leaked]
        notes += [_LEAK.format(split) for split in training.origin.leaks]
        leak = training.origin.leaks.get(metric.partition("_")[0])
        is_leaked = bool(leak and leak.is_certain)
        return Checked(
            holds_out, metric, direction, stacks, notes, witness, is_users, is_leaked, why
        )
