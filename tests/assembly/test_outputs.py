"""A run reads its model's outputs as the loss does, or says that it cannot."""

import pytest
import torch
from torch.nn import functional as F

import gpurun
import toy_outputs
import toys
from support import cli, cli_json, experiment, history, own, run, toy, weights

YES_OR_NO = toy("numbers", outputs=1, binary=True)
IGNORING = {"name": "cross-entropy", "ignore_index": -100}


def share(matches):
    return pytest.approx(matches.float().mean().item())


def yes_or_no(loss, ending="none", **train):
    model, train = own("Head", outputs=1, ending=ending), {"epochs": 20, "loss": loss} | train
    return run(experiment(model=model, dataset=YES_OR_NO, train=train, optimizer={"lr": 0.05}))


@pytest.mark.parametrize(
    ("loss", "ending", "cut"),
    [
        ("mse", "none", 0.5),
        (own("mse"), "none", 0.5),
        ("torch.nn:L1Loss", "none", 0.5),
        (own("bce"), "clamped sigmoid", 0.5),
        (own("logistic"), "none", 0),
        (own("hinge"), "none", 0),
    ],
)
def test_a_yes_begins_where_the_loss_puts_it(loss, ending, cut):
    result = yes_or_no(loss, ending)
    inputs, targets = toys.numbers(outputs=1, binary=True)[1]
    output = gpurun.load(result)(inputs)
    assert not torch.equal(output > 0, output > 0.5)
    assert result.metrics["test_accuracy"] == share((output > cut) == targets)


def test_a_loss_that_shows_no_cut_gives_no_accuracy_until_the_file_says():
    silent = yes_or_no(own("ranking"))
    assert "test_accuracy" not in silent.metrics
    assert any("train.outputs" in note for note in silent.record["notes"])
    assert "own outputs" in cli("predict", "last", "--values", "1,2,3,4").stderr
    with pytest.raises(gpurun.InputError, match=r"accuracy cannot be computed.*train\.outputs"):
        yes_or_no(own("ranking"), metrics=["accuracy"])
    inputs, targets = toys.numbers(outputs=1, binary=True)[1]
    for outputs, cut in (("logits", 0), ("probabilities", 0.5)):
        result = yes_or_no(own("ranking"), outputs=outputs)
        assert result.metrics["test_accuracy"] == share(
            (gpurun.load(result)(inputs) > cut) == targets
        )


def test_a_cross_entropy_over_two_classes_learns_or_is_refused():
    document = experiment(dataset="xor", model="mlp", train={"epochs": 150})
    result = run(document, **{"train.loss": "torch.nn:CrossEntropyLoss"})
    assert result.metrics["test_accuracy"] == 1
    with pytest.raises(gpurun.InputError, match="nothing would be learnt"):
        run(document, **{"train.loss": own("cross_entropy")})


def tagger(length=5, classes_last=True, padded_rows=0, **train):
    return experiment(
        model=own("Tagger", classes_last=classes_last),
        dataset=own("tokens", length=length, padded_rows=padded_rows),
        optimizer={"name": "sgd", "lr": 3},
        train={"epochs": 3, "batch_size": 8, "shuffle": False, "metrics": ["macro-f1"]} | train,
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"classes_last": False},
        {"loss": "torch.nn:CrossEntropyLoss"},
        {"loss": own("flat_cross_entropy")},
        {"objective": own("language_model")},
        {"length": 7, "class_axis": -1},
        {"length": 7, "classes_last": False},
        {"length": 7, "loss": own("flat_cross_entropy")},
        {"length": 7, "objective": own("language_model")},
    ],
)
def test_a_sequence_is_trained_scored_and_predicted_along_its_classes(changes):
    data = toy_outputs.tokens(changes.get("length", 5))
    torch.manual_seed(0)
    model = toy_outputs.Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 3)
    for _ in range(3):
        for inputs, labels in zip(*(each.split(8) for each in data.train), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten()).backward()
            optimizer.step()
    result, (inputs, labels) = run(tagger(**changes)), data.test
    torch.testing.assert_close(weights(result.path)["weight"], model.weight)
    predicted = model(inputs).argmax(-1)
    assert result.metrics["test_accuracy"] == share(predicted == labels)
    assert result.metrics["test_macro_f1"] > 0.5
    (answer,) = cli_json("predict", "last", "--values", ",".join(map(str, inputs[0].tolist())))
    assert answer["prediction"] == [toy_outputs.LETTERS[at] for at in predicted[0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length": 7}, "could have its classes second or last. Set train.class_axis"),
        ({"class_axis": 3}, "has no classes at 3"),
        ({"objective": own("loss_alone")}, 'macro_f1 cannot be computed: .* "output"'),
    ],
)
def test_what_cannot_be_known_of_a_sequence_is_asked_for(changes, message):
    with pytest.raises(gpurun.InputError, match=message):
        run(tagger(**changes))


@pytest.mark.parametrize("ending", ["attribute", "dict"])
@pytest.mark.parametrize("loss", ["cross-entropy", "torch.nn:CrossEntropyLoss", own("of_logits")])
def test_an_output_with_logits_is_as_good_as_the_tensor(ending, loss):
    bare = run(experiment(model=own("Head", outputs=3), train={"engine": "eager"}))
    answers = cli_json("predict", "last", "--values", "1,2,3,4")
    boxed = run(experiment(model=own("Head", outputs=3, ending=ending), train={"loss": loss}))
    assert boxed.metrics == pytest.approx(bare.metrics)
    (found,) = cli_json("predict", "last", "--values", "1,2,3,4")
    assert found["probabilities"] == pytest.approx(answers[0]["probabilities"], rel=1e-4)


@pytest.mark.parametrize(
    "train",
    [
        {"loss": IGNORING},
        {"loss": IGNORING | {"label_smoothing": 0.1}},
        {"loss": own("flat_cross_entropy")},
        {"objective": own("language_model")},
    ],
)
def test_a_batch_of_ignored_labels_adds_nothing(train):
    data = toy_outputs.tokens(padded_rows=8)
    smoothing = train.get("loss", {}).get("label_smoothing", 0)

    def loss_of(inputs, labels):
        return F.cross_entropy(model(inputs).transpose(1, 2), labels, label_smoothing=smoothing)

    torch.manual_seed(0)
    model, losses = toy_outputs.Tagger(), []
    optimizer = torch.optim.SGD(model.parameters(), 3)
    for batch in zip(*(each[8:].split(8) for each in data.train), strict=True):
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    result = run(tagger(padded_rows=8, epochs=1, **train))
    torch.testing.assert_close(weights(result.path)["weight"], model.weight)
    (line,) = history(result.path)
    assert line["metrics"]["train_loss"] == pytest.approx(sum(losses) / 4)
    assert result.metrics["test_loss"] == pytest.approx(loss_of(*data.test).item())


def test_an_ignored_batch_does_not_dilute_those_accumulated_with_it():
    whole = run(tagger(padded_rows=8, batch_size=16, loss=IGNORING))
    halves = run(tagger(padded_rows=8, accumulate=2, loss=IGNORING))
    torch.testing.assert_close(weights(halves.path), weights(whole.path))


def test_an_objective_may_take_a_derivative_while_it_is_scored():
    changes = {"model": own("Head", outputs=1), "dataset": toy("numbers", outputs=1)}
    result = run(experiment(train={"objective": own("with_slope")}, **changes))
    wanted = (weights(result.path)["weight"] - 1).square().mean().item()
    assert result.metrics["test_loss"] == pytest.approx(wanted)
