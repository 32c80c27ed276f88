"""Loads the data for a run: with what it inherits, and what it needs of a stream."""

from gpurun.config.experiment import Experiment
from gpurun.data import loading
from gpurun.data.loading import Inherited, LoadedData
from gpurun.data.stream_preview import StreamNeeds
from gpurun.optim.building import counts_epochs, to_count_steps
from gpurun.runtime.runtime import Runtime
from gpurun.setup.model_defaults import as_trained
from gpurun.setup.stored import ResumedRun, StoredRun, find_earlier


def load_data(experiment: Experiment, runtime: Runtime, stored: StoredRun | None) -> LoadedData:
    """Loads the data as the weights of `stored` expect it: a resumed run's, or start_from's."""
    dataset = as_trained(experiment, stored).dataset
    inherited = stored.inherited_by(dataset) if stored else Inherited()
    needs = StreamNeeds(_streams_that_must_end(experiment), isinstance(stored, ResumedRun))
    return loading.load(experiment, dataset, inherited, needs, runtime)


def load_for_new_run(experiment: Experiment, runtime: Runtime) -> LoadedData:
    """Loads the data as `build` would for a new run."""
    return load_data(experiment, runtime, find_earlier(experiment, runtime.context.runs_dir))


def _streams_that_must_end(experiment: Experiment) -> dict[str, str]:
    """Returns, for each split that cannot be endless, what to change if it is."""
    train = experiment.train
    advice = {}
    if experiment.is_scored and not train.evaluate_batches:
        evaluated = ["validation", "test"]
        if not experiment.trains:
            evaluated.append("train")
        advice = dict.fromkeys(evaluated, "set train.evaluate_batches")
    if experiment.trains and not train.steps:
        advice["train"] = "set train.steps in place of epochs"
    elif train.batch_size == "all":
        advice["train"] = "give train.batch_size a number"
    elif counts_epochs(experiment):
        advice["train"] = f"the scheduler cannot count epochs: {to_count_steps(experiment)}"
    return advice
