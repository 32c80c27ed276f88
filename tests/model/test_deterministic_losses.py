"""A label at each token or pixel, where CUDA's usual kernel has no deterministic mean."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from gpurun.model.losses import Loss
from gpurun.model.objective import Objective
from support import assert_weights_are, first_model, run
from toy_labels import LOSSES, PLACES, Labeller, data, labelling, train_plainly

FLAT = {"nll_loss_forward"}
SPATIAL = {"nll_loss2d_forward"}


@contextmanager
def loss_kernels():
    """Collects the names of the forward kernels of nll that run."""
    with torch.profiler.profile() as profile:
        names = set()
        yield names
    ran = {event.key.removeprefix("aten::") for event in profile.key_averages()}
    names.update(ran & (FLAT | SPATIAL))


@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("name", LOSSES)
def test_a_deterministic_run_trains_and_scores_with_the_flat_kernel(places, name):
    loss, plain_loss = LOSSES[name]
    document = labelling(places, loss, "cpu")
    with loss_kernels() as kernels:
        result = run(document)
    assert kernels == FLAT
    model = first_model(document)
    test_loss = train_plainly(model, places, plain_loss)
    assert_weights_are(result, model)
    assert result.metrics["test_loss"] == pytest.approx(test_loss, rel=1e-9)
    unflattened = run(labelling(places, loss, "cpu", False))
    assert result.metrics == pytest.approx(unflattened.metrics, rel=1e-9)


def test_other_runs_keep_their_kernel_and_so_their_last_bits():
    with loss_kernels() as kernels:
        run(labelling("tokens", "cross-entropy", "cpu", False))
    assert kernels == SPATIAL


def test_nll_trains_on_pixels_whose_classes_are_last():
    model = nn.Sequential(nn.Linear(2, 4), nn.LogSoftmax(-1))
    loss, plain_loss = LOSSES["nll"]
    document = labelling("pixels", loss, "cpu", False) | {"model": model}
    wanted = first_model(document)
    train_plainly(wanted, "pixels", lambda out, y: plain_loss(out.movedim(-1, 1).contiguous(), y))
    assert_weights_are(run(document), wanted)


class ByPlace(nn.CrossEntropyLoss):
    def forward(self, output, labels):
        return super().forward(output[:, :, 1:], labels[:, 1:])


def test_a_loss_with_a_forward_of_its_own_keeps_its_places():
    deterministic = run(labelling("pixels", ByPlace, "cpu"))
    usual = run(labelling("pixels", ByPlace, "cpu", False))
    assert deterministic.weights_sha256 == usual.weights_sha256


def test_dynamo_traces_the_flattening_in_one_graph():
    model = Labeller().double()
    batch = data(PLACES["tokens"])[0]
    loss = Loss(name="cross-entropy")
    objective = Objective(task="classification", loss=loss, class_axis=-1, flattens_labels=True)

    def score(batch):
        return objective(model, batch).scalars["loss"]

    traced = torch.compile(score, backend="eager", fullgraph=True)
    plain_loss = LOSSES["cross-entropy"][1]
    torch.testing.assert_close(traced(batch), plain_loss(model(batch[0]), batch[1]))
