"""The run whose weights a run gets, by start_from or by resuming, and what those weights expect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from gpurun.components.registry import DISTRIBUTION, Registry
from gpurun.config.experiment import Experiment
from gpurun.config.parts import Part
from gpurun.contract.data import DataInfo
from gpurun.contract.errors import InputError
from gpurun.contract.messages import Inbox
from gpurun.data.preprocessing import PreprocessSpec
from gpurun.model.decoding import Decoder
from gpurun.model.losses import DEFAULT_LOSSES
from gpurun.model.state import load_weights, loose_buffers, parted_ties
from gpurun.process.explain import explaining
from gpurun.store import catalog, checkpoints, tensors
from gpurun.store.folder import RunFolder
from gpurun.store.records import Json, RunRecord

Say = Callable[[str], None]


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    record: RunRecord
    data: Json
    """Its data.json."""
    is_resumed: bool = False
    has_weights: bool = True
    """False for a resumed run that stopped before its first save."""

    @classmethod
    def find(cls, experiment: Experiment, runs_dir: Path) -> "EarlierRun | None":
        """None where start_from is absent, or is a file of weights outside any run."""
        if not (reference := experiment.start_from):
            return None
        with explaining(InputError, key="start_from"):
            if not (file := Path(reference)).is_file():
                folder = catalog.find_run(runs_dir, reference)
            elif not (folder := RunFolder(file.parent)).exists():
                return None
            return cls(folder, folder.record(), folder.data())

    @property
    def spec(self) -> PreprocessSpec:
        return PreprocessSpec(**self.data["preprocess"])

    @property
    def decoder(self) -> Decoder:
        return Decoder(**self.data["decoder"])

    @property
    def info(self) -> DataInfo:
        stored = self.data["info"]
        return DataInfo(**stored | {k: tuple(v) for k, v in stored.items() if isinstance(v, list)})

    def has(self, part: Part) -> bool:
        """The same model or data set, whatever its options and wherever its file lies."""
        then = str(self.record.experiment[part.entry.kind]["name"])
        names = {then.rpartition("/")[2], part.name.rpartition("/")[2]}
        is_alias = names == {"csv", "table"} and "features" in self.data["state"]
        return len(names) == 1 or (is_alias and part.entry.distribution == DISTRIBUTION)

    def loss(self, registry: Registry, note: Say) -> Part:
        """Another run's code is never run, so that has a stand-in."""
        written = self.record.experiment.get("train", {}).get("loss")
        table = dict(written or self.data.get("loss", {"name": ":"}))
        name, decoder = table.pop("name"), self.decoder
        if name not in DEFAULT_LOSSES.values() and name not in ("nll", "mae"):
            if self.data.get("own_scoring"):
                raise InputError(
                    f"no built-in loss can stand in for {self.record.id}'s own. Name "
                    "that in [train], with epochs = 0 to only score.",
                    key="start_from",
                )
            ignored = self.data.get("padding", table.get("ignore_index", -100))
            is_cut_at_half = decoder.task == "binary" and decoder.gives_probabilities
            name = "mse" if is_cut_at_half else DEFAULT_LOSSES[decoder.task]
            table = {"ignore_index": ignored} if "entropy" in name else {}
            note(f"The loss is {name}, which may not be what {self.record.id} was trained with.")
        entry = registry.find("loss", name)
        return Part(name, entry, entry.component.options(**table))


def load_first_weights(
    model: nn.Module, start_from: str, earlier: EarlierRun | None, info: DataInfo, warn: Say
) -> None:
    with explaining(InputError, key="start_from"):
        weights = _weights(Path(start_from), earlier)
    if earlier and info.task == earlier.info.task == "classification":
        weights |= _resized_head(model, weights, earlier.info, info, warn)
    for name, own in loose_buffers(model).items():
        if (saved := weights.get(name)) is not None and saved.shape != own.shape:
            del weights[name]
            warn(f"The buffer {name} has another shape in start_from, so it starts afresh.")
        elif saved is not None and not torch.equal(saved.to(own), own):
            warn(f"The buffer {name} is non-persistent, and gets its value from start_from too.")
    load_weights(model, weights, f"start_from ({start_from})")
    if parted := parted_ties(model, weights):
        raise InputError(
            f"{' and '.join(parted)} are tied, and differ in {start_from}", key="start_from"
        )


def source_digest(experiment: Experiment, runs_dir: Path) -> str | None:
    """Of the weights that start_from gives now."""
    if not experiment.start_from:
        return None
    earlier = EarlierRun.find(experiment, runs_dir)
    with Inbox():
        return tensors.sha256(_weights(Path(experiment.start_from), earlier))


def _weights(place: Path, earlier: EarlierRun | None) -> dict[str, Tensor]:
    if place.name in (checkpoints.LATEST, checkpoints.PREVIOUS):
        return checkpoints.weights_in(checkpoints.read(place))
    if earlier and (place == earlier.folder.weights_file or not place.is_file()):
        return checkpoints.weights(earlier.folder)
    return tensors.load_weights(place)


def _resized_head(
    model: nn.Module, weights: Mapping[str, Tensor], then: DataInfo, now: DataInfo, warn: Say
) -> dict[str, Tensor]:
    """For another number of classes. Those that kept their places keep their rows."""
    pairs = zip(then.classes or (), now.classes or (), strict=False)
    kept = [place for place, (old, new) in enumerate(pairs) if old == new]
    resized = {}
    for name, own in model.state_dict().items():
        shapes = (then.outputs, *own.shape[1:]), (now.outputs, *own.shape[1:])
        if name in weights and (weights[name].shape, own.shape) == shapes and len(set(shapes)) > 1:
            resized[name] = own.to("cpu", weights[name].dtype, copy=True)
            resized[name][kept] = weights[name][kept]
    if resized:
        warn(
            f"There are {now.outputs} classes in place of {then.outputs}, so the new ones' rows of "
            f"{', '.join(resized)} start untrained."
        )
    return resized
