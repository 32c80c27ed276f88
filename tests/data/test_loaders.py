"""DataLoaders and samplers, against iterating them as a script does."""

import pytest
import torch
from torch.nn import functional as F

import gpurun
import toy_data
from support import (
    assert_resumes_exactly,
    assert_weights_are,
    built,
    cli,
    cli_json,
    experiment,
    first_model,
    given,
    resume,
    run,
    runs_dir,
    toy,
)

KINDS = [
    *({"kind": kind} for kind in ("plain", "tensors", "collate", "sampler", "listed", "by_lists")),
    *({"kind": kind} for kind in ("batch_sampler", "whole", "subclass", "init", "stream")),
    *({"kind": kind} for kind in ("sharded", "whole_stream")),
    *({"kind": kind, "drop_last": True} for kind in ("plain", "tensors", "sampler", "stream")),
    *(
        {"kind": kind, "num_workers": 2}
        for kind in ("sampler", "batch_sampler", "whole", "by_lists")
    ),
]


def on(dataset, **train):
    document = experiment(dataset=dataset, train={"precision": "fp64", **train})
    if "batch_size" not in train:
        del document["train"]["batch_size"]
    return document


def epochs_of(document, count):
    with built(document) as training:
        source, found, step = training.batch_source, [[] for _ in range(count)], 0
        while (epoch := source.epochs_after(step)) < count:
            found[epoch] += [n for b in source.batches(step) for n in toy_data.numbers_in(b.data)]
            step += 1
        return found


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_loader_trains_and_scores_as_in_a_plain_loop_and_resumes(options):
    document = on(given("loaders", **options), epochs=3)
    model, (train, test) = first_model(document), toy_data.loaders(**options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        seen = []
        for inputs, labels in train:
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(inputs.double()), labels)).backward()
            optimizer.step()
            seen += [loss.item()] * len(labels)
    result = assert_resumes_exactly(document, (3, 6, 7))
    assert_weights_are(result, model)
    inputs, labels = map(torch.cat, zip(*test, strict=True))
    wanted = F.cross_entropy(model(inputs.double()), labels).item()
    assert result.metrics["test_loss"] == pytest.approx(wanted, rel=1e-9)
    assert result.metrics["train_loss"] == pytest.approx(sum(seen) / len(seen), rel=1e-9)
    assert result.epochs == 3


def test_a_shuffling_loader_of_tensors_keeps_the_fast_engine_and_its_settings_are_stored():
    result = run(on(given("loader", kind="tensors", shuffle=True, drop_last=True)))
    stored = result.experiment["train"]
    assert (stored["batch_size"], stored["shuffle"], stored["drop_last"]) == (7, True, True)
    assert (result.engine, result.steps) == ("dense", 10)


def test_two_samplers_over_one_dataset_keep_their_rows_apart():
    first, second = epochs_of(document := on(given("picked")), 2)
    assert first != second and sorted(first) == sorted(second) == list(range(24))
    assert run(document).record["data"]["rows"] == {"train": 24, "validation": 10, "test": 6}


def test_drop_last_leaves_out_other_rows_each_epoch_and_all_takes_every_row():
    first, second = epochs_of(on(given("rows"), batch_size=32, drop_last=True), 2)
    assert len(first) == len(set(second)) == 32 and set(first) != set(second)
    result = run(on(given("rows"), batch_size="all"))
    assert result.weights_sha256 == run(on(given("rows"), batch_size=40)).weights_sha256
    assert len(cli_json("predict", result.id, "--values", "0,1,2,3")) == 1


def test_balanced_draws_each_class_as_often(here):
    (here / "rare.py").write_text(
        "import torch\nrows = torch.arange(1000.0)[:, None] / 64, (torch.arange(1000) < 20).long()"
    )
    document = on({"name": "rare.py:rows"}, sampler="balanced", batch_size=100)
    first, second = epochs_of(document, 2)
    assert first != second and len(first) == 1000
    assert 440 < sum(row < 20 for row in first) < 560 and set(range(20)) <= set(first)
    assert_resumes_exactly(document, [13])


@pytest.mark.slow
def test_an_own_sampler_gets_the_rows_and_its_options_and_may_be_endless():
    backwards = on(given("rows"), sampler=given("Backwards", skip=30))
    assert epochs_of(backwards, 2) == [list(range(9, -1, -1))] * 2
    assert_resumes_exactly(on(given("rows"), sampler=given("Uneven"), epochs=3, accumulate=2))
    endless = on(given("rows"), sampler=given("Forever"), steps=5, batch_size=16)
    longer = resume(assert_resumes_exactly(endless).path, **{"train.steps": 9})
    assert longer["weights_sha256"] == run(endless, **{"train.steps": 9}).weights_sha256


@pytest.mark.parametrize(
    ("dataset", "train", "message"),
    [
        (given("loader", kind="plain"), {"batch_size": 8}, "DataLoader has batch_size=7"),
        (given("loader", kind="plain"), {"shuffle": True}, "DataLoader has shuffle=False"),
        (given("loader", kind="whole"), {"batch_size": 7}, "batch_size=None"),
        (given("loader", kind="sampler"), {"validation": 0.2}, "a sampler of your own"),
        (given("loader", kind="sampler"), {"sampler": "balanced"}, "a sampler of its own"),
        (given("rows"), {"sampler": given("Backwards"), "validation": 0.2}, "sampler of your own"),
        (given("rows"), {"sampler": given("Backwards", skip=-1)}, "asks for row 40"),
        (given("rows"), {"sampler": given("Backwards", skip=40)}, "gives no rows"),
        (given("rows"), {"sampler": "balance"}, 'Write "balanced"'),
        (toy("numbers"), {"sampler": "balanced"}, "one class label"),
        (given("rows"), {"batch_size": 41, "drop_last": True}, "leaves no batch"),
        (given("rows"), {"batch_size": "every"}, 'valid integer or "all"'),
    ],
)
def test_what_contradicts_the_data_is_refused(dataset, train, message):
    with pytest.raises(gpurun.InputError, match=message):
        run(on(dataset, **train))
    assert not list(runs_dir().glob("*"))


def test_predict_warns_that_whole_batches_may_lie_another_way():
    for kind, warns in (("whole", True), ("batch_sampler", False)):
        result = run(on(given("loader", kind=kind)))
        assert ("time first" in cli("predict", result.id, "--values", "0,1,2,3").stderr) == warns
