"""Values from the command line are read by their key's type."""

import json

import pytest

import gpurun
from gpurun.cli import common
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.flags import read_alternatives
from gpurun.config.layers import lookup
from gpurun.config.resolve import resolve
from gpurun.studies.sweep.plan import Plan
from support import cli, cli_json, experiment, plan_of, run, runs_dir, toy, write

TABLE = experiment(
    dataset={"name": "csv", "path": "a.csv", "target": "y"},
    preprocess={"normalize": True},
    train={"loss": "cross-entropy"},
)
OWN = {"name": "torch.nn:Identity", "on": True, "rate": 1, "sizes": [8], "cols": ["a"]}
OWN |= {"tag": "1.9", "padding": "same"}
PLUGIN = """
import enum, typing, pydantic, gpurun

class Level(enum.Enum):
    low = "1"

class Inner(gpurun.Options):
    tag: str = "a"
    more: "Inner | None" = None

def sides(value):
    return [int(side) for side in value.split("x")] if isinstance(value, str) else value

class Options(gpurun.Options):
    inner: Inner = Inner()
    tags: dict[str, str] = {}
    level: Level = Level.low
    pair: tuple[str, int] = ("a", 1)
    renamed: str = pydantic.Field("a", alias="as")
    size: typing.Annotated[list[int], pydantic.BeforeValidator(sides)] = [1]
    free: typing.Any = 1
    either: list[int] | list[str] = []

@gpurun.hookimpl
def gpurun_models():
    return [gpurun.Component(name="typed", summary="", build="a:b", options=Options)]
"""
NET = """
import torch

def net(data, bias=True, rate: float = 0.5, tag: str = "a", sizes=(8,), norm="batch", free=None,
        pad: int | str = 0, out_dir: str = "x"):
    return torch.nn.Linear(data.input_shape[0], data.outputs, bias=bias)
"""


def flagged(document, *assignments):
    return open_source(document).overridden(common.overrides(assignments))


def resolved(document, *assignments):
    return resolve(flagged(document, *assignments), discover()).document()


def assert_read(document, assignments, expected):
    """The last assignment's key. JSON tells 1 from 1.0 and from true."""
    *before, last = assignments.split(" & ")
    found = lookup(resolved(document, *before, last), last.partition("=")[0])
    assert json.dumps(found) == json.dumps(expected)


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        *((f"start_from={id}", id) for id in ("123456", "1e5432", "012345", "12e034")),
        *((f"name={name}", name) for name in ("1.10", "true", "[a]", "a,b", "1#2", "a=b", "nan")),
        ('name="1"', "1"),
        ("name='a b'", "a b"),
        ("dataset.target=2", "2"),
        ("dataset.decimal=,", ","),
        ('dataset.delimiter="\\t"', "\t"),
        *((f"model.widths={text}", [64, 32]) for text in ("64,32", "[64, 32,]", "(64, 32)")),
        ("model.widths=64", [64]),
        ("model.widths=[]", []),
        ("dataset.ignore=[a]", ["a"]),
        ("dataset.ignore=a,b", ["a", "b"]),
        ("dataset.ignore=[1,02,true]", ["1", "02", "true"]),
        ("dataset.ignore=Ann's,Bob's", ["Ann's", "Bob's"]),
        ('dataset.ignore=["a,b", "c\\""]', ["a,b", 'c"']),
        ("dataset.ignore=", []),
        ("train.metrics=macro-f1,balanced-accuracy", ["macro-f1", "balanced-accuracy"]),
        ("train.metrics=[{name=macro-f1}]", ["macro-f1"]),
        ("optimizer.betas=0.9,.99", [0.9, 0.99]),
        *((f"train.shuffle={text}", False) for text in ("False", "false", "no", "0")),
        ("deterministic=TRUE", True),
        *((f"optimizer.lr={text}", 0.01) for text in (".01", "1e-2", "1.e-2")),
        ("train.loss.label_smoothing=.1", 0.1),
        ("train.loss.class_weights=1,2.5", [1, 2.5]),
        ("train.loss.class_weights=balanced", "balanced"),
        ("train.loss={name=nll,ignore_index=3}", {"name": "nll", "ignore_index": 3}),
        ("train.early_stop.metric=1", "1"),
        ("train.early_stop={metric=x, patience=2}", {"metric": "x", "patience": 2}),
        ("preprocess.normalize=False", False),
        ("preprocess.normalize.std=.3,.3 & preprocess.normalize.mean=.1,.2", [0.1, 0.2]),
        ("preprocess.normalize={mean=.1,std=.3}", {"mean": [0.1], "std": [0.3]}),
        ("device.threads=2", 2),
        ("model.name=cnn & model.channels=4,8", [4, 8]),
        ("model=cnn & model.channels=4", [4]),
        ("model.name=threshold-net & model.hidden_weights=[1,.5],[2,3]", [[1.0, 0.5], [2.0, 3.0]]),
        ("scheduler=step & scheduler.gamma=.5", 0.5),
        ("dataset={name=torchvision,source=1} & dataset.size=8,16", [8, 16]),
        ("dataset={name=torchvision,source=1} & dataset.size=8", 8),
        ("dataset={name=torchvision,source=1} & dataset.arguments.small=False", False),
    ],
)
def test_a_value_is_read_by_its_keys_type(here, assignments, expected):
    assert_read(TABLE, assignments, expected)


def test_an_option_may_come_before_the_name_that_gives_it_its_type():
    assert resolved(TABLE, "model.channels=4", "model.name=cnn")["model"]["channels"] == [4]


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("model.inner.more.tag=1.10", "1.10"),
        ("model.tags.x=2", "2"),
        ("model.level=1", "1"),
        ("model.pair=1,1", ["1", 1]),
        ("model.as=3", "3"),
        ("model.size=3x4", [3, 4]),
        ("model.free=False", False),
        ("model.either=a,b", ["a", "b"]),
    ],
)
def test_a_plugins_options_give_the_types(install, assignment, expected):
    install("typed", PLUGIN)
    assert_read(experiment(model="typed"), assignment, expected)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("train.epochs=x", 'should be a valid integer, not "x"'),
        ("train.batch_size=0", "should be greater than or equal to 1"),
        ("train.epochs=1.000", "should be a valid integer"),
        ("train.shuffle=maybe", "should be a valid boolean"),
        ("optimizer.lr=0,01", "a number has a decimal point"),
        ("optimizer.lr=1e999", "should be a valid number"),
        ("model.widths=1,024", "no leading 0"),
        ("model.widths=64,x", 'should be a valid integer, not "x"'),
        ("model.widths=64,,32", "an item of the list is empty"),
        ("model.widths=64,0", "model.widths.1: should be greater"),
        ("model.widht=1,2", "Did you mean 'widths'?"),
        ("trian.epochs=1,2", "Did you mean 'train'?"),
        ("model.name=123", "there is no model '123'"),
        ("model=mpl", "Did you mean 'mlp'?"),
        ("train.metrics=macro-f1,f2", "there is no metric 'f2'"),
        ("preprocess.normalize=x", "should be a valid boolean or table"),
    ],
)
def test_a_wrong_value_blames_its_flag(here, assignment, expected):
    message = cli("exp", write(here, TABLE), "--set", assignment, status=2).stderr
    assert message.startswith(f"Error: --set {assignment}: ")
    assert expected in message
    assert "toy.toml" not in message
    assert "Write [" not in message


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("exp", "--seed", "-1"),
        ("exp", "--device", "gpu"),
        ("exp", "--set", "scheduler.gamma=1"),
        ("exp", "--set", "start_from=123456"),
        ("sweep", "--seeds", "0"),
        ("sweep", "--set", "sweep.prune=x"),
        ("sweep", "--vary", "optimizer.lr=0,01"),
        ("sweep", "--vary", "optimizer.lr=1,1"),
        ("bench", "--contenders", "device.threads=1,x"),
        ("bench", "--vary", "train.epochs=1,-1"),
    ],
)
def test_every_flag_takes_the_blame_for_its_value(here, command, flag, value):
    message = cli(command, write(here, experiment()), flag, value, status=2).stderr
    assert message.startswith(f"Error: {flag} {value}: ")
    assert not runs_dir().exists()


def test_the_file_and_a_flag_each_take_their_own_blame(here):
    path = write(here, experiment(train={"batch_size": 0}, model={"name": "mlp", "widths": "6,3"}))
    message = cli("exp", path, "--set", "train.epochs=x", status=2).stderr
    assert "toy.toml: train.batch_size: should be greater" in message
    assert "\n  --set train.epochs=x: should be" in message
    assert "Write a list in brackets" in message


def test_an_error_at_no_key_names_the_file_and_the_flags(here):
    message = cli("exp", write(here, TABLE), "--set", "dataset.path=b.csv", status=2).stderr
    assert "toy.toml with --set dataset.path=b.csv: " in message


def test_a_long_list_is_read_whole():
    names = [str(number) for number in range(2000)]
    assert resolved(TABLE, f"dataset.ignore={','.join(names)}")["dataset"]["ignore"] == names


@pytest.mark.parametrize(
    ("train", "assignments", "places", "key"),
    [
        ({"epochs": -1}, [], ("experiment",), "train.epochs"),
        ({}, ["train={epochs=-1}"], ("--set train={epochs=-1}",), "train.epochs"),
        ({}, ["train.epochs=-1"], ("--set train.epochs=-1",), None),
    ],
)
def test_a_single_problem_carries_its_key_unless_the_flag_names_it(train, assignments, places, key):
    with pytest.raises(gpurun.InputError) as caught:
        resolved(experiment(train=train), *assignments)
    assert (caught.value.places, caught.value.key) == (places, key)


def test_values_from_python_stay_strictly_typed():
    for key, value in {"train.epochs": "3", "model.widths": "8,8", "name": 1}.items():
        with pytest.raises(gpurun.InputError, match=f"^experiment: {key}: should be a valid"):
            run(experiment(), **{key: value})


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        *((f"model.on={text}", False) for text in ("False", "no")),
        ('model.on="False"', "False"),
        ("model.rate=.01", 0.01),
        ("model.rate=[1, 2]", [1, 2]),
        ("model.tag=1.10", "1.10"),
        ("model.padding=1", 1),
        ("model.padding=false", False),
        ("model.padding=valid", "valid"),
        ("model.sizes=64,32", [64, 32]),
        ("model.sizes=64", [64]),
        ("model.sizes=false", False),
        ("model.cols=1,b", ["1", "b"]),
        ("model.new=False", False),
        ("model.new=.01", 0.01),
        ("model.new=3", 3),
        ("model.new=[.1, True, a]", [0.1, True, "a"]),
        ("model.new=a,b", "a,b"),
        ("model.new.inner=TRUE", True),
    ],
)
def test_own_code_follows_the_files_value_or_else_the_look(assignment, expected):
    assert_read(experiment(model=OWN), assignment, expected)


@pytest.mark.parametrize("assignment", ["model.on=flase", "model.rate=0,01", "model.new.x=0,5"])
def test_own_code_gets_no_text_by_accident(assignment):
    with pytest.raises(gpurun.InputError, match=f"^--set {assignment}: .* For text, write"):
        resolved(experiment(model=OWN), assignment)


def test_the_signature_settles_what_the_file_cannot(here):
    (here / "net.py").write_text(NET)
    path = write(here, experiment(model={"name": "net.py:net", "pad": "same"}))
    texts = {"bias": "no", "tag": "1.10", "sizes": "4,2", "norm": "False", "pad": 1, "out_dir": 7}
    result = cli_json("exp", path, *(f"--set=model.{key}={text}" for key, text in texts.items()))
    stored = result["experiment"]["model"]
    assert [stored[key] for key in texts] == [False, "1.10", [4, 2], False, 1, str(here / "7")]
    assert gpurun.load(result["id"]).bias is None
    for assignment in ("model.rate=0,01", "model.free=4,2", "model.free=None", "model.bais=1"):
        message = cli("exp", path, "--set", assignment, status=2).stderr
        assert message.startswith(f"Error: --set {assignment}: ")


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        (["dataset.target=2,1.10,true"], ["2", "1.10", "true"]),
        (['name=[1,2], x,"a,b"'], ["[1,2]", "x", "a,b"]),
        (["model.widths=4,[4,4]"], [[4], [4, 4]]),
        (["train.shuffle=True,False"], [True, False]),
        (["optimizer.name=sgd,adam", "optimizer.lr=.1,1"], [0.1, 1]),
        (["model.name=cnn", "model.channels=4,8"], [[4], [8]]),
        (["optimizer.lr={low=.1,high=1,log=True}"], [{"low": 0.1, "high": 1, "log": True}]),
    ],
)
def test_varied_values_are_typed(vary, expected):
    flags = [("--vary", text) for text in vary]
    _, alternatives = read_alternatives(open_source(TABLE), discover(), flags)
    assert json.dumps(alternatives[-1][1]) == json.dumps(expected)


def test_a_stored_plan_keeps_the_types():
    document = TABLE | {"sweep": {"model": {"name": ["cnn"]}}}
    settings = ("dataset.target=2", "sweep.prune=False", "sweep.optimizer.lr=.1,.2")
    source, varied = read_alternatives(
        flagged(document, *settings), discover(), [("--vary", "model.channels=4,8")]
    )
    stored = json.dumps(plan_of(source, dict(varied)).stored())
    plan = Plan.from_stored(json.loads(stored))
    last = plan.to_check()[-1]
    assert last == {"model.name": "cnn", "optimizer.lr": 0.2, "model.channels": [8]}
    assert plan.grids[0].prune is False
    assert resolve(plan.source_for(last), discover()).dataset.options.target == "2"


def test_a_sweep_ranks_typed_values_and_its_trials_get_them(here):
    (here / "net.py").write_text(NET)
    path = write(here, experiment(model="net.py:net", sweep={"seeds": 1}))
    result = cli_json("sweep", path, "--vary", "model.bias=True,False", "--set", "model.tag=1.10")
    assert {group["settings"]["model.bias"] for group in result["groups"]} == {True, False}
    trial = cli_json("resume", result["trials"][1]["id"], "--set", "train.epochs=3")
    assert trial["experiment"]["model"]["tag"] == "1.10"
    assert gpurun.load(trial["id"]).bias is None
    assert "[sweep]" not in json.dumps(trial["notes"])


def test_resume_reads_by_type_too(here):
    first = run(experiment(dataset=toy("blobs")))
    message = cli("resume", first.id, "--set", "train.epochs=x", status=2).stderr
    assert message.startswith("Error: --set train.epochs=x: ")
    record = cli_json("resume", first.id, "--set", "train.epochs=3", "--set", "trackers=")
    assert (record["epochs"], record["experiment"]["trackers"]) == (3, [])
