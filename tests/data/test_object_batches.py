"""Batches that are objects or dataclasses, and dicts with keys that only describe their rows."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

import gpurun
from support import assert_weights_are, experiment, first_model, resume, run, stopped_at, weights
from toy_conventions import part, points

SGD = {"name": "sgd", "lr": 0.1}


def of_objects(collate, **changes):
    dataset = part("objects", collate=collate)
    return experiment(model=part("OfObjects"), dataset=dataset, optimizer=SGD, **changes)


@pytest.mark.parametrize("collate", ["Moving", "frozen"])
@pytest.mark.parametrize("train", [{}, {"objective": part("object_loss")}])
def test_an_object_trains_as_in_a_plain_loop(collate, train):
    document = of_objects(collate, train=train | {"precision": "fp64"})
    model = first_model(document)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = points()
    for _ in range(2):
        for rows, labels in zip(x.double().split(16), y.split(16), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(F.linear(rows, model.weight, model.bias), labels).backward()
            optimizer.step()
    result = run(document)
    assert_weights_are(result, model)
    x, y = points(24, 2)
    is_right = F.linear(x.double(), model.weight, model.bias).argmax(1) == y
    assert result.metrics["test_accuracy"] == pytest.approx(is_right.double().mean().item())


@pytest.mark.parametrize("collate", ["Moving", "frozen"])
def test_objects_resume_exactly_and_are_fingerprinted(collate):
    document = of_objects(collate, train={"validation": 0.25})
    whole = run(document)
    resumed = resume(stopped_at(document, 2))
    assert (resumed["weights_sha256"], resumed["metrics"]) == (whole.weights_sha256, whole.metrics)
    shifted = run(document, **{"dataset.shift": 1.0})
    assert shifted.record["data"]["fingerprint"] != whole.record["data"]["fingerprint"]


@pytest.mark.parametrize("collate", ["Moving", "frozen"])
@pytest.mark.parametrize("device", ["remote", "card", "recorder"])
def test_objects_reach_another_device(stand_in_backends, collate, device):
    there = run(of_objects(collate, device=device))
    assert there.engine == "eager"
    torch.testing.assert_close(weights(there.path), weights(run(of_objects(collate)).path))


def test_a_graphs_mask_is_not_ignored():
    with pytest.raises(gpurun.InputError, match=r"train_mask.*train\.objective"):
        run(of_objects("masked"))


@pytest.mark.parametrize("preprocess", [{}, {"normalize": True}])
def test_names_and_numbers_of_rows_change_nothing(preprocess):
    changes = {"preprocess": preprocess, "train": {"engine": "eager"}}
    with_extras = run(experiment(dataset=part("dicts"), **changes))
    plain = run(experiment(dataset=part("pairs"), **changes))
    torch.testing.assert_close(weights(with_extras.path), weights(plain.path))
    x, _ = points(3)
    assert list(gpurun.predict(with_extras, x).prediction) == list(
        gpurun.predict(plain, x).prediction
    )


def test_the_divisor_reaches_the_input_beside_them():
    first, second = (
        weights(run(experiment(dataset=part("divided", splits=splits))).path)
        for splits in ("dicts", "pairs")
    )
    torch.testing.assert_close(first, second)


def test_a_model_that_takes_the_index_gets_it():
    document = experiment(model=part("Indexed"), dataset=part("dicts"), optimizer={"lr": 0.5})
    table = weights(run(document, **{"train.epochs": 8}).path)["table.weight"]
    assert table.argmax(1).equal(points()[1])


def test_any_other_tensor_stays_an_error():
    with pytest.raises(gpurun.InputError, match="unexpected keyword argument 'mask'"):
        run(experiment(model=part("Indexed"), dataset=part("dicts", extra="mask")))


class TwoInputs(torch.nn.Linear):
    def forward(self, image=None, audio=None):
        assert image is None
        return super().forward(audio)


def test_a_key_goes_to_the_parameter_of_its_name_and_nested_tensors_are_not_dropped():
    def job(**more):
        rows = [{"id": 0, "audio": x, "y": y, **more} for x, y in zip(*points(), strict=True)]
        return experiment(model=TwoInputs(4, 3), dataset=gpurun.Data(train=rows))

    assert run(job()).record["status"] == "finished"
    with pytest.raises(gpurun.InputError, match="unexpected keyword argument 'masks'"):
        run(job(masks={"pad": torch.ones(4)}))


@dataclass(frozen=True)
class Row:
    x: torch.Tensor
    y: torch.Tensor


def test_dataclass_rows_are_collated_and_refuse_a_divisor():
    rows = [Row(x, y) for x, y in zip(*points(), strict=True)]
    document = of_objects("frozen", train={"shuffle": False})
    by_rows = run(document | {"dataset": gpurun.Data(train=rows)})
    torch.testing.assert_close(weights(by_rows.path), weights(run(document).path))
    with pytest.raises(gpurun.InputError, match="`divisor` cannot reach into an object"):
        run(document | {"dataset": gpurun.Data(train=rows, divisor=255)})


def notes_on_accuracy(**changes):
    notes = run(experiment(**changes)).record["notes"]
    return [note for note in notes if "only training rows" in note]


def test_a_note_says_why_there_is_no_accuracy():
    (note,) = notes_on_accuracy(dataset=part("points"))
    assert "dataset = {train = " in note and "train.validation = 0.1" in note


@pytest.mark.parametrize(
    "changes",
    [
        {"dataset": part("pairs")},
        {"train": {"validation": 0.25}},
        {"train": {"step_function": part("plain_step")}},
        {"train": {"objective": part("with_peak")}},
        {"train": {"epochs": 0}},
    ],
)
def test_that_note_is_left_out_where_it_would_not_help(changes):
    assert not notes_on_accuracy(**{"dataset": part("points"), **changes})
