import pytest
import torch

import toys
from gpurun.training.loop import fit
from stand_ins import watching
from support import built, experiment, run, toy


def epoch_of(batch_source, epoch):
    steps = range(epoch * batch_source.steps_per_epoch, (epoch + 1) * batch_source.steps_per_epoch)
    return torch.cat([batch.data[0] for step in steps for batch in batch_source.batches(step)])


def test_each_epoch_has_every_row_once_in_a_new_order():
    inputs = toys.blobs().train[0]
    with built(experiment()) as training:
        first, second, again = (epoch_of(training.batch_source, epoch) for epoch in (0, 1, 0))
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    for rows in (first, second):
        assert sorted(rows.tolist()) == sorted(inputs.tolist())


def test_validation_rows_are_stratified_and_never_trained_or_fitted_on():
    changes = {"dataset": toy("blobs", rows=300), "preprocess": {"normalize": True}}
    with built(experiment(train={"validation": 0.2}, **changes)) as training:
        batch_source, held = training.batch_source, training.splits["validation"]
        seen = epoch_of(batch_source, 0)
    assert sorted([*batch_source.split.rows.tolist(), *held.rows.tolist()]) == list(range(300))
    wanted = toys.blobs(rows=300).train[1].bincount() * 0.2
    assert (held.targets.bincount() - wanted).abs().max() < 1
    torch.testing.assert_close(seen.mean(0), torch.zeros(4))
    torch.testing.assert_close(seen.std(0, correction=0), torch.ones(4))


def test_augmentation_changes_by_epoch_and_spares_the_test_rows():
    changes = {"dataset": toy("pictures"), "preprocess": {"flip": True, "crop": 1}}
    with built(experiment(train={"shuffle": False}, **changes)) as training:
        batch_source = training.batch_source
        assert not torch.equal(epoch_of(batch_source, 0), epoch_of(batch_source, 1))
        ((_, (inputs, _)),) = batch_source.in_order(
            training.splits["test"], 99, training.runtime.ranks
        )
    assert torch.equal(inputs, toys.pictures().test[0] / 255)


def test_a_last_batch_of_one_row_does_not_crash_batchnorm():
    model = {"name": "mlp", "widths": [8], "batch_norm": True}
    document = experiment(model=model, dataset=toy("blobs", rows=33))
    assert run(document).steps == 4
    with built(document) as training:
        assert len(epoch_of(training.batch_source, 0)) == 33


@pytest.mark.parametrize("free_bytes", [None, 9000])
def test_steps_never_read_from_the_device_or_leave_it(stand_in_backends, monkeypatch, free_bytes):
    """On the meta device a read raises. With little memory free, the data is streamed."""
    # The checks before the first step do read.
    monkeypatch.setattr("gpurun.setup.outputs.clues.are_probabilities", lambda *_: False)
    monkeypatch.setattr(
        "gpurun.checks.first_evaluation._first_numbers",
        lambda e, _: [metric.name for metric in e.metrics],
    )
    document = experiment(
        model=toy("Everything"),
        dataset=toy("pictures"),
        device={"name": "meta", "free_bytes": free_bytes},
        preprocess={"flip": True, "crop": 1, "normalize": True},
        train={
            "accumulate": 2,
            "clip_norm": 1.0,
            "loss": {"name": "cross-entropy", "class_weights": "balanced"},
        },
        optimizer={"name": "sgd", "momentum": 0.9},
    )
    mixed = []

    def see(operation, args, kwargs):
        places = {a.device.type for a in args if isinstance(a, torch.Tensor) and a.ndim}
        mixed.extend([operation] * (len(places) > 1))
        return NotImplemented

    with built(document) as training, watching(see):
        assert training.batch_source.split.device.type == ("cpu" if free_bytes else "meta")
        for step in range(4):
            training.losses.add(training.engine.step(step))
    assert not mixed


def test_the_loop_reads_losses_only_when_it_logs(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda self: reads.append(len(self)) or tolist(self)
    )
    train = {"epochs": 300, "batch_size": 50, "log_every_steps": 100, "evaluate_every_epochs": 100}
    with built(experiment(train=train)) as training:
        reads.clear()
        assert len(list(fit(training))) == 300
    assert reads == [100, 100, 100]
