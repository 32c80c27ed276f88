"""Importing a file that trains, saves, parses arguments or uses a GPU."""

import inspect
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import gpurun
from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.config.resolve import resolve
from support import (
    assert_resumes_exactly,
    assert_same_run,
    cli,
    cli_json,
    experiment,
    finish,
    resume,
    run,
    spawn,
    stopped_at,
    write,
)

START = """\
import torch
from torch import nn
x, y = torch.randn(40, 4), torch.randint(3, (40,))
model = nn.Linear(4, 3)
first = model.weight.detach().clone()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
def loss():
    return nn.functional.cross_entropy(model(x), y)
"""
# Older torch does not show this function to a mode, so the optimizer's step is what stops it.
IS_ANNOUNCED = "has_torch_function" in inspect.getsource(torch.autograd.backward)
LOOP = "for epoch in range(9):\n    loss().backward()\n    optimizer.step()\n"


def load(folder, script, name="model", has_old_rules=False, **changes):
    """Returns the object that the name stands for in the script, and the script's module."""
    (folder / "train.py").write_text(script)
    source = open_source(experiment(model=f"train.py:{name}", **changes))
    code = resolve(replace(source, has_old_rules=has_old_rules), discover()).model.code
    with gpurun.usercode.importing.modules_restored():
        return code.load(), code.module()


@pytest.mark.parametrize(
    ("rest", "line"),
    [
        (LOOP, 10),
        ("def train():\n    loss().backward()\n    optimizer.step()\ntrain()", 10),
        ("torch.autograd.backward([loss()])\noptimizer.step()", 9 if IS_ANNOUNCED else 10),
        ("model.weight.grad = torch.ones(3, 4)\ngetattr(optimizer, 'st' + 'ep')()", 10),
        ("torch.optim.LBFGS(model.parameters()).step(lambda: loss().backward())", 9),
        ("try:\n    loss().backward()\nexcept Exception:\n    pass\noptimizer.step()", 10),
        ("while True:\n    try: loss().backward()\n    except: continue", 10),
    ],
)
def test_the_import_stops_before_any_weight_changes(here, rest, line):
    model, module = load(here, START + rest)
    assert torch.equal(model.weight, module.first)
    notes = run(experiment(model="train.py:model")).record["notes"]
    assert any(f"stops at train.py, line {line}." in note for note in notes), notes


def test_a_pass_that_only_tries_a_model_goes_on_and_a_loop_by_hand_stops(here):
    trial = "other = nn.Linear(4, 1)\nother(x).sum().backward()\nreached = True\n"
    by_hand = "for epoch in range(9):\n    other(x).sum().backward()\n    other.weight.data -= 1\n"
    _, module = load(here, START + trial + by_hand)
    assert module.reached
    assert module.epoch == 1


def test_a_helper_that_trains_stops_alone(here):
    (here / "tutorial.py").write_text(START + LOOP)
    model, module = load(here, "from tutorial import model, first\nreached = True")
    assert module.reached
    assert torch.equal(model.weight, module.first)


def test_a_name_that_is_bound_further_down_is_refused_with_a_way_out(here):
    script = START + LOOP + "model = nn.Linear(4, 9)\nlater = model\n"
    with pytest.raises(gpurun.InputError, match=r"binds 'model' again at line 12.*__main__\.model"):
        load(here, script)
    with pytest.raises(gpurun.InputError, match=r"makes 'later' only at line 13.*line 10"):
        load(here, script, "later")
    assert load(here, script, "__main__.model")[0].out_features == 3


def test_main_names_the_variables_of_a_running_script(here):
    script = START + (
        "def main():\n"
        "    parts = {'nets': [nn.Linear(4, 7), model]}\n"
        "    loss().backward()\n"
        "if __name__ == '__main__':\n"
        "    main()\n"
    )
    assert load(here, script, "__main__.parts.nets.0")[0].out_features == 7
    with pytest.raises(gpurun.InputError, match="has no 'parts'"):
        load(here, script, "parts.nets.0")
    with pytest.raises(gpurun.InputError, match=r"has no 'net'\. Did you mean 'nets'"):
        load(here, script, "__main__.parts.net")


def test_a_run_of_an_earlier_release_imports_as_it_did(here):
    model, module = load(here, START + LOOP, has_old_rules=True)
    assert module.epoch == 8
    assert not torch.equal(model.weight, module.first)


PARSER = """\
import argparse, torch
parser = argparse.ArgumentParser()
parser.add_argument("--outputs", type=int, default=3)
parser.add_argument("--token")
model = torch.nn.Linear(4, parser.parse_args().outputs)
"""


def test_argparse_sees_the_script_args_alone(here):
    before = list(sys.argv)
    assert load(here, PARSER)[0].out_features == 3
    assert sys.argv == before
    path = write(here, experiment(model="train.py:model"))
    record = cli_json(
        "exp", path, "--set", 'script_args=["--outputs", "5", "--token", "s3cr3t99x"]'
    )
    assert record["parameters"] == 25
    assert gpurun.load(record["id"]).out_features == 5
    assert "s3cr3t99x" not in json.dumps(record)
    assert "only a script takes" in cli("exp", path, "--", "--outputs", 4, status=2).stderr
    refused = cli("exp", path, "--set", 'script_args=["--width", "5"]', status=2)
    assert "argparse does not take ['--width', '5']" in refused.stderr


def test_nothing_goes_to_a_gpu_and_a_global_device_becomes_the_runs(here):
    script = START + (
        "device, name = torch.device('cuda:0'), 'cuda'\n"
        "model.cuda().to(device).to(name)\n"
        "torch.cuda.set_device(0), torch.cuda.synchronize(), torch.cuda.get_device_name(0)\n"
        "made = [x.cuda(), x.to(0), x.to(device, torch.half), torch.ones(2, device=device)]\n"
    )
    model, module = load(here, script)
    assert {tensor.device.type for tensor in (model.weight, *module.made)} == {"cpu"}
    assert module.made[2].dtype == torch.half
    assert (module.device, module.name) == (torch.device("cpu"), "cpu")
    assert torch.zeros(1).to("meta").is_meta


@pytest.mark.parametrize(
    ("save", "read"),
    [
        ("torch.save(model.state_dict(), PATH)", "torch.load(PATH)['weight']"),
        ("torch.save(model, f=PATH)", "torch.load(PATH, weights_only=False).weight"),
        (
            "with open(PATH, 'wb') as f: torch.save({'net': model.state_dict()}, f)",
            "torch.load(PATH)['net']['weight']",
        ),
        (
            "import pickle\nwith open(PATH, 'wb') as f: pickle.dump(model, f)",
            "pickle.load(open(PATH, 'rb')).weight",
        ),
    ],
)
def test_saved_weights_stay_and_the_script_reads_back_its_own(here, save, read):
    script = f"{START}PATH = 'trained.pt'\n{save}\nagain = {read}\n"
    load(here, script)
    trained = (here / "trained.pt").read_bytes()
    model, module = load(here, script)
    assert (here / "trained.pt").read_bytes() == trained
    assert torch.equal(module.again, model.weight)


def test_safetensors_stay_too_and_a_cache_of_data_is_renewed(here):
    safetensors.torch.save_file({"0.weight": torch.ones(1)}, here / "net.safetensors")
    torch.save({"x": torch.ones(1)}, here / "cache.pt")
    script = START + (
        "from safetensors.torch import save_file\n"
        "save_file(model.state_dict(), 'net.safetensors')\n"
        "torch.save({'x': x}, 'cache.pt')\n"
    )
    _, module = load(here, script)
    assert list(safetensors.torch.load_file(here / "net.safetensors")) == ["0.weight"]
    assert torch.equal(torch.load(here / "cache.pt")["x"], module.x)


SET_UP = """\
import os, shutil, numpy
log = open("log.csv", "w")
log.write("epoch,loss")
shutil.rmtree("checkpoints")
os.mkdir("checkpoints")
os.remove("done.txt")
torch.save(list(model.parameters()), "new.tmp")
os.replace("new.tmp", "list.pt")
numpy.save("rows.npy", x.numpy())
rows = numpy.load("rows.npy")
"""


def test_a_stopped_script_leaves_the_users_files_and_renews_the_data_that_it_reads(here):
    (here / "checkpoints").mkdir()
    names = ["log.csv", "checkpoints/last.pt", "done.txt", "list.pt", "history.json"]
    for name in (*names, "rows.npy"):
        (here / name).write_text("the user's")
    loop = "try:\n    loss().backward()\nfinally:\n    open('history.json', 'w'), open('late', 'w')"
    _, module = load(here, START + SET_UP + loop)
    module.log.close()
    assert [(here / name).read_text() for name in names] == ["the user's"] * len(names)
    assert np.array_equal(np.load(here / "rows.npy"), module.x)
    assert not [*here.glob("late"), *here.rglob("*gpurun-kept")]


@pytest.mark.parametrize("has_older", [True, False])
def test_a_file_that_is_moved_where_it_cannot_stay_goes_back(here, has_older):
    (here / "last.txt").write_text("last")
    if has_older:
        (here / "older.txt").write_text("older")
    loop = "try:\n    loss().backward()\nfinally:\n    os.replace('last.txt', 'older.txt')"
    load(here, f"import os\n{START}{loop}")
    texts = {path.stem: path.read_text() for path in here.glob("*.txt")}
    assert texts == {name: name for name in ["last", "older"][: 1 + has_older]}


def test_a_log_that_a_helper_opens_is_put_back_too(here):
    (here / "log.txt").write_text("the user's")
    (here / "logs.py").write_text("open('log.txt', 'w').close()")
    load(here, START + "import logs\n" + LOOP)
    assert (here / "log.txt").read_text() == "the user's"
    assert not list(here.glob("*gpurun-kept"))


@pytest.mark.slow
@pytest.mark.cold
def test_a_scripts_temporary_files_stay_gone_in_a_new_process(here):
    scratch = "import tempfile, os\nos.remove(tempfile.mkstemp(dir='.')[1])\n"
    scratch += "tempfile.TemporaryDirectory(dir='.').cleanup()\n"
    (here / "train.py").write_text(scratch + START + LOOP)
    finish(spawn("exp", write(here, experiment(model="train.py:model")), "--dry-run"))
    assert sorted(path.name for path in here.iterdir()) == ["toy.toml", "train.py"]


def test_torch_is_as_it_was_afterwards(here):
    _, module = load(here, START + "from torch import save\n" + LOOP)
    module.loss().backward()
    module.optimizer.step()
    assert not torch.equal(module.model.weight, module.first)
    torch.save(module.model.state_dict(), "net.pt")
    module.save({"a": 1}, "net.pt")
    assert torch.load("net.pt") == {"a": 1}
    assert not torch._C._len_torch_function_stack()


@pytest.mark.slow
def test_a_spawned_worker_stops_the_script_too(here):
    script = START + (
        "class Rows(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 40\n"
        "    def __getitem__(self, index): return x[index], y[index]\n"
        "if __name__ == '__main__':\n"
        "    loader = torch.utils.data.DataLoader(\n"
        "        Rows(), 10, num_workers=1, multiprocessing_context='spawn')\n"
        "    for batch in loader:\n"
        "        loss().backward()\n"
        "        open('trained', 'w')\n"
    )
    (here / "train.py").write_text(script)
    document = experiment(dataset={"train": "train.py:__main__.loader"}, train={"cache": False})
    del document["train"]["batch_size"]
    assert_same_run(resume(stopped_at(document, 3)), run(document))
    assert not (here / "trained").exists()


def test_named_splits_take_loaders_or_pairs_and_resume(here):
    (here / "train.py").write_text(
        START + "rows = torch.utils.data.TensorDataset(x[:30], y[:30])\nx2, y2 = x[30:], y[30:]\n"
    )
    document = experiment(
        dataset={"train": "train.py:rows", "test": ["train.py:x2", "train.py:y2"]}
    )
    assert "test_accuracy" in run(document).metrics
    assert_resumes_exactly(document, [1])
    for dataset, message in [
        (["train.py:rows", "train.py:rows"], "is a list. Name each split"),
        ({"train": "train.py:rows", "valid": "train.py:rows"}, "Did you mean 'validation'"),
        ({"train": "mnist"}, "dataset.train: should name an object"),
        ({"train": "train.py:row"}, "dataset.train: .* has no 'row'"),
    ]:
        path = write(here, experiment(dataset=dataset))
        with pytest.raises(gpurun.InputError, match=message):
            run(path)
