"""The metrics that steer a run. None of them may come from the test rows."""

from collections.abc import Collection, Sequence

from gpurun.contract.errors import InputError, suggest
from gpurun.experiment.experiment import Experiment
from gpurun.experiment.settings import Plateau
from gpurun.training.metrics import Metric
from gpurun.training.progress import Watch

# As in torch's ReduceLROnPlateau.
_PLATEAU_MARGIN = 1e-4


def selectable(
    key: str, wanted: str, splits: Collection[str], metrics: Sequence[Metric]
) -> tuple[str, str]:
    """The full name and the direction of a metric to choose by."""
    name = wanted.replace("-", "_")
    if name == "train_loss":
        return name, "min"
    if name.startswith("test_"):
        raise InputError(
            f"{key}: choosing by {name} would spoil the test rows. "
            f"Use {name.replace('test_', 'validation_', 1)}."
        )
    name = name if name.startswith("validation_") else f"validation_{name}"
    directions = {"validation_loss": "min"} | {f"validation_{m.name}": m.direction for m in metrics}
    if name not in directions:
        raise InputError(f"{key}: there is no metric {name!r}. {suggest(name, directions)}")
    if "validation" not in splits:
        raise InputError(f"{key}: {name} needs validation rows. Set train.validation = 0.1.")
    if not (direction := directions[name]):
        raise InputError(f'{key}: give {name} a direction, "max" or "min", in train.metrics')
    return name, direction


def make_watches(
    experiment: Experiment, splits: Collection[str], metrics: Sequence[Metric]
) -> dict[str, Watch]:
    watches = {}
    if early := experiment.train.early_stop:
        metric = selectable("train.early_stop.metric", early.metric, splits, metrics)
        watches["early_stop"] = Watch("early_stop", *metric, early.patience)
    if experiment.scheduler and isinstance(plateau := experiment.scheduler.options, Plateau):
        usual = "validation_loss" if "validation" in splits else "train_loss"
        metric = selectable("scheduler.metric", plateau.metric or usual, splits, metrics)
        watches["plateau"] = Watch("plateau", *metric, plateau.patience_epochs, _PLATEAU_MARGIN)
    return watches
