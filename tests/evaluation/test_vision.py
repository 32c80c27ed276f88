"""Detectors, whose outputs are lists, and the overlap of masks."""

import runpy

import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score

import gpurun
from gpurun.training.loop import score
from support import EXPERIMENTS, assert_weights_are, built, experiment, first_model, run
from toy_conventions import masks, part, points

DETECTOR = EXPERIMENTS / "examples" / "detector.py"


def detection(**changes):
    train = {"epochs": 1, "loss": "model", "metrics": [f"{DETECTOR}:ap"], "batch_size": 24}
    return experiment(
        model=f"{DETECTOR}:network",
        dataset=f"{DETECTOR}:squares",
        train=train | changes.pop("train", {}),
        **changes,
    )


@pytest.mark.parametrize(
    ("classes", "loss", "average"),
    [
        (2, "cross-entropy", "binary"),
        (2, "bce-with-logits", "binary"),
        (3, "cross-entropy", "macro"),
    ],
)
def test_dice_and_iou_are_scikit_learns(classes, loss, average):
    train = {"loss": loss, "metrics": ["dice", "iou"], "batch_size": 4}
    dataset = part("masks", classes=classes)
    result = run(experiment(model=part("per_pixel"), dataset=dataset, train=train))
    x, y = masks(classes)[1]
    output = gpurun.load(result)(x)
    predicted = output > 0 if output.shape[1] == 1 else output.argmax(1)
    for name, function in {"test_dice": f1_score, "test_iou": jaccard_score}.items():
        wanted = function(y.flatten(), predicted.flatten().long(), average=average)
        assert 0 < wanted < 1 and result.metrics[name] == pytest.approx(wanted)


@pytest.mark.parametrize("device", ["cpu", "remote"])
def test_a_metric_gets_an_objectives_list_of_outputs(stand_in_backends, device):
    train = {"objective": part("listed"), "metrics": [part("share_right")], "batch_size": 5}
    result = run(experiment(dataset=part("pairs"), train=train, device=device))
    x, y = points(24, 2)
    is_right = gpurun.load(result)(x).argmax(1) == y
    assert result.metrics["test_share_right"] == is_right.double().mean()


def test_a_detector_trains_as_in_a_plain_loop():
    train = {"shuffle": False, "precision": "fp64"}
    document = detection(train=train, optimizer={"name": "sgd", "lr": 0.05})
    with built(document) as training:
        batches = list(training.callbacks.run.batches("train"))
    model = first_model(document)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    # There are so few boxes that the samplers take them all, in whatever order they draw.
    for images, targets in batches:
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
    assert_weights_are(run(document), model)


def test_a_detector_is_scored_on_its_detections_and_learns_nothing_from_that():
    with built(detection(train={"batch_size": 7})) as training:
        model = training.learner.model
        before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        metrics = score(training)
        assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
        assert all(module.training for module in model.modules())
        outputs, targets, total = [], [], 0.0
        for images, objects in training.callbacks.run.batches("test"):
            outputs += model.eval()(images)
            targets += objects
            model.train().backbone.eval()
            total += len(images) * sum(model(images, objects).values()).item()
    assert metrics["test_ap"] == pytest.approx(runpy.run_path(DETECTOR)["ap"](outputs, targets))
    assert metrics["test_ap"] > 0 and metrics["test_loss"] == pytest.approx(total / 24, rel=1e-5)


def test_a_detector_under_another_loss_is_told_the_way_out():
    with pytest.raises(gpurun.InputError, match=r'needs train\.loss = "model"'):
        run(detection(train={"loss": "mse"}))
