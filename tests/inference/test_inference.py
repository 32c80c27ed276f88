import importlib.util
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import gpurun
import toys
from real_data import skip_or_fail
from support import XOR, cli, cli_json, experiment, run, stopped_at, toy, weights


def test_values_go_through_a_truth_table():
    run(XOR, **{"model.hidden": 64, "train.epochs": 300})
    flags = [f"--values={row}" for row in ("0,0", "1,0", "0, 1", "1,1")]
    assert [row["prediction"] for row in cli_json("predict", "last", *flags)] == [0, 1, 1, 0]
    assert "3" in cli("predict", "last", "--values", "1,0,1", status=2).stderr


def test_a_csv_gets_class_names_and_probabilities_without_the_training_data(here):
    lines = [f"{1000 + i},{'ab'[i % 2]},{'=light' if i < 40 else 'heavy'}" for i in range(80)]
    (here / "train.csv").write_text("\n".join(["mass,kind,class", *lines]))
    run(
        experiment(
            dataset={"name": "csv", "path": "train.csv", "target": "class"}, train={"epochs": 30}
        )
    )
    (here / "train.csv").unlink()
    (here / "new.csv").write_text("Kind;Mass\na;1078\nb;1001\n")
    found = cli_json("predict", "last", "new.csv")
    assert [row["prediction"] for row in found] == ["heavy", "=light"]
    assert found[0]["probability"] == found[0]["probabilities"]["heavy"] > 0.9
    assert sum(found[0]["probabilities"].values()) == pytest.approx(1)
    assert ",'=light," in cli("predict", "last", "new.csv", "--csv").stdout


def test_images_go_through_the_stored_preprocessing(here):
    generator = np.random.default_rng(0)
    for name, level in (("dark", 100), ("light", 140)):
        (here / "photos" / name).mkdir(parents=True)
        for number in range(20):
            pixels = generator.integers(level, level + 20, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(here / "photos" / name / f"{number}.png")
    dataset = {"name": "image-folder", "path": "photos"}
    run(
        experiment(
            model="cnn", dataset=dataset, preprocess={"normalize": True}, train={"epochs": 4}
        )
    )
    (here / "photos" / "light").rename(here / "new")
    shutil.rmtree(here / "photos")
    Image.new("L", (30, 20), 105).save(here / "one.JPG")
    found = cli_json("predict", "last", "one.JPG", "new")
    assert [row["prediction"] for row in found] == ["dark"] + ["light"] * 20


def test_load_gives_the_model_with_or_without_its_preprocessing():
    normalize = {"mean": [0.4, 0.5, 0.6], "std": 0.2}
    changes = {"model": toy("Everything"), "dataset": toy("pictures")}
    result = run(experiment(preprocess={"normalize": normalize}, **changes))
    whole, bare = gpurun.load(result.id), gpurun.load(result.path, preprocess=False)
    pixels, labels = toys.pictures().test
    by_hand = (pixels / 255 - torch.tensor(normalize["mean"]).view(3, 1, 1)) / 0.2
    torch.testing.assert_close(whole(pixels / 255), bare(by_hand))
    loss = torch.nn.functional.cross_entropy(bare(by_hand), labels).item()
    assert loss == pytest.approx(result.metrics["test_loss"], rel=1e-5)
    torch.testing.assert_close(dict(whole.state_dict()), weights(result.path))
    assert whole.first.weight is whole.second.weight


def test_an_unfinished_run_predicts_from_its_checkpoint_with_a_warning():
    folder = stopped_at(experiment(), 3)
    assert "checkpoint at step 3" in cli("predict", folder, "--values", "1,2,3,4").stderr


@pytest.mark.parametrize("ending", [".safetensors", ".pt2", ".onnx"])
def test_an_export_works_without_gpurun_at_any_batch_size(here, ending):
    if ending == ".onnx" and not importlib.util.find_spec("onnxruntime"):
        skip_or_fail("onnxruntime is not installed")
    changes = {"model": toy("Everything"), "dataset": toy("pictures")}
    result = run(experiment(preprocess={"normalize": True}, **changes))
    cli("export", "last", "-o", path := here / f"model{ending}")
    if ending == ".safetensors":
        torch.testing.assert_close(weights(here), weights(result.path))
        return
    pixels, labels = toys.pictures().test
    if ending == ".pt2":
        outputs = torch.export.load(path).module()(pixels / 255)
    else:
        import onnxruntime

        feed = {"inputs": (pixels / 255).numpy()}
        outputs = torch.tensor(onnxruntime.InferenceSession(path).run(["outputs"], feed)[0])
    loss = torch.nn.functional.cross_entropy(outputs, labels).item()
    assert loss == pytest.approx(result.metrics["test_loss"], rel=1e-4)


def test_an_export_that_differs_from_the_model_is_not_written(here):
    (here / "net.py").write_text(
        "import random, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) + random.random()\n"
    )
    run(experiment(model={"name": "net.py:Net", "in_features": 4, "out_features": 3}))
    assert "outputs differ" in cli("export", "last", "-o", "m.pt2", status=1).stderr
    assert not list(here.glob("m.*"))
    assert ".safetensors, .pt2, .onnx" in cli("export", "last", "-o", "m.h5", status=2).stderr


def test_a_missing_extra_names_the_library(here, monkeypatch):
    run(experiment())
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx\n" in cli("export", "last", "-o", "m.onnx", status=2).stderr


def test_predict_keeps_no_probability_of_every_class_unless_asked():
    inputs, labels = torch.randn(2000, 4), torch.arange(2000) % 500
    result = run(experiment(dataset=(inputs, labels), train={"steps": 1}))
    result.predict(inputs[:2])
    tracemalloc.start()
    try:
        answers = result.predict(inputs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # Less than the probabilities would take even as an array.
    assert peak < 2000 * 500 * 4
    every = result.predict(inputs[:9], probabilities=True).filter(like="probability_")
    assert list(every.max(axis=1)) == pytest.approx(list(answers.probability[:9]))
