import shutil
import textwrap

import pytest
import torch

import gpurun
from support import cli, cli_json, experiment, resume, run, stopped_at, toy, write

NET = """
import torch
from torch import nn
from shapes.sizes import WIDTH

class Net(nn.Module):
    def __init__(self, hidden=WIDTH):
        super().__init__()
        self.a, self.b = nn.LazyLinear(hidden), nn.Linear(hidden, 3)

    def forward(self, x):
        return self.b(torch.relu(self.a(x)))

made = nn.Linear(4, 3)

def make(data):
    return nn.Linear(data.input_shape[0], data.outputs)

if __name__ == "__main__":
    Net()(torch.zeros(1, 4)).sum().backward()
"""


def project(folder, net=NET, width=5):
    (folder / "shapes").mkdir(parents=True, exist_ok=True)
    (folder / "shapes" / "sizes.py").write_text(f"WIDTH = {width}\n")
    (folder / "net.py").write_text(textwrap.dedent(net))
    return f"{folder / 'net.py'}"


@pytest.mark.parametrize("name", ["Net", "make", "made"])
def test_a_class_a_function_and_an_instance_all_follow_the_seed(tmp_path, name):
    document = experiment(model=f"{project(tmp_path)}:{name}")
    first, again, other = (run(document, seed=seed).weights_sha256 for seed in (0, 0, 1))
    assert first == again != other


def test_two_projects_and_an_edit_never_mix_in_one_process(tmp_path):
    def width(folder, value):
        result = run(experiment(model=f"{project(tmp_path / folder, width=value)}:Net"))
        return gpurun.load(result).b.in_features

    assert [width("a", 5), width("b", 6), width("b", 7)] == [5, 6, 7]


def test_arguments_are_checked_against_the_signature(tmp_path):
    with pytest.raises(gpurun.InputError, match=r"takes no such argument\. Did you mean 'hidden'"):
        run(experiment(model={"name": f"{project(tmp_path)}:Net", "hiden": 3}))
    with pytest.raises(gpurun.InputError, match=r"model\.out_features: is required"):
        run(experiment(model={"name": "torch.nn:Linear", "in_features": 4}))


def test_a_flat_model_gets_flat_images(tmp_path):
    result = run(experiment(model=f"{project(tmp_path)}:Net", dataset=toy("pictures")))
    model = gpurun.load(result)
    assert model.a.weight.shape == (5, 108)
    assert model(torch.zeros(2, 3, 6, 6)).shape == (2, 3)


def test_an_error_shows_the_users_frames_and_only_those(here):
    path = write(here, experiment(model=toy("Fragile", fault="raise")))
    message = cli("exp", path, status=1).stderr
    assert 'toys.py", line' in message
    assert "ValueError: the model gave up" in message
    assert "loop.py" not in message


def test_resume_and_predict_use_the_runs_copy(tmp_path):
    document = experiment(model=f"{project(tmp_path / 'mine')}:Net")
    whole, folder = run(document), stopped_at(document, 3)
    shutil.rmtree(tmp_path / "mine")
    moved = folder.rename(tmp_path / "moved")
    assert resume(moved)["weights_sha256"] == whole.weights_sha256
    assert cli_json("predict", moved, "--values", "9,0,0,0")[0]["prediction"].startswith("class")


def test_a_runs_copy_still_finds_the_data_beside_the_original(here):
    (here / "rows.txt").write_text("30")
    (here / "data.py").write_text(
        "import pathlib, torch\n"
        "def load():\n"
        "    rows = int((pathlib.Path(__file__).parent / 'rows.txt').read_text())\n"
        "    return torch.eye(rows), torch.arange(rows) % 2\n"
    )
    assert resume(stopped_at(experiment(dataset="data.py:load"), 1))["status"] == "finished"


def test_what_the_users_code_prints_stays_out_of_the_json(here):
    project(here, NET + "\nprint('hello')\n")
    assert cli_json("exp", write(here, experiment(model="net.py:Net")))["status"] == "finished"
