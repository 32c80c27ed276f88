"""Loads the weights that start_from names into a new model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from gpurun.config.experiment import Experiment
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox, warn
from gpurun.model import attributes
from gpurun.model.building import is_an_instance
from gpurun.model.state import load_weights, loose_buffers, parted_ties
from gpurun.model.ties import first_names
from gpurun.process.explain import explaining
from gpurun.setup.stored import StoredRun, find_earlier
from gpurun.store import checkpoints, tensors
from gpurun.store.checkpoints import Learnt


def load_first_weights(
    model: nn.Module,
    experiment: Experiment,
    start_from: str,
    earlier: StoredRun | None,
    info: DataInfo,
) -> None:
    """Gives the model the weights of a run or a file. `earlier` is the run that they belong to."""
    with explaining(InputError, key="start_from"):
        weights = _read(Path(start_from), earlier).weights(first_names(model))
    overruled = _overruled_attributes(model, weights, experiment, earlier)
    if overruled:
        warn(
            f"The new model is built with another {' and '.join(overruled[:3])} than "
            "start_from's was, and keeps its own."
        )
        weights = attributes.without(weights, overruled)
    if earlier and info.task == earlier.setup.info.task == "classification":
        weights |= _resized_head(model, weights, earlier.setup.info, info)
    for name, buffer in loose_buffers(model).items():
        saved = weights.get(name)
        if saved is None:
            continue
        if saved.shape != buffer.shape:
            del weights[name]
            warn(f"The buffer {name} has another shape in start_from, so it starts afresh.")
        elif not torch.equal(saved.to(buffer), buffer):
            warn(f"The buffer {name} is non-persistent, and gets its value from start_from too.")
    load_weights(model, weights, f"start_from ({start_from})")
    parted = parted_ties(model, weights)
    if parted:
        problem = f"{' and '.join(parted)} are tied, and differ in {start_from}"
        raise InputError(problem, key="start_from")


def source_digest(experiment: Experiment, runs_dir: Path) -> str | None:
    """Returns a digest of the weights that start_from gives now."""
    if not experiment.start_from:
        return None
    earlier = find_earlier(experiment, runs_dir)
    # The run that loads them gives the warnings.
    with Inbox():
        return tensors.sha256(_read(Path(experiment.start_from), earlier).weights({}))


def _read(path: Path, earlier: StoredRun | None) -> Learnt:
    if path.name in (checkpoints.LATEST, checkpoints.PREVIOUS):
        return checkpoints.learnt_in(checkpoints.read(path))
    if earlier and (path == earlier.folder.weights_file or not path.is_file()):
        return checkpoints.learnt(earlier.folder)
    return Learnt(tensors.load_weights(path))


def _overruled_attributes(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    experiment: Experiment,
    earlier: StoredRun | None,
) -> list[str]:
    """Names the saved attributes to which the new run's options or code give another value.

    A tensor that differs only by chance, as fixed random features do, belongs with the weights.
    """
    different = attributes.built_otherwise(model, weights)
    if not (different and earlier):
        return list(different)
    stored = earlier.record.experiment
    old_options = {key: value for key, value in stored["model"].items() if key != "name"}
    is_drawn_anew = stored["seed"] != experiment.seed or is_an_instance(experiment.model)
    if is_drawn_anew and old_options == experiment.model.arguments:
        return [name for name, has_tensors in different.items() if not has_tensors]
    return list(different)


def _resized_head(
    model: nn.Module, weights: Mapping[str, Tensor], old: DataInfo, new: DataInfo
) -> dict[str, Tensor]:
    """Returns the head's weights for another number of classes.

    A class that has kept its place keeps its row. The other rows are the new model's own.
    """
    if old.outputs == new.outputs:
        return {}
    pairs = zip(old.classes or (), new.classes or (), strict=False)
    kept_rows = [row for row, (before, after) in enumerate(pairs) if before == after]
    resized = {}
    for name, fresh in model.state_dict().items():
        saved = weights.get(name)
        if saved is None or fresh.shape[:1] != (new.outputs,):
            continue
        if saved.shape == (old.outputs, *fresh.shape[1:]):
            resized[name] = fresh.to("cpu", saved.dtype, copy=True)
            resized[name][kept_rows] = saved[kept_rows]
    if resized:
        warn(
            f"There are {new.outputs} classes in place of {old.outputs}, so the new ones' rows of "
            f"{', '.join(resized)} start untrained."
        )
    return resized
