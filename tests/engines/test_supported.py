"""A key that no engine has been told of is declined by each fast engine."""

import dataclasses
import typing

import pytest

import gpurun
from gpurun.components import core_parts
from gpurun.config import settings
from gpurun.engines import supported
from gpurun.model import functions, losses
from gpurun.model.objective import Objective
from support import built, experiment

pytestmark = pytest.mark.usefixtures("stand_in_backends")

# Where "auto" takes each engine: the device, and the number of seeds.
PLACES = {"dense": ("cpu", 1), "stacked": ("cpu", 4), "graph": ("recorder", 1)}


class NewTrain(settings.Train):
    noise: float = 0.0


class NewAdam(core_parts.Adam):
    noise: float = 0.0


class NewCrossEntropy(core_parts.CrossEntropy):
    noise: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewLoss(losses.Loss):
    noise: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewObjective(Objective):
    noise: float = 0.0


def add_noise(monkeypatch, table, value):
    """Gives the table a new key, `noise`, and returns the tables that set it to this value."""
    if table == "train":
        monkeypatch.setattr(settings, "Train", NewTrain)
        return {"train": {"noise": value}}
    if table == "optimizer":
        monkeypatch.setattr(core_parts, "Adam", NewAdam)
        return {"optimizer": {"name": "adam", "noise": value}}
    if table == "loss":
        monkeypatch.setattr(core_parts, "CrossEntropy", NewCrossEntropy)
        monkeypatch.setattr(losses, "Loss", NewLoss)
        return {"train": {"loss": {"name": "cross-entropy", "noise": value}}}
    monkeypatch.setattr(functions, "Objective", lambda **given: NewObjective(noise=value, **given))
    return {}


def engine_for(engine, tables, wanted="auto"):
    """Returns the name of the engine that is built where "auto" would usually take `engine`."""
    device, seeds = PLACES[engine]
    document = experiment(device=device, **tables)
    with built(document, seeds, {"train.engine": wanted}) as training:
        return training.engine.name


@pytest.mark.parametrize("engine", PLACES)
@pytest.mark.parametrize("table", ["train", "optimizer", "loss", "objective"])
class TestANewKey:
    def test_is_declined(self, monkeypatch, table, engine):
        tables = add_noise(monkeypatch, table, 0.5)
        assert engine_for(engine, tables) == "eager"
        message = f"train.engine: {engine} cannot run this: it does not support {table}.noise. "
        with pytest.raises(gpurun.InputError, match=message):
            engine_for(engine, tables, wanted=engine)

    def test_changes_nothing_at_its_default(self, monkeypatch, table, engine):
        assert engine_for(engine, add_noise(monkeypatch, table, 0.0)) == engine

    def test_is_taken_once_it_is_listed(self, monkeypatch, table, engine):
        listed = supported.SUPPORTED[engine] | {f"{table}.noise"}
        monkeypatch.setitem(supported.SUPPORTED, engine, listed)
        assert engine_for(engine, add_noise(monkeypatch, table, 0.5)) == engine


def test_a_new_built_in_loss_is_not_computed_as_another(monkeypatch):
    monkeypatch.setattr(losses, "build", lambda name, options, data: losses.Loss(name="huber"))
    document = experiment(dataset={"name": "xor"}, train={"loss": "mae", "engine": "dense"})
    with pytest.raises(gpurun.InputError, match="the loss is huber"), built(document):
        pass


@pytest.mark.parametrize(
    ("engine", "tables", "reason"),
    [
        ("dense", {"train": {"precision": "bf16"}}, "the precision is bf16"),
        ("dense", {"train": {"accumulate": 2}}, "train.accumulate is above 1"),
        (
            "dense",
            {"train": {"loss": {"name": "cross-entropy", "class_weights": "balanced"}}},
            "the loss has class weights or an ignored label",
        ),
        (
            "dense",
            {"train": {"loss": {"name": "cross-entropy", "ignore_index": 0}}},
            "the loss has class weights or an ignored label",
        ),
        ("stacked", {"train": {"clip_norm": 1.0}}, "train.clip_norm acts on each seed apart"),
        (
            "graph",
            {"optimizer": {"name": "sgd", "momentum": 0.9, "dampening": 0.1}},
            "the optimizer has dampening",
        ),
    ],
)
def test_a_known_key_is_declined_in_its_own_words(engine, tables, reason):
    with pytest.raises(gpurun.InputError, match=f"{engine} cannot run this: {reason}. "):
        engine_for(engine, tables, wanted=engine)


def test_every_listed_name_is_real():
    real = {
        supported.CUSTOM_LOSS,
        supported.IRREGULAR_BATCHES,
        supported.SEVERAL_OPTIMIZERS,
        supported.SEVERAL_RANKS,
    }
    real |= {f"train.{name}" for name in settings.Train.model_fields}
    real |= {f"objective.{field.name}" for field in dataclasses.fields(Objective)}
    real |= {f"loss.{field.name}" for field in dataclasses.fields(losses.Loss)}
    real |= {f"loss.name={loss.name}" for loss in core_parts.gpurun_losses()}
    for optimizer in core_parts.gpurun_optimizers():
        real |= {f"optimizer.{name}" for name in optimizer.options.model_fields}
    precisions = typing.get_args(settings.Train.model_fields["precision"].annotation)
    real |= {f"train.precision={precision}" for precision in precisions}

    for names in (supported.OUTSIDE_THE_STEP, supported.REASONS, *supported.SUPPORTED.values()):
        assert set(names) - real == set()
