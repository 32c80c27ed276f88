import random
import struct

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from torch import nn

import gpurun
import real_data
from gpurun.components.registry import discover
from gpurun.conformance import faults
from gpurun.testing import check_plugin

BUILT_IN = [
    entry
    for entry in discover().entries
    if entry.distribution == "gpurun-torch" and not entry.is_core
]
REAL_FILES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
ROWS = torch.arange(12.0).view(6, 2), torch.arange(6) % 2


@pytest.fixture
def data_options(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (10, 8, 8), np.uint8)
    labels = np.arange(10, dtype=np.uint8) % 2
    raw = tmp_path / "KMNIST/raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    lines = [f"{row * 0.7:.1f},{'ab'[row % 2]}" for row in range(20)]
    (tmp_path / "a.csv").write_text("\n".join(["size,kind", ",a", *lines]))
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := tmp_path / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{row}.png")
    return {
        "dataset:csv": {"path": tmp_path / "a.csv", "target": "kind"},
        "dataset:table": {"path": tmp_path / "a.csv", "target": "kind"},
        "dataset:npz": {"path": tmp_path / "a.npz"},
        "dataset:image-folder": {"path": tmp_path / "images"},
        "dataset:torchvision": {"source": "KMNIST", "root": tmp_path},
        "dataset:idx": {
            "train_inputs": raw / "train-images-idx3-ubyte",
            "train_targets": raw / "train-labels-idx1-ubyte",
        },
    }


@pytest.mark.slow
@pytest.mark.parametrize("plugin", sorted({entry.plugin for entry in BUILT_IN}))
def test_built_ins_pass(plugin, data_options, tmp_path, monkeypatch):
    monkeypatch.setenv("GPURUN_DATA_DIR", str(tmp_path / "cache"))
    if plugin == "builtin-trackers":
        pytest.importorskip("tensorboard")
        monkeypatch.chdir(tmp_path)
    if plugin == "builtin-executors":
        pytest.importorskip("ray")
        check_plugin(plugin, options={"ray": {"address": "127.0.0.1:1"}})
        return
    if plugin not in ("builtin-datasets", "builtin-images", "builtin-tables"):
        frozen = {"unfreeze": {"modules": ["1"]}}
        options = frozen if plugin == "builtin-callbacks" else {}
        # ONNX takes many seconds for each ResNet.
        check_plugin(plugin, options=options, exports=[".pt2"])
        return
    for entry in BUILT_IN:
        if entry.plugin == plugin and entry.component.name not in REAL_FILES:
            options = data_options.get(f"{entry.kind}:{entry.component.name}", {})
            assert faults(entry.kind, entry.component, options) == [], entry.component.name


@pytest.mark.real_data
@pytest.mark.parametrize("name", REAL_FILES)
def test_the_real_data_sets_pass(name):
    check_plugin(name, options={name: {"root": real_data.find(REAL_FILES[name])}})


def test_options_go_to_one_kind_of_a_shared_name(data_options):
    options = {key: data_options[key] for key in ("dataset:torchvision", "dataset:csv")}
    options["model:torchvision"] = {"architecture": "resnet81"}
    with pytest.raises(AssertionError) as caught:
        check_plugin("torchvision", options=options)
    _, model, stray = str(caught.value).splitlines()
    assert "model torchvision: it could not be built" in model and "'resnet18'" in model
    assert "'dataset:csv', which is not a component" in stray


@pytest.mark.parametrize(("name", "cause"), [("npz", "path: is required"), ("mnist", "is not in")])
def test_what_cannot_be_built_fails_only_its_author(name, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("GPURUN_DATA_DIR", str(tmp_path))
    assert faults("dataset", discover().find("dataset", name).component, None) == []
    with pytest.raises(AssertionError, match=f"could not be built: .*{cause}"):
        check_plugin(name)
    assert not list(tmp_path.iterdir())


def test_a_model_is_tried_on_the_data_given():
    data = gpurun.DataInfo(input_shape=(1, 2, 3, 4), outputs=2)
    with pytest.raises(AssertionError, match="cnn takes images"):
        check_plugin("cnn", data=data)
    with pytest.raises(AssertionError, match="cannot be multiplied"):
        check_plugin("mlp", data=data, batch=ROWS)


def check(kind, build, **fields):
    return faults(kind, gpurun.Component(name="it", summary="", build=build, **fields), {})


def model_with(after, kept=lambda: None):
    class Model(nn.Module):
        def __init__(self, options, data):
            super().__init__()
            self.layer, self.kept = nn.LazyLinear(data.outputs), kept()

        def forward(self, inputs):
            return after(self.layer(inputs.flatten(1)), self.kept)

    return Model


PLAIN = model_with(lambda y, _: y)


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (lambda options, data: "net", "not a Module"),
        (lambda options: nn.Identity(), "2 positional arguments"),
        ("no_such_module:build", "ModuleNotFoundError"),
        (model_with(lambda y, _: y.repeat(1, 2)), "14 outputs where data.outputs is 7"),
        (model_with(lambda y, _: y.sum()), "has shape ()"),
        (model_with(lambda y, _: y / 0), "loss is not finite"),
        (model_with(lambda y, _: (y * 0).sqrt()), "gradient of layer.weight is not finite"),
        (model_with(lambda y, _: y.detach()), "no gradient"),
        (model_with(lambda y, k: y * k, random.SystemRandom().random), "one seed gives two"),
        (model_with(lambda y, _: y, lambda: torch.manual_seed(7)), "reseeds torch"),
        (model_with(lambda y, k: y * k, random.random), "state_dict does not restore"),
        (model_with(lambda y, k: y + k, lambda: torch.ones(1)), "add would get a tensor left"),
        (model_with(lambda y, _: y @ torch.eye(y.shape[1])), "mm would get a tensor left"),
    ],
)
def test_a_faulty_model(build, fault):
    assert fault in "\n".join(check("model", build))


def test_sound_but_unusual_models_pass_and_leave_the_generators_alone():
    def tokens(options, data):
        return nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, data.outputs))

    state = torch.get_rng_state()
    assert check("model", tokens) == []
    assert check("model", model_with(lambda y, _: y if y.sum() > 0 else -y)) == []
    assert check("model", model_with(lambda y, _: y[torch.arange(4)] * torch.tensor(2))) == []
    assert check("model", PLAIN, objective=lambda model, batch: model(batch[0]).mean()) == []
    assert torch.equal(state, torch.get_rng_state())


def test_a_models_objective_may_take_state():
    def objective(model, batch, state):
        state["calls"] = state.get("calls", 0) + 1
        return model(batch[0]).mean()

    assert check("model", PLAIN, objective=objective) == []


def test_a_model_that_a_restore_builds_otherwise_does_not_reload():
    def build(options, data, context):
        scale = 1 if context.restoring else 2
        return model_with(lambda y, _: y * scale)(options, data)

    (fault,) = check("model", build)
    assert "does not reload" in fault and "context.restoring" in fault


def test_a_model_reloads_with_the_files_that_it_kept():
    def build(options, data, context):
        if not context.restoring:
            (context.files / "scale").write_text("2")
        scale = int((context.files / "scale").read_text())
        return model_with(lambda y, _: y * scale)(options, data)

    assert check("model", build) == []


UNTRACEABLE = """
import gpurun

def build(options, data):
    from torch import nn

    class Net(nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            y = super().forward(x.reshape(len(x), -1))
            while y.abs().max() > 1:
                y = y / 2
            return y

    return Net(data.outputs)

@gpurun.hookimpl
def gpurun_models():
    return [gpurun.Component(name="halving", summary="", build=build)]
"""


def test_a_model_that_does_not_export_is_a_fault_unless_its_author_says_so(install):
    install("halving", UNTRACEABLE)
    with pytest.raises(AssertionError) as caught:
        check_plugin("halving")
    for part in ('halving_plugin.py", line 12', "torch.where", "exports=[]"):
        assert part in str(caught.value)
    check_plugin("halving", exports=[])


def test_a_model_that_only_its_objective_calls_need_not_export():
    def build(options, data):
        return nn.ModuleDict({"inner": PLAIN(options, data)})

    def objective(model, batch):
        return model["inner"](batch[0]).mean()

    component = gpurun.Component(name="it", summary="", build=build, objective=objective)
    assert faults("model", component, {}, exports=[".pt2"]) == []


class Open(gpurun.Options):
    model_config = pydantic.ConfigDict(extra="allow")


class BadDefault(gpurun.Options):
    width: int = pydantic.Field(0, ge=1)


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"options": Open}, "accept unknown keys"),
        ({"options": BadDefault}, "refuse their own defaults: width"),
        ({"loss": "hinge"}, "'hinge' is none of"),
        ({"read": lambda inputs: inputs}, "its read cannot be called"),
        ({"objective": lambda model, batch: model(batch[0])}, "one number"),
    ],
)
def test_a_faulty_declaration(fields, fault):
    assert fault in "\n".join(check("model", PLAIN, **fields))


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        (lambda: {"train": (ROWS[0], ROWS[1][:3])}, "differ in rows"),
        (lambda: {"test": (ROWS[0][:, :1], ROWS[1])}, "test rows have shape (1,)"),
        (lambda: {"test": (ROWS[0] / 0, ROWS[1])}, "test rows hold NaN"),
        (lambda: {"test": (ROWS[0], ROWS[1] + 1), "classes": "ab"}, "the label 2"),
        (lambda: {"state": {"words": {"a"}}}, "must be JSON"),
        (lambda: {"test": (np.random.default_rng().random((6, 2)), ROWS[1])}, "two sets of rows"),
    ],
)
def test_a_faulty_data_set(fields, fault):
    (found,) = check("dataset", lambda options, context: gpurun.Data(**{"train": ROWS} | fields()))
    assert fault in found


def listing(**fields):
    return {"devices": lambda self: [gpurun.Device(name="", torch_device="cpu", **fields)]}


@pytest.mark.parametrize(
    ("base", "members", "fault"),
    [
        (gpurun.Backend, {"devices": lambda self: []}, "lists no device"),
        (gpurun.Backend, listing(id="other"), "neither 'it'"),
        (gpurun.Backend, listing(id="it", available=False), "gives no reason"),
        (gpurun.Backend, listing(id="it") | {"memory": lambda *_: 0}, "other than a Memory"),
        (gpurun.Backend, listing(id="it") | {"diagnose": lambda _: ["ok"]}, "other than Findings"),
        (gpurun.Backend, listing(id="it") | {"seed": lambda *_: torch.seed()}, "do not repeat"),
        (gpurun.Tracker, {"log": lambda _, step, metrics: metrics["loss"]}, "KeyError: 'loss'"),
        (gpurun.Executor, {"run": lambda *_: iter(()), "slots": 0}, "slots should be 1"),
        (gpurun.Executor, {}, "abstract"),
    ],
)
def test_a_faulty_backend_tracker_or_executor(base, members, fault):
    (found,) = check(base.__name__.lower(), lambda options: type("It", (base,), members)())
    assert fault in found
