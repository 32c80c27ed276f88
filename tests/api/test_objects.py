"""Objects in place of names: what trains, what the run keeps, and what must be passed again."""

import copy
import functools
import multiprocessing
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import gpurun
from support import cli, cli_json, experiment, run, weights

NET = """
import torch
from torch import nn
import torch.nn.functional as F
WIDTH = 8
x = torch.ones(3)

def squash(x):
    return F.relu(x)

class Block(nn.Linear):
    def forward(self, x):
        return squash(super().forward(x))

class Net(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.second = Block(4, width), nn.Linear(width, 3)

    def forward(self, x):
        return self.second(self.first(x))
"""


def rows(count=48):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return inputs, inputs[:, :3].argmax(1)


def layers(dropout=0.0):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


class Layers(nn.Sequential):
    """The same layers in a class of the caller's, so that a run can keep no copy of an instance."""

    def __init__(self, dropout=0.0):
        super().__init__(*layers(dropout))


class Stops(gpurun.Callback):
    def __init__(self, step):
        self.step, self.seen = step, []

    def on_step(self, run):
        self.seen.append(run.step)
        if run.step == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double(), label_smoothing=0.1), tuple),
        (F.cross_entropy, lambda pair: tuple(each.numpy() for each in pair)),
        (lambda out, y: F.cross_entropy(out, y) * 2, lambda pair: TensorDataset(*pair)),
        (
            functools.partial(F.cross_entropy, label_smoothing=0.2),
            lambda pair: DataLoader(TensorDataset(*pair), batch_size=16),
        ),
        (F.cross_entropy, lambda pair: gpurun.Data(train=pair, test=pair)),
    ],
)
def test_a_module_is_trained_in_place_as_a_plain_loop_would(loss, data):
    net, (x, y) = layers().double().eval(), rows()
    plain = copy.deepcopy(net)
    net(x.double()).sum().backward()
    train = {"loss": loss, "shuffle": False, "precision": "fp64"}
    optimizer = {"name": torch.optim.RMSprop, "lr": 0.01}
    result = run(experiment(model=net, dataset=data((x, y)), train=train, optimizer=optimizer))
    stepper = torch.optim.RMSprop(plain.parameters(), lr=0.01)
    for inputs, targets in [*zip(x.double().split(16), y.split(16), strict=True)] * 2:
        stepper.zero_grad()
        loss(plain(inputs), targets).backward()
        stepper.step()
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(net.state_dict(), weights(result.path), rtol=0, atol=0)
    assert not net.training
    assert result.experiment["optimizer"]["name"] == "torch.optim:RMSprop"


@pytest.mark.parametrize(
    "changes",
    [
        {"callbacks": [{"name": "ema", "decay": 0.5}]},
        {"train": {"validation": 0.3, "epochs": 30, "early_stop": {"patience": 1}}},
    ],
)
def test_the_module_ends_with_the_runs_result(changes):
    net = layers()
    result = run(experiment(model=net, dataset=rows(), optimizer={"lr": 0.5}, **changes))
    torch.testing.assert_close(net.state_dict(), weights(result.path), rtol=0, atol=0)


def test_a_convolution_comes_back_in_its_own_layout():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3))
    result = run(experiment(model=net, dataset=(torch.randn(48, 3, 6, 6), rows()[1])))
    assert net[0].weight.view(-1).shape == (108,)
    fresh = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3))
    assert gpurun.load(result.id, model=fresh)[3].weight.equal(net[3].weight)


def test_a_step_function_may_use_the_module_by_its_own_name():
    def step(model, batch, update):
        update(loss := F.cross_entropy(net(batch[0]), batch[1]))
        return loss

    twin = copy.deepcopy(net := layers())
    run(experiment(model=net, dataset=rows(), train={"step_function": step}))
    run(experiment(model=twin, dataset=rows(), train={"engine": "eager"}))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_a_stopped_run_says_what_to_pass_and_resumes_exactly_with_it(capsys):
    net, data, stops = Layers(0.2), rows(), Stops(4)
    document = functools.partial(experiment, dataset=data)
    whole = run(document(model=copy.deepcopy(net), callbacks=[Stops(0)]))
    with pytest.raises(gpurun.Interrupted) as stopped:
        gpurun.run(document(model=net, callbacks=[stops]))
    assert "No copy can be kept of the model and the dataset" in capsys.readouterr().err
    last = gpurun.show("last")
    assert f'gpurun.resume("{last.id}", callbacks=..., model=..., dataset=...)' in str(
        stopped.value
    )
    assert (last.status, stops.seen) == ("interrupted", [1, 2, 3, 4])
    assert "model=..., dataset=... again" in cli("resume", "last", status=2).stderr
    given = {"model": Layers(0.2), "dataset": data, "callbacks": Stops(0), "quiet": True}
    for wrong, cause in [
        ({"dataset": None}, "no copy of the dataset"),
        ({"dataset": (data[0] + 1, data[1])}, "the data has changed"),
        ({"model": Layers(0.5)}, "in training mode for the stored rows differ"),
        ({"loss": lambda out, y: 0}, "it has its own"),
        ({"modle": net}, "Did you mean 'model'"),
    ]:
        with pytest.raises(gpurun.InputError, match=cause):
            gpurun.resume("last", **given | wrong)
    assert gpurun.resume("last", **given).weights_sha256 == whole.weights_sha256
    torch.testing.assert_close(given["model"].state_dict(), weights(whole.path), rtol=0, atol=0)


def test_a_run_that_fails_at_once_has_kept_the_modules_first_weights():
    class Fails(gpurun.Callback):
        fails = True

        def on_step(self, run):
            if self.fails:
                raise KeyboardInterrupt

    net = layers()
    whole = run(experiment(model=copy.deepcopy(net), train={"engine": "eager"}))
    with pytest.raises(KeyboardInterrupt):
        run(experiment(model=net, callbacks=[Fails()]))
    Fails.fails = False
    resumed = gpurun.resume("last", model=layers(), callbacks=[Fails()], quiet=True)
    assert resumed.weights_sha256 == whole.weights_sha256


def test_a_result_brings_its_objects_and_loading_leaves_them_alone():
    net = Layers()
    first = run(experiment(model=net, dataset=rows(), preprocess={"normalize": True}))
    longer = gpurun.resume(first, {"train.epochs": 3}, quiet=True)
    net[0].weight.data.zero_()
    assert gpurun.load(longer)[0].weight.equal(weights(first.path)["0.weight"])
    assert not net[0].weight.any()
    assert not net._forward_pre_hooks
    with pytest.raises(gpurun.InputError, match=r"pass model=\.\.\. again"):
        gpurun.load(first.id)


def test_a_cells_class_is_kept_and_never_replaced_by_its_namesake(cell):
    notebook, inputs = cell(NET), rows()[0]
    model = {"name": notebook.Net, "width": 6}
    whole = run(experiment(model=model, train={"epochs": 3}))
    result = run(experiment(model=model))
    assert result.engine == run(experiment(model="__main__:Net")).engine
    assert not any("No copy" in note for note in result.record["notes"])
    outputs = gpurun.load(result)(inputs)
    cell(NET.replace("F.relu", "F.gelu"))
    assert gpurun.load(result.id)(inputs).equal(outputs)
    with pytest.raises(gpurun.InputError, match="the source of squash differs"):
        gpurun.load(result.id, model=notebook.Net)
    with pytest.raises(gpurun.InputError, match="the run has 6, not 7"):
        gpurun.load(result.id, model=model | {"width": 7})
    again = cli_json("exp", result.path / "experiment.toml")
    assert again["weights_sha256"] == result.weights_sha256
    cli("resume", result.id, "--set", "train.epochs=3")
    assert gpurun.show(result).weights_sha256 == whole.weights_sha256
    assert cli_json("predict", result.id, "--values", "9,0,0,0")[0]["probability"] > 0.33


@pytest.mark.parametrize(
    "change",
    [
        "WIDTH = 9",
        "Net.forward = lambda self, x: self.second(self.first(x)) * 2",
        "Net.scale = 2",
        "def squash(y):\n    return y * x[0]",
        "squash = lambda x: x.tanh()",
        "old = Block\nclass Block(old):\n    def size(self): pass",
    ],
)
def test_a_class_that_its_text_no_longer_defines_must_be_passed_again(cell, change):
    cell(NET)
    notebook, inputs = cell(change), rows()[0]
    result = run(experiment(model=notebook.Net))
    assert result.experiment["model"]["name"] == "<live>:Net"
    assert "class Net(nn.Module)" in (result.path / "live/others.txt").read_text()
    with pytest.raises(gpurun.InputError, match="no copy of the model"):
        gpurun.load(result.id)
    net = notebook.Net()
    net.load_state_dict(weights(result.path))
    assert gpurun.load(result.id, model=notebook.Net)(inputs).equal(net(inputs))


def test_an_option_may_be_an_object_and_metrics_go_by_their_names():
    def make(activation):
        return nn.Sequential(nn.Linear(4, 3), activation())

    def ones(outputs, targets):
        return 1.0

    metrics = [ones, lambda outputs, targets: 2.0, lambda outputs, targets: 3.0, "macro-f1"]
    model = {"name": make, "activation": nn.Tanh}
    result = run(experiment(model=model, train={"metrics": metrics}))
    assert [result.metrics[f"test_{n}"] for n in ("ones", "lambda", "lambda_2")] == [1, 2, 3]
    assert isinstance(gpurun.load(result.id, model=model)[1], nn.Tanh)


@pytest.mark.slow
def test_spawned_data_workers_get_a_cells_dataset(cell):
    notebook = cell(
        "import torch\n"
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self):\n        return 32\n"
        "    def __getitem__(self, row):\n        return torch.rand(4) + row % 3, row % 3\n"
    )
    spawning = {"num_workers": 1, "multiprocessing_context": multiprocessing.get_context("spawn")}
    hashes = {
        run(
            experiment(dataset=DataLoader(notebook.Rows(), 16, **each), train={"epochs": 1})
        ).weights_sha256
        for each in ({}, spawning)
    }
    assert len(hashes) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": torch.optim.SGD(layers().parameters())}, "give the class and its options"),
        ({"dataset": {"train": rows(), "test": rows()}}, r"gpurun\.Data\(train="),
        ({"dataset": DataLoader(TensorDataset(*rows()), 8)}, "batch_size"),
        ({"model": {"name": "mlp", "activation": nn.ReLU}}, "model.activation: takes no object"),
        ({"model": {"name": layers(), "width": 3}}, "already made"),
        ({"seed": object()}, "seed: .* is not text"),
    ],
)
def test_a_wrong_object_is_explained(changes, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        run(experiment(**changes))


SETTINGS = """
import dataclasses, functools, torch
from torch import nn

@dataclasses.dataclass
class Settings:
    heat: float = 1.0

def scaled(factor):
    def wrap(function):
        return functools.wraps(function)(lambda *arguments: factor * function(*arguments))
    return wrap

K, act, settings, modes, seen = 2.0, torch.relu, Settings(), {"a": 1}, []
device = torch.device("cpu")

class Base(nn.Linear):
    @scaled(K)
    def forward(self, x):
        return super().forward(x).tanh() / Settings().heat

class Kept(Base):
    def __init__(self):
        super().__init__(4, 3)

class Reading(nn.Linear):
    def forward(self, x):
        seen.append(len(x))
        return act(super().forward(x.to(device))) * modes["a"] / settings.heat * self.gain
"""


@pytest.mark.parametrize(
    ("change", "is_kept"),
    [
        ("", True),
        ("K = -5.0", False),
        ("Settings.heat = 3.0", False),
        (SETTINGS[: SETTINGS.index("class Kept")].replace("tanh", "cos"), False),
    ],
)
def test_what_is_kept_is_what_was_trained(cell, change, is_kept):
    cell(SETTINGS)
    notebook, inputs = cell(change), rows()[0]
    result, net = run(experiment(model=notebook.Kept)), notebook.Kept()
    net.load_state_dict(weights(result.path))
    assert gpurun.load(result)(inputs).equal(net(inputs))
    assert result.experiment["model"]["name"].startswith("live/") == is_kept


@pytest.mark.parametrize(
    "change", ["settings = Settings(2.0)", "modes['a'] = 2", "net.gain = 2", "act = torch.cos"]
)
def test_a_change_to_what_a_module_reads_is_refused(cell, change):
    # Some draws leave every ReLU at 0, which no gain changes.
    torch.manual_seed(0)
    notebook = cell(f"{SETTINGS}\nnet = Reading(4, 3)\nnet.gain = 1")
    result = run(experiment(model=notebook.net))
    seen = list(notebook.seen)
    gpurun.load(result)
    assert notebook.seen == seen
    cell(change)
    with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
        gpurun.load(result)


def test_a_module_that_names_a_device_which_is_not_here_loads_unchecked(cell, capsys):
    result = run(experiment(model=cell(f"{SETTINGS}\nnet = Reading(4, 3)\nnet.gain = 1").net))
    cell("device = torch.device('cuda:99')")
    assert gpurun.load(result).weight.equal(weights(result.path)["weight"])
    assert "Warning: Nothing shows that the model answers" in capsys.readouterr().err


def test_options_are_passed_again_by_their_keys_and_a_module_among_them_is_left_alone():
    def make(body, first, second):
        return nn.Sequential(body, first(), nn.Linear(8, 3), second())

    body, inputs = nn.Linear(4, 8), rows()[0]
    model = {"name": make, "body": body, "first": nn.ReLU, "second": nn.Tanh}
    result = run(experiment(model=model))
    outputs = gpurun.load(result)(inputs)
    later = weights(run(experiment(model=model)).path)
    assert gpurun.load(result.id, model=dict(reversed(model.items())))(inputs).equal(outputs)
    assert body.weight.equal(later["0.weight"])


def test_resume_ignores_nothing_that_it_is_given(cell, capsys):
    notebook = cell(
        "import gpurun\nlog = []\n"
        "class Logs(gpurun.Callback):\n    def on_evaluation(self, run): log.append(run.epoch)"
    )
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))
    result = run(experiment(model=layers(), callbacks=[notebook.Logs], train={"loss": loss}))
    gpurun.resume(result.id, model=(fresh := layers()), loss=loss)
    torch.testing.assert_close(fresh.state_dict(), weights(result.path), rtol=0, atol=0)
    with pytest.raises(gpurun.InputError, match=r"train\.loss\.weight: the run has"):
        gpurun.resume(result, loss=nn.CrossEntropyLoss(torch.ones(3)))
    gpurun.resume(result, {"train.epochs": 3})
    assert notebook.log == [1, 2, 3]
    capsys.readouterr()
    run({"model": fresh, "dataset": rows()})
    assert "untrained" not in capsys.readouterr().err


def test_data_as_a_notebook_has_it():
    x, y = rows()
    weighted = {"loss": nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))}
    assert run(experiment(dataset=(x, (y > 0).float()), train=weighted)).status == "finished"
    listed = run(experiment(dataset=(x.numpy(), y.tolist())))
    assert listed.weights_sha256 == run(experiment(dataset=(x, y))).weights_sha256
    amounts = run(experiment(dataset=(x, torch.arange(48) * 3)))
    assert "taken for 142 classes" in " ".join(amounts.record["notes"])
    for data, cause in [((x, y, x[:9], y[:9]), "x_test"), ((x, y.numpy().astype(str)), "from 0")]:
        with pytest.raises(gpurun.InputError, match=cause):
            run(experiment(dataset=data))


KEEPING = """
import types, gpurun, torch
from torch import nn
tau, shift = 2.0, nn.LeakyReLU(0.1)

class Keeping(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.total, self.drop = config, 0, nn.Dropout(0.5)
        self.out = nn.Sequential(nn.LazyLinear(hidden), nn.LazyBatchNorm1d(), nn.LazyLinear(3))

    def forward(self, x):
        self.rows, self.last = len(x), self.out(self.drop(shift(x)))
        self.total = self.last.sum()
        return self.last * self.config.scale / tau

class Scaled(nn.Linear):
    def __init__(self, config):
        super().__init__(4, 3)
        self.config = config

    def forward(self, x):
        return super().forward(x) * self.config.scale

class Anneals(gpurun.Callback):
    def on_step(self, run):
        global tau
        tau *= 0.9
        run.model.drop.p *= 0.9

hidden, config = 5, types.SimpleNamespace(scale=1.0)
"""


def test_what_the_training_itself_changes_or_keeps_is_no_change(cell, capsys):
    notebook, inputs = cell(KEEPING), rows()[0]
    net, fresh = notebook.Keeping(notebook.config), notebook.Keeping(notebook.config)
    result = run(experiment(model=net, dataset=rows(), callbacks=[notebook.Anneals()]))
    cell("hidden = 6")
    capsys.readouterr()
    for model in (gpurun.load(result), gpurun.load(result.id, model=fresh)):
        assert model(inputs).equal(net.eval()(inputs))
    assert not capsys.readouterr().err
    cell("shift = nn.LeakyReLU(0.9)")
    with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
        gpurun.load(result)


TEMPERED = """
import functools, gpurun, torch
from torch import nn

class Scale:
    def __init__(self):
        self.factor = 1.0

class Tempered(nn.Linear):
    def __init__(self, temperature=1.0):
        super().__init__(4, 3)
        self.set_temperature(temperature)
        self.counts, self.tree = {"calls": 0}, {}
        self.tree["child"] = {"parent": self.tree}

    def set_temperature(self, temperature):
        self.temperature = temperature

    @functools.wraps(torch.relu)
    def count(self):
        pass

    def record(self, x):
        self.counts["calls"] += 1
        self.rows = len(x)

    def forward(self, x):
        self.count(), self.record(x)
        return super().forward(x) * Scale().factor / self.temperature

class Cools(gpurun.Callback):
    def on_step(self, run):
        run.model.temperature *= 0.9
"""


def test_what_forward_writes_is_no_change_and_another_setting_is(cell, capsys):
    notebook = cell(TEMPERED)
    result = run(experiment(model=(net := notebook.Tempered()), dataset=rows()))
    net(rows()[0][:3])
    capsys.readouterr()
    gpurun.load(result)
    assert not capsys.readouterr().err
    with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
        gpurun.load(result.id, model=notebook.Tempered(10.0))


def test_an_edited_class_that_forward_makes_is_refused(cell):
    result = run(experiment(model=cell(TEMPERED).Tempered(), dataset=rows()))
    cell("class Scale:\n    def __init__(self):\n        self.factor = -5.0")
    with pytest.raises(gpurun.InputError, match="not the one that the run saved"):
        gpurun.load(result)


def test_a_module_that_is_passed_again_gets_what_the_training_changed(cell, capsys):
    notebook = cell(TEMPERED)
    net, fresh = notebook.Tempered(), notebook.Tempered()
    result = run(experiment(model=net, dataset=rows(), callbacks=[notebook.Cools()]))
    capsys.readouterr()
    assert gpurun.load(result.id, model=fresh).temperature == pytest.approx(0.9**result.steps)
    assert fresh.temperature == 1.0
    assert not capsys.readouterr().err


CONFIGURED = """
from torch import nn
class Config:
    def __init__(self, width=8):
        self.width = width

class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

class Cache:
    def __init__(self):
        self.keys = []

class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.block, self.position = config, Block(), 0

    def blocks(self):
        return [each for each in self.modules() if isinstance(each, Block)]

    def generate(self):
        self.position += 1
        self.cache = Cache()

    def forward(self, x):
        return self.block(x)
"""


def test_what_no_answer_depends_on_is_no_change(cell, capsys):
    notebook = cell(CONFIGURED)
    net = notebook.Configured(notebook.Config(8))
    cell(CONFIGURED)
    result = run(experiment(model=net, dataset=rows()))
    cell(CONFIGURED.replace("width=8", "width=16"))
    (fresh := notebook.Configured(notebook.Config(8))).generate()
    capsys.readouterr()
    assert gpurun.load(result.id, model=fresh)(rows()[0]).equal(net(rows()[0]))
    assert not capsys.readouterr().err


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:The .grad attribute")
def test_a_scripted_module_is_not_taken_for_changed(capsys):
    result = run(experiment(model=torch.jit.script(torch.nn.Linear(4, 3)), dataset=rows()))
    capsys.readouterr()
    gpurun.load(result)
    assert not capsys.readouterr().err


def test_a_kept_class_notices_an_edit_of_the_object_among_its_options(cell):
    notebook = cell(KEEPING)
    result = run(experiment(model={"name": notebook.Scaled, "config": notebook.config}))
    notebook.config.scale = -1.0
    with pytest.raises(gpurun.InputError, match=r"model\.config was passed again"):
        gpurun.load(result)
