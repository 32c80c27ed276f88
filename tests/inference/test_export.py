import inspect
import json
import zipfile

import pandas as pd
import pytest
import safetensors
import torch

import gpurun
import toy_exports
from support import TESTS, cli, cli_json, experiment, run, weights

BOTH = [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)]
CLASSES = ['"a, b"\\', "Äpfel", "梨 🍐"]


def toy(name, **options):
    return {"name": f"{TESTS / 'toy_exports.py'}:{name}", **options}


def opened(path):
    """The file as a function of named tensors, and its metadata, read without gpurun."""
    if path.suffix == ".pt2":
        metadata = {"inputs": ""}
        model = torch.export.load(path, extra_files=metadata).module()
    else:
        session = pytest.importorskip("onnxruntime").InferenceSession(path)
        metadata = session.get_modelmeta().custom_metadata_map
        names = [each.name for each in session.get_inputs()]

        def model(*inputs, **named):
            named = named or dict(zip(names, inputs, strict=True))
            feed = {name: tensor.numpy() for name, tensor in named.items()}
            return torch.from_numpy(session.run(["outputs"], feed)[0])

    return model, {key: json.loads(value) for key, value in metadata.items()}


@pytest.mark.parametrize("suffix", BOTH)
def test_a_model_that_calls_len_takes_any_batch_size(here, suffix):
    result = run(experiment(model=toy("Tokenized")))
    described = cli_json("export", "last", "-o", path := here / f"model{suffix}")
    assert described["inputs"] == {"inputs": ["batch", 4]}
    plain = toy_exports.Tokenized(gpurun.DataInfo(input_shape=(4,), outputs=3)).eval()
    plain.load_state_dict(weights(result.path))
    model, _ = opened(path)
    for rows in (1, 2, 3, 200):
        inputs = torch.randn(rows, 4)
        torch.testing.assert_close(model(inputs), plain(inputs), atol=1e-4, rtol=0)


def test_an_export_says_that_a_users_transforms_are_not_in_it(here):
    run(experiment(model=toy("Priced"), dataset=toy("priced", as_dict=True)))
    assert "transforms" in cli("export", "last", "-o", "own.safetensors").stdout
    run(experiment(model="mlp", dataset="xor"))
    assert "transforms" not in cli("export", "last", "-o", "xor.safetensors").stdout


def test_len_is_the_built_in_again_afterwards(here, cell):
    notebook = cell(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.reshape(len(x), len('four')))\n"
    )
    result = run(experiment(model=notebook.Net(4, 3)))
    gpurun.export(result, "net.pt2", model=notebook.Net(4, 3))
    assert "len" not in vars(notebook)


def refusal(here, way, suffix):
    """The command's error, which must name the line of this method, and leave no file."""
    run(experiment(model=toy("Odd", way=way)))
    error = cli("export", "last", "-o", f"model{suffix}", status=1).stderr
    (_, line), first = inspect.getsourcelines(getattr(toy_exports.Odd, way))
    assert f'toy_exports.py", line {first + 1}' in error and line.strip() in error
    assert not list(here.glob("model*"))
    return " ".join(error.split())


@pytest.mark.parametrize(
    ("way", "advice"),
    [
        ("whole_number", "x.shape[0] without int()"),
        ("each_row", "In place of a loop"),
        ("large_batch", "would not hold for 101"),
        ("full_batch", "would not hold for 16"),
        ("chunks", "would not hold for 65"),
        ("by_values", "torch.where"),
        ("by_item", "torch.where"),
        ("with_numpy", "not with NumPy"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(here, way, advice):
    assert advice in refusal(here, way, ".pt2")


@pytest.mark.slow
def test_so_it_is_for_onnx_which_keeps_no_condition_on_sizes(here):
    pytest.importorskip("onnxruntime")
    assert "would not hold for 101" in refusal(here, "large_batch", ".onnx")


@pytest.mark.slow
def test_an_operation_that_onnx_lacks_is_named_with_its_line_of_forward(here):
    pytest.importorskip("onnxruntime")
    run(experiment(model=toy("Odd", way="not_in_onnx")))
    error = cli("export", "last", "-o", "model.onnx", status=1).stderr
    for part in ("bessel_j0", "return getattr(self, self.way)", "export to .pt2"):
        assert part in error


def test_a_branch_for_one_row_is_refused(here):
    run(experiment(model=toy("Odd", way="one_row")))
    assert "for a batch of 1," in cli("export", "last", "-o", "model.pt2", status=1).stderr


@pytest.mark.parametrize("suffix", [".safetensors", *BOTH])
def test_a_file_names_its_classes_and_a_tables_columns(here, suffix):
    frame = pd.DataFrame(
        {
            "größe": [None if row % 7 == 0 else row * 0.37 % 5 for row in range(60)],
            "town": [["Ås", "Bø"][row // 2 % 2] for row in range(60)],
            "day": pd.date_range("2024-01-01", periods=60).astype(str)[::-1][[*range(30)] * 2],
            "fruit": [CLASSES[row % 3] for row in range(60)],
        }
    )
    frame.to_csv("fruit.csv", index=False)
    dataset = {"name": "table", "path": "fruit.csv", "target": "fruit", "split": "random"}
    result = run(experiment(dataset=dataset))
    gpurun.export(result, path := here / f"model{suffix}")
    if suffix == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["classes"]) == CLASSES
        return
    model, names = opened(path)
    assert (names["inputs"], names["classes"], names["targets"]) == (["inputs"], CLASSES, ["fruit"])
    state = json.loads((result.path / "data.json").read_text(encoding="utf-8"))["state"]
    origin = pd.Timestamp(state["features"][2]["date"]["origin"], unit="s")
    days = pd.to_datetime(frame.day)
    by_hand = {
        "größe": frame["größe"],
        "größe: empty": frame["größe"].isna(),
        "day: trend": (days - origin).dt.days,
        **{f"town={town}": frame.town == town for town in ("Ås", "Bø")},
        **{f"day: {name}": days.dt.day_name() == name for name in days.dt.day_name()},
    }
    inputs = torch.tensor(pd.DataFrame(by_hand)[names["columns"]].to_numpy("float32"))
    predicted = result.predict(frame, probabilities=True)
    expected = predicted[[f"probability_{name}" for name in names["classes"]]].to_numpy("float32")
    torch.testing.assert_close(model(inputs).softmax(1), torch.tensor(expected))


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("suffix", BOTH)
def test_several_inputs_go_in_by_their_names(here, suffix, as_dict):
    result = run(experiment(model=toy("Priced"), dataset=toy("priced", as_dict=as_dict)))
    shapes = gpurun.export(result, path := here / f"model{suffix}")["inputs"]
    assert shapes["cat"] == ["batch", 3] and shapes["ids"] == shapes["mask"]
    plain = toy_exports.Priced().eval()
    plain.load_state_dict(weights(result.path))
    model, names = opened(path)
    assert names["inputs"] == (["cat", "mask", "ids"] if as_dict else ["ids", "mask", "cat"])
    for rows, length in ((1, 6), (5, 2), (40, 11)):
        inputs = toy_exports.priced_inputs(rows, length)
        if as_dict or suffix == ".onnx":
            outputs = model(**inputs)
        else:
            outputs = model(*inputs.values())
        torch.testing.assert_close(outputs, plain(**inputs))


def test_a_file_holds_no_training_row(here):
    result = run(experiment(model=toy("Priced"), dataset=toy("priced", as_dict=True)))
    gpurun.export(result, "model.pt2")
    first_row = toy_exports.priced_inputs(32, 6)["cat"][0].numpy().tobytes()
    assert first_row in (result.path / "check.safetensors").read_bytes()
    with zipfile.ZipFile("model.pt2") as archive:
        assert not any(first_row in archive.read(name) for name in archive.namelist())


def test_input_names_must_fit_the_columns():
    data = gpurun.Data(train=(torch.randn(8, 2), torch.arange(8) % 2), input_names=["only"])
    with pytest.raises(gpurun.InputError, match="one name for each input column"):
        gpurun.run({"model": "mlp", "dataset": data, "train": {"epochs": 1}}, quiet=True)


def test_an_input_whose_key_is_no_python_name_is_refused(here):
    class Sum(torch.nn.Linear):
        def forward(self, **inputs):
            return super().forward(inputs["user-id"] + inputs["item"])

    rows = [{"user-id": torch.randn(2), "item": torch.randn(2), "y": n % 2} for n in range(8)]
    loader = torch.utils.data.DataLoader(rows, batch_size=4)
    result = gpurun.run({"model": Sum(2, 2), "dataset": loader, "train": {"epochs": 1}}, quiet=True)
    with pytest.raises(gpurun.InputError, match="unlike 'user-id'"):
        gpurun.export(result, "model.pt2")
