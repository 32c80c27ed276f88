"""The functions give what their commands print."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

import gpurun
from support import cli, cli_json, experiment, history, run, toy


def printed(*arguments, **options):
    return pd.read_csv(io.StringIO(cli(*arguments, "--csv").stdout), **options)


@pytest.fixture
def frame():
    chance = np.random.default_rng(0)
    size = chance.normal(size=90).astype("float32")
    return pd.DataFrame(
        {
            "id": [f"{row:04}" for row in range(90)],
            "size": np.where(chance.random(90) < 0.1, np.nan, size),
            "colour": pd.Categorical(chance.choice(["red", 'a, "b"', "grün"], 90)),
            "day": pd.date_range("2024-01-01", periods=90),
            "sold": np.where(size > 0, "yes", "no"),
        },
        index=chance.permutation(90) + 100,
    )


def on_table(**source):
    return experiment(dataset={"name": "table", "target": "sold", **source})


def test_the_history_and_the_plot_are_the_runs():
    result = run(experiment(train={"epochs": 3, "log_every_steps": 1}, scheduler="cosine"))
    pd.testing.assert_frame_equal(result.history, printed("show", result.id))
    figure = result.plot()
    assert [axes.get_title() for axes in figure.axes] == ["loss", "test accuracy", "learning rate"]
    (line,) = [line for line in figure.axes[0].lines if line.get_label() == "test"]
    logged = [each["metrics"].get("test_loss") for each in history(result.path)]
    assert list(line.get_ydata()) == [value for value in logged if value]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_runs_show_compare_report_and_export(here):
    assert gpurun.runs().empty
    first, second = run(experiment()), run(experiment(name="<b>$x$"), **{"optimizer.lr": 0.2})
    listed = gpurun.runs(sort="test_loss")
    assert list(listed.id) == list(printed("runs", "--sort", "test_loss").id)
    assert list(gpurun.runs(where={"optimizer.lr": 0.2}).id) == [second.id]
    assert gpurun.show("last") == second
    compared = gpurun.compare(first, second.id)
    assert list(compared.loc["optimizer.lr"]) == [0.01, 0.2]
    assert list(compared.index) == list(printed("compare", first.id, second.id, index_col=0).index)
    assert set(gpurun.compare(listed.id).columns) == {first.id, second.id}
    assert "&lt;b&gt;" in gpurun.report(first, second, output="r.html").read_text()
    assert gpurun.export(first, "m.safetensors")["bytes"] == (here / "m.safetensors").stat().st_size
    assert "<b>" not in second._repr_html_()
    with pytest.raises(gpurun.InputError, match=r"^output r\.txt: the name must end"):
        gpurun.report(first, output="r.txt")


def test_a_frame_trains_and_predicts_as_its_file_does(here, frame):
    frame.to_csv("sales.csv", index=False)
    result = run(on_table(frame=frame))
    assert result.weights_sha256 == run(on_table(path="sales.csv")).weights_sha256
    wanted = printed("predict", result.id, "sales.csv", "--probabilities")
    answers = result.predict(frame[frame.columns[::-1]], keep="day", probabilities=True)
    assert answers.index.equals(frame.index)
    assert answers.day.equals(frame.day)
    assert list(answers.prediction) == list(wanted.prediction)
    assert list(answers.probability_yes) == list(wanted.probability_yes)
    assert result.predict(frame.head(2).to_dict("records")).prediction[1] == wanted.prediction[1]
    gpurun.predict(result.id, frame, keep=["id"], output="ours.csv")
    cli("predict", result.id, "sales.csv", "--keep", "id", "-o", "theirs.csv")
    assert (here / "ours.csv").read_text() == (here / "theirs.csv").read_text()
    longer = gpurun.resume(result.id, {"train.epochs": 3}, dataset=frame, quiet=True)
    assert longer.weights_sha256 == run(on_table(frame=frame), **{"train.epochs": 3}).weights_sha256
    with pytest.raises(gpurun.InputError, match=r"rows\.to_csv\(\) has no column 'size'"):
        result.predict(frame.drop(columns="size"))


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        (lambda frame: frame, '"name": "table"'),
        (lambda frame: {"name": "table", "path": frame, "target": "sold"}, "frame takes one"),
        (lambda frame: {"name": "table", "frame": "a.csv", "target": "sold"}, "not a str"),
        (
            lambda frame: {"name": "table", "frame": frame, "path": "a", "target": "sold"},
            "only one",
        ),
    ],
)
def test_a_frame_in_the_wrong_place_is_explained(frame, dataset, cause):
    with pytest.raises(gpurun.InputError, match=cause):
        run(experiment(dataset=dataset(frame)))


@pytest.mark.parametrize("dataset", [toy("blobs", features=2), "xor"])
def test_rows_in_any_form_get_the_models_answers(dataset):
    result, rows = run(experiment(dataset=dataset)), torch.tensor([[0.0, 1], [1, 1], [0.1, 0]])
    wanted = [cli_json("predict", "last", "--values", f"{a},{b}")[0] for a, b in rows.tolist()]
    wanted = pytest.approx([each["probability"] for each in wanted])
    frames = pd.DataFrame(rows.numpy()), pd.DataFrame(rows.numpy(), columns=["a", "b"])
    for form in (rows, rows.double().numpy(), rows.tolist(), list(rows), *frames):
        assert list(result.predict(form).probability) == wanted
    assert len(result.predict([0, 1])) == 1
    for wrong in (torch.ones(2, 3), [], {1}, [[1, 2], [3]]):
        with pytest.raises(gpurun.InputError, match="row"):
            result.predict(wrong)


def test_pixels_on_another_scale_are_refused():
    pixels = torch.randint(256, (20, 1, 4, 4), dtype=torch.uint8)
    data = gpurun.Data(train=(pixels, torch.arange(20) % 2), divisor=255)
    result = run(experiment(dataset=data))
    wanted = gpurun.load(result)(pixels / 255).softmax(1).max(1).values.tolist()
    assert list(result.predict(pixels[:, 0]).probability) == pytest.approx(wanted)
    with pytest.raises(gpurun.InputError, match="pixels from 0 to 255"):
        result.predict(pixels / 255)


@pytest.mark.parametrize("kind", [int, bool, float, str, "category"])
def test_predictions_compare_with_the_targets(frame, kind):
    frame["sold"] = (frame["size"] > 0).astype(int).astype(kind)
    result = run(on_table(frame=frame), **{"train.epochs": 20})
    assert (result.predict(frame).prediction == frame.sold).mean() > 0.8


def test_a_frames_columns_go_by_their_names():
    inputs = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)))
    labels = (inputs[0] > 0).astype(int)
    for dataset in (
        (inputs, labels),
        {"name": "table", "frame": pd.concat([inputs, labels.rename(3)], axis=1), "target": "3"},
    ):
        result = run(experiment(dataset=dataset))
        assert result.predict(inputs[[2, 0, 1]]).equals(result.predict(inputs))
        with pytest.raises(gpurun.InputError, match="column '1'"):
            result.predict(inputs[[0, 2]])


def test_keep_takes_any_collection_of_names_and_the_index():
    inputs = torch.randn(12, 2)
    result = run(experiment(dataset=(inputs, (inputs[:, 0] > 0).long())))
    frame = pd.DataFrame(
        inputs[:3].numpy(), columns=["a", "b"], index=pd.Index([7, 8, 9], name="id")
    )
    for keep in (iter(["a"]), frame.columns[:1], pd.Series(["a"]), {"a"}):
        assert result.predict(frame, keep=keep)["a"].equals(frame["a"])
    numbered = frame.set_axis([0, 1], axis=1)
    assert result.predict(numbered, keep=0)["0"].equals(numbered[0])
    assert list(result.predict(frame, keep="id")["id"]) == [7, 8, 9]
    assert list(result.predict(frame, keep=None)) == ["prediction", "probability"]
