"""IterableDatasets: their ends, and their place in a checkpoint."""

import pytest

import gpurun
import toy_data
from support import (
    assert_resumes_exactly,
    built,
    cli_json,
    experiment,
    given,
    history,
    resume,
    run,
    stopped_at,
    write,
)


def on(train_stream, validation="Finite", **train):
    dataset = given("streams", train=train_stream, validation=validation)
    return experiment(model=given("linear"), dataset=dataset, train=train)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["Finite", "Filtered", "Shuffling", "Counting", "Positioned", "Reshuffling"]
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_stopped_at_any_step_a_finite_stream_ends_the_same(kind, accumulate):
    document = on(kind, epochs=3, batch_size=10, accumulate=accumulate)
    document["scheduler"] = {"name": "step", "gamma": 0.5}
    result = assert_resumes_exactly(document)
    lines = [(line["epoch"], line["metrics"]["lr"]) for line in history(result.path)]
    assert lines == [(1, 0.01), (2, 0.005), (3, 0.0025)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_endless_stream_goes_by_steps_and_is_scored_on_the_same_rows(workers):
    train = {"steps": 6, "evaluate_every_steps": 2, "evaluate_batches": 3, "workers": workers}
    result = assert_resumes_exactly(document := on("Endless", "Endless", **train), (1, 4))
    assert (result.epochs, result.record["data"]["rows"]) == (0, {})
    assert run(document, seed=1).metrics != result.metrics
    still = run(document, **{"optimizer.lr": 0})
    assert len({line["metrics"]["validation_loss"] for line in history(still.path)}) == 1


@pytest.mark.parametrize("kind", ["Shuffling", "Positioned", "Once"])
def test_the_checks_before_training_take_no_row_from_it(kind):
    wanted = [round(float(inputs[0]) * 64) for inputs, _ in getattr(toy_data, kind)()]
    with built(on(kind, batch_size=40)) as training:
        assert toy_data.numbers_in(training.batch_source.batches(0)[0].data) == wanted


def test_a_state_dict_spares_the_reading_and_one_that_is_behind_does_no_harm(tmp_path):
    log = tmp_path / "reads"
    dataset = given("Positioned", log_path=str(log))
    folder = stopped_at(experiment(dataset=dataset, train={"epochs": 30}), 88)
    log.unlink()
    assert resume(folder)["steps"] == 90
    assert len(log.read_text()) < 200
    late = experiment(dataset=given("Positioned", late=True))
    assert_resumes_exactly(late)


def test_a_validation_stream_with_a_position_starts_again_for_each_scoring():
    document = on("Finite", "Positioned", epochs=3, evaluate_batches=1) | {"optimizer": {"lr": 0}}
    result = assert_resumes_exactly(document, [4])
    assert len({line["metrics"]["validation_loss"] for line in history(result.path)}) == 1


def test_a_stream_that_cannot_be_found_again_says_so():
    record = resume(stopped_at(on("Unseeded", steps=6), 3))
    assert record["steps"] == 6
    assert any("does not go on with the rows" in note for note in record["notes"])


def test_only_scoring_reads_a_long_stream_to_its_end():
    first = run(experiment(dataset=given("Rows", count=1500)))
    scored = [
        run(experiment(dataset=given(kind, count=1500), start_from=first.id, train={"epochs": 0}))
        for kind in ("Finite", "Rows")
    ]
    assert scored[0].metrics == pytest.approx(scored[1].metrics)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (on("Endless"), "train stream has not ended.*train.steps"),
        (on("Finite", "Endless"), "validation stream has not ended.*evaluate_batches"),
        (on("Endless", steps=3) | {"scheduler": "step"}, "scheduler.every_steps"),
        (on("Finite", shuffle=True), "has its own order"),
        (on("Finite", sampler="balanced"), "has its own order"),
        (on("Finite", workers=2), "gives the stream's same rows"),
        (on("Once"), "must begin again"),
        (experiment(dataset=given("Finite"), train={"validation": 0.2}), "a validation split"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(monkeypatch, document, message):
    monkeypatch.setattr("gpurun.data.stream_preview._MOST_ROWS", 2000)
    with pytest.raises(gpurun.InputError, match=message):
        run(document)


@pytest.mark.slow
def test_a_sweep_and_a_bench_take_a_stream(here):
    file = write(here, experiment(dataset=given("Endless"), train={"steps": 20}))
    record = cli_json("sweep", file, "--vary", "optimizer.lr=0.1,0.0001", "--seeds", 2)
    assert record["metric"] == "train_loss"
    assert {trial["status"] for trial in record["trials"]} == {"finished"}
    (cell,) = cli_json("bench", file, "--contenders", "device.name=cpu")["cells"]
    assert (cell["steps"], cell["rows"], cell["error"]) == (20, 320, None)


def test_a_stream_that_counts_its_passes_has_not_counted_the_checks():
    assert run(on("Growing", epochs=3, batch_size=40)).steps == 1 + 2 + 3


def test_another_number_of_workers_is_another_run():
    first = run(on("Sharded", workers=2))
    notes = resume(first.path, **{"train.epochs": 3, "train.workers": 0})["notes"]
    assert any("workers 0 in place of 2" in note for note in notes)


def test_every_split_is_of_the_same_call_so_that_none_shares_rows():
    with built(experiment(dataset=given("parted_at_random"), train={"batch_size": 30})) as training:
        trained = toy_data.numbers_in(training.batch_source.batches(0)[0].data)
        tested = toy_data.numbers_in(training.splits["test"].take(training.splits["test"].rows))
    assert sorted(trained + tested) == list(range(40))


@pytest.mark.parametrize(
    ("kind", "batches", "warns"),
    [("Cursor", 1, True), ("Cursor", None, False), ("Unseeded", 1, True), ("Endless", 1, False)],
)
def test_a_validation_stream_that_does_not_begin_anew_gets_a_warning(kind, batches, warns):
    with built(on("Finite", kind, **{"evaluate_batches": batches} if batches else {})) as training:
        assert (
            any("begins with other rows" in each for each in training.inbox.texts("warning"))
            == warns
        )


@pytest.mark.parametrize(("name", "warns"), [("READY_MADE", True), ("Wandering", False)])
def test_a_ready_made_stream_that_the_checks_have_moved_gets_a_warning(name, warns):
    with built(experiment(dataset=f"toy_data:{name}", train={"steps": 2})) as training:
        assert (
            any("checks have read the start" in each for each in training.inbox.texts("warning"))
            == warns
        )
