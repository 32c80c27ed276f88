"""A finished run's model, rebuilt without its training data. This runs the code the run names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.assembly.modelling import float_type, import_model, make_model
from gpurun.contract.component import load_callable
from gpurun.contract.data import DataInfo, Rows
from gpurun.contract.errors import InputError
from gpurun.experiment.experiment import Code, Experiment
from gpurun.experiment.resolve import resolve
from gpurun.experiment.source import open_source
from gpurun.experiment.usercode import Loader
from gpurun.explain import explaining
from gpurun.host import Host
from gpurun.runner.records import plain_values
from gpurun.store import tensors
from gpurun.store.folder import Record, RunFolder
from gpurun.training.batches import forward, leaves, mapped
from gpurun.training.learner import load_weights, section
from gpurun.training.objective import Decoder
from gpurun.training.preprocessing import Preprocessor, Recipe
from gpurun.training.randomness import Generators

Inputs = Sequence[str | Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Trained:
    experiment: Experiment
    loader: Loader
    model: nn.Module
    info: DataInfo
    recipe: Recipe
    decoder: Decoder
    stored: Record
    """data.json."""

    @property
    def dtype(self) -> torch.dtype:
        return float_type(self.experiment)

    def preprocessor(self, from_raw: bool) -> Preprocessor:
        """Not `from_raw`, it takes pixels as floats from 0 to 1, as other tools give them."""
        recipe = self.recipe if from_raw else replace(self.recipe, divisor=None)
        return Preprocessor(recipe, self.dtype)


def open_trained(folder: RunFolder, host: Host) -> Trained:
    record = folder.record()
    source = open_source(folder.experiment_file)
    # The machine that uses a model need not have the device or trackers that trained it.
    kept = {k: v for k, v in source.document.items() if k not in ("device", "trackers")}
    experiment = resolve(replace(source, document=kept), host.registry)
    generators = Generators()
    with explaining(InputError, record["id"]), generators.preserved():
        weights = _weights(folder, record, host.observer.warn)
        stored = folder.data()
        shapes = {k: tuple(v) for k, v in stored["info"].items() if isinstance(v, list)}
        info, loader = DataInfo(**stored["info"] | shapes), Loader()
        import_model(experiment, loader, generators)
        model = make_model(experiment, info, loader, generators).cpu()
        load_weights(model, weights, "the run's weights")
        return Trained(
            experiment=experiment,
            loader=loader,
            model=model.eval(),
            info=info,
            recipe=Recipe(**stored["preprocess"]),
            decoder=Decoder(**stored["decoder"]),
            stored=stored,
        )


def _weights(folder: RunFolder, record: Record, warn: Callable[[str], None]) -> dict[str, Tensor]:
    if record["status"] == "finished":
        return tensors.load(folder.weights_file).tensors
    if not (checkpoint := tensors.load_checkpoint(folder, warn)):
        raise InputError(f"it is {record['status']}, and has saved no weights")
    step = checkpoint.values["progress"]["step"]
    warn(f"{record['id']} is {record['status']}: using its checkpoint at step {step}.")
    return section("best", checkpoint.tensors) or section("model", checkpoint.tensors)


class _Around:
    """Hooks rather than a wrapper, so that the model keeps its class and its state_dict's keys."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor

    def before(self, model: nn.Module, arguments: tuple[Any, ...]) -> Any:
        return self.preprocessor.to(arguments[0].device)(arguments[0]), *arguments[1:]

    def after(self, model: nn.Module, arguments: Any, output: Any) -> Any:
        return self.preprocessor.in_target_units(output)


def with_preprocessing(trained: Trained) -> nn.Module:
    preprocessor = trained.preprocessor(from_raw=False)
    if preprocessor.recipe != Recipe():
        around = _Around(preprocessor)
        trained.model.register_forward_pre_hook(around.before)
        trained.model.register_forward_hook(around.after)
    return trained.model


def predict(trained: Trained, inputs: Inputs, warn: Callable[[str], None]) -> list[Record]:
    with explaining(InputError):
        rows = _read(trained, inputs)
        for note in rows.notes:
            warn(note)
        preprocessor, size = (
            trained.preprocessor(from_raw=True),
            trained.experiment.train.batch_size,
        )
        results: list[Record] = []
        for start in range(0, len(leaves(rows.inputs)[0]), size):
            batch = mapped(lambda tensor, start=start: tensor[start : start + size], rows.inputs)  # type: ignore[misc]
            with torch.no_grad():
                output = leaves(forward(trained.model, preprocessor(batch)))[0]
            count = len(leaves(batch)[0])
            output = output if output.ndim and len(output) == count else output[None]
            if not output.isfinite().all():
                raise InputError("the model's output is not finite: is an input empty or huge?")
            results += _decode(trained, preprocessor.in_target_units(output.double()))
    names: Sequence[str | None] = rows.names or [None] * len(results)
    return [{"input": name, **result} for name, result in zip(names, results, strict=True)]


def _read(trained: Trained, inputs: Inputs) -> Rows:
    dataset = trained.experiment.dataset
    if isinstance(dataset, Code):
        read = getattr(trained.loader.module(dataset), "read", None)
    else:
        read = dataset.entry.component.read and load_callable(dataset.entry.component.read)
    if not read:
        return _read_values(trained, inputs)
    rows = read(trained.stored["state"], list(inputs))
    if not isinstance(rows, Rows):
        names = [item if isinstance(item, str) else ",".join(item) for item in inputs]
        one_each = leaves(rows) and len(leaves(rows)[0]) == len(names)
        rows = Rows(inputs=rows, names=names if one_each else None)
    if not leaves(rows.inputs):
        raise InputError(f"the `read` of {dataset.name} returned no tensor")
    return rows


def _read_values(trained: Trained, inputs: Inputs) -> Rows:
    row = trained.stored["row"]
    if row is None or any(isinstance(item, str) for item in inputs):
        raise InputError(
            f"{trained.experiment.dataset.name} has no `read(state, inputs)` beside it to turn "
            f"this into rows. Add one{', or give numbers with --values' if row else ''}."
        )
    dtype, count = getattr(torch, row["dtype"]), math.prod(row["shape"])
    rows = []
    for cells in inputs:
        try:
            numbers = [(float if dtype.is_floating_point else int)(cell) for cell in cells]
        except ValueError as error:
            raise InputError(f"--values {','.join(cells)}: {error}") from error
        if len(numbers) != count:
            raise InputError(f"--values has {len(numbers)} numbers, and the model takes {count}")
        rows.append(torch.tensor(numbers, dtype=dtype).view(row["shape"]))
    return Rows(inputs=torch.stack(rows), names=[",".join(cells) for cells in inputs])


def _decode(trained: Trained, output: Tensor) -> list[Record]:
    decoder, classes = trained.decoder, trained.info.classes
    predictions = decoder.predictions(output)
    if decoder.task not in ("classification", "binary") or predictions[0].numel() > 1:
        shown = predictions.float() if decoder.task == "other" else predictions
        return [{"prediction": plain_values(row)} for row in shown]
    chances = decoder.probabilities(output).reshape(len(output), -1)
    if decoder.task == "binary":
        chances = torch.cat([1 - chances, chances], dim=1)
    labels = [*(classes or ()), *range(len(classes or ()), chances.shape[1])]
    return [
        {
            "prediction": labels[best],
            "probability": row[best],
            "probabilities": dict(zip(map(str, labels), row, strict=False)),
        }
        for best, row in zip(predictions.flatten().tolist(), chances.tolist(), strict=True)
    ]
