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


def only_scoring(document, result):
    return document | {"start_from": result.id, "train": None, "optimizer": None}


@pytest.mark.parametrize("padding", [0, 6, -1, 7])
@pytest.mark.parametrize(("key", "name"), [("loss", "skipping"), ("objective", "masking")])
def test_padding_that_own_code_skips_is_left_out_of_the_accuracy(key, name, padding):
    document = tagger(**{key: own(name, label=padding)})
    result = run(document := document | {"dataset": own("padded_tokens", padding=padding)})
    inputs, labels = toy_outputs.padded_tokens(padding).test
    wanted = share((gpurun.load(result)(inputs).argmax(-1) == labels)[labels != padding])
    assert result.metrics["test_accuracy"] == wanted
    assert run(only_scoring(document, result)).metrics["test_accuracy"] == wanted


def words(length=5, **train):
    return tagger(metrics=[], **train) | {"dataset": own("runs_of_letters", length=length)}


@pytest.mark.parametrize("length", [5, 7])
def test_a_loss_that_shifts_gets_no_accuracy_unless_it_hands_over_the_pairs(length):
    result = run(document := words(length, loss=own("shifting")))
    assert "test_accuracy" not in result.metrics
    assert any("leaves some positions out" in note for note in result.record["notes"])
    (answer,) = cli_json("predict", "last", "--values", ",".join("0123456"[:length]))
    assert answer["prediction"] == list("bcdefga"[:length])
    with pytest.raises(gpurun.InputError, match="epochs = 0"):
        run(only_scoring(document, result))
    again = run(document, **{"start_from": result.id, "train.epochs": 0})
    assert again.metrics == {"test_loss": result.metrics["test_loss"]}
    assert run(words(length, objective=own("shifted_pairs"))).metrics["test_accuracy"] == 1


def test_positions_that_are_masked_by_something_else_than_their_label_are_not_guessed():
    assert "test_accuracy" not in run(tagger(objective=own("by_length"), metrics=[])).metrics
    assert "test_accuracy" in run(tagger(objective=own("by_length"), outputs="logits")).metrics


def test_distances_are_not_read_as_logits():
    result = run(experiment(model=own("Head", outputs=3), train={"loss": own("of_distances")}))
    assert "test_accuracy" not in result.metrics
    assert "own outputs" in cli("predict", "last", "--values", "1,2,3,4").stderr


def test_predict_answers_by_the_tensor_that_fits_the_labels():
    model = own("Head", outputs=3, ending="second")
    result = run(experiment(model=model, train={"loss": own("of_second")}))
    wanted = gpurun.load(result)(torch.tensor([[1.0, 2, 3, 4]]))[1].softmax(1)[0].tolist()
    (answer,) = cli_json("predict", "last", "--values", "1,2,3,4")
    assert list(answer["probabilities"].values()) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("labels", "loss", "ending"),
    [
        ("one-hot", "torch.nn:CrossEntropyLoss", "none"),
        ("soft", own("cross_entropy"), "none"),
        ("one-hot", "torch.nn:BCELoss", "softmax"),
    ],
)
def test_shares_of_classes_are_scored_by_the_largest(labels, loss, ending):
    model, dataset = own("Head", outputs=3, ending=ending), own("relabelled", kind=labels)
    result = run(experiment(model=model, dataset=dataset, train={"loss": loss}))
    inputs, classes = toys.blobs().test
    assert result.metrics.keys() == {"train_loss", "test_loss", "test_accuracy"}
    assert result.metrics["test_accuracy"] == share(
        gpurun.load(result)(inputs).argmax(1) == classes
    )


@pytest.mark.parametrize(
    ("labels", "loss", "has_r2"),
    [
        ("signs", own("signed_hinge"), False),
        ("counts", "torch.nn:PoissonNLLLoss", False),
        ("counts", own("pinball"), True),
        ("counts", own("mse"), True),
    ],
)
def test_r2_is_given_only_where_the_output_is_meant_to_equal_the_target(labels, loss, has_r2):
    changes = {"model": own("Head", outputs=1), "dataset": own("relabelled", kind=labels)}
    assert ("test_r2" in run(experiment(train={"loss": loss}, **changes)).metrics) == has_r2


@pytest.mark.parametrize(
    ("train", "places"),
    [({"loss": own("hardest")}, slice(None)), ({"objective": own("last_token")}, -1)],
)
def test_a_loss_that_picks_its_places_has_no_padding_label(train, places):
    result = run(tagger(length=6, epochs=1, **train) | {"optimizer": {"lr": 0.1}})
    inputs, labels = toy_outputs.tokens(6).test
    matches = (gpurun.load(result)(inputs).argmax(-1) == labels)[:, places]
    assert 0 < result.metrics["test_accuracy"] == share(matches) != 1


def test_proportions_that_an_objective_hands_over_stay_amounts():
    changes = {"model": own("Head", outputs=3), "dataset": own("relabelled", kind="soft")}
    assert "test_r2" in run(experiment(train={"objective": own("proportions")}, **changes)).metrics
