"""`train.cache`: the rows that are kept give the run that reading them anew gives."""

import pytest
import torch
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st

import gpurun
import toy_vision
from gpurun.data import indexed_batches
from gpurun.data.kinds.tensors import CachedSplit
from gpurun.training.loop import fit
from support import (
    TESTS,
    assert_resumes_exactly,
    assert_same_run,
    built,
    callback,
    experiment,
    given,
    resume,
    run,
    stopped_at,
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    toy_vision.write_files(folder := tmp_path_factory.mktemp("pictures"))
    return str(folder)


def vision(root, source="mnist", transform="normalized", **changes):
    name = f"{TESTS / 'toy_vision.py'}:rows"
    dataset = {"name": name, "root": root, "source": source, "transform": transform}
    return experiment(dataset=dataset, **changes)


def trained(document, **train):
    with built(document | {"train": document["train"] | train}) as training:
        is_cached = isinstance(training.batch_source.split, CachedSplit)
        metrics = list(fit(training))[-1].metrics
    return is_cached, training.learner.tensors(), metrics


def assert_as_if_read_anew(document, is_cached):
    found, wanted = trained(document), trained(document, cache=False, engine="eager")
    assert (found[0], wanted[0]) == (is_cached, False)
    torch.testing.assert_close(found[1], wanted[1], rtol=1e-8, atol=1e-10)
    assert found[2] == pytest.approx(wanted[2], rel=1e-8)


def keys(table):
    return st.sampled_from(list(table))


@pytest.mark.slow
@settings(max_examples=40)
@for_all(
    source=keys(toy_vision.STEADY_SOURCES),
    transform=keys(toy_vision.STEADY_TRANSFORMS),
    preprocess=st.sampled_from([{}, {"normalize": True}, {"flip": True, "crop": 1}]),
    train=st.sampled_from([{}, {"validation": 0.25}, {"sampler": "balanced"}, {"shuffle": False}]),
    seed=st.integers(0, 99),
)
def test_torchvisions_steady_rows_are_kept(root, source, transform, preprocess, train, seed):
    train = train | {"precision": "fp64"}
    document = vision(root, source, transform, preprocess=preprocess, train=train, seed=seed)
    assert_as_if_read_anew(document, is_cached=True)


@pytest.mark.slow
@settings(max_examples=30)
@for_all(
    st.tuples(keys(toy_vision.UNSTEADY_SOURCES), keys(toy_vision.STEADY_TRANSFORMS))
    | st.tuples(keys(toy_vision.STEADY_SOURCES), keys(toy_vision.UNSTEADY_TRANSFORMS))
)
def test_their_look_alikes_are_read_anew(root, kinds):
    assert_as_if_read_anew(vision(root, *kinds, train={"precision": "fp64"}), is_cached=False)


@pytest.mark.parametrize("source", ["mnist", "cifar", "subset"])
@pytest.mark.parametrize("transform", ["plain", "normalized", "v2"])
def test_an_array_gives_every_bit_of_every_row_even_for_one_epoch(root, source, transform):
    with built(vision(root, source, transform, train={"epochs": 1})) as training:
        split = training.batch_source.split
    rows = toy_vision.rows(root, source, transform)[0]
    wanted = torch.utils.data.default_collate([rows[n] for n in range(len(rows))])
    assert all(map(torch.equal, split.tensors, wanted))


def test_nothing_is_read_ahead_for_one_epoch_or_beside_a_users_callback(root):
    assert not trained(vision(root, "folders"), epochs=1)[0]
    assert not trained(vision(root, callbacks=[callback("HalvesTheRate")]))[0]


def test_a_sampler_of_the_users_may_swap_the_transform(root):
    dataset = {"name": f"{TESTS / 'toy_vision.py'}:sharpened", "root": root}
    assert_as_if_read_anew(experiment(dataset=dataset, train={"precision": "fp64"}), False)


def test_kept_rows_resume_exactly_and_the_cache_may_change_on_a_resume(root):
    document = vision(root, train={"engine": "eager"})
    whole = assert_resumes_exactly(document, [3, 5])
    assert_same_run(resume(stopped_at(document, 3), **{"train.cache": False}), whole)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("form", ["pairs", "dicts", "uneven", "objects"])
def test_any_dataset_is_read_once_when_asked(here, form, workers):
    def with_reads(epochs, cache):
        (log := here / "log").write_text("")
        train = {"epochs": epochs, "cache": cache, "workers": workers, "engine": "eager"}
        dataset = given("logged", log_path=str(log), form=form)
        return run(experiment(dataset=dataset, train=train)), len(log.read_text())

    (_, once), (kept, thrice), (anew, _) = (
        with_reads(1, True),
        with_reads(3, True),
        with_reads(3, False),
    )
    assert once == thrice
    assert kept.weights_sha256 == anew.weights_sha256


def test_keeping_one_draw_of_random_rows_gets_a_warning(here):
    def notes(dataset):
        return " ".join(run(experiment(dataset=dataset, train={"cache": True})).record["notes"])

    assert "The train Dataset draws at random" in notes(given("noisy"))
    assert "The train Dataset draws at random" in notes(given("OwnGenerator"))
    assert "at random" not in notes(given("Rows"))


def test_so_does_a_resume_that_stops_keeping_them(here):
    stopped = stopped_at(experiment(dataset=given("noisy"), train={"cache": True}), 3)
    notes = resume(stopped, **{"train.cache": False})["notes"]
    assert any("train.cache has changed" in note for note in notes)


ODD = """
import threading
import time
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

class Rows(Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        time.sleep(0.008 * bool(get_worker_info()))
        return torch.ones(4), index % 3

def slow():
    return DataLoader(Rows(), 4, num_workers=1, timeout=1.5)

def some_of(rows):
    return default_collate(rows[: 2 + torch.randint(3, ())])

def noisy_collate():
    return DataLoader(Rows(), 4, collate_fn=some_of)

class Batched(Rows):
    def __getitems__(self, indices):
        return torch.ones(len(indices), 4), torch.tensor(indices) % 3

MARK, LOCK = object(), threading.Lock()

class Referring(Rows):
    lock = None

    def __getitem__(self, index):
        return {"row": super().__getitem__(index), "of": (MARK, self, memoryview(b""), self.lock)}

def marked(rows):
    assert all(row["of"][0] is MARK for row in rows)
    return default_collate([row["row"] for row in rows])

def referring():
    (rows := Referring()).guard = LOCK
    return DataLoader(rows, 4, collate_fn=marked)

def locked():
    (rows := Referring()).lock = LOCK
    return DataLoader(rows, 4, collate_fn=marked)

def batched():
    return DataLoader(Batched(), 4, collate_fn=lambda batch: batch)
"""


@pytest.mark.slow
def test_odd_loaders_are_read_ahead_or_refused_by_name(here):
    def run_odd(name, cache):
        train = {"cache": cache, "steps": 2, "batch_size": 4}
        return run(experiment(dataset=f"odd.py:{name}", train=train))

    (here / "odd.py").write_text(ODD)
    assert run_odd("slow", False).status == "finished"
    assert "at random" not in " ".join(run_odd("noisy_collate", True).record["notes"])
    assert_as_if_read_anew(
        experiment(dataset="odd.py:noisy_collate", train={"batch_size": 4, "precision": "fp64"}),
        False,
    )
    with pytest.raises(gpurun.InputError, match="__getitems__ gives no list of rows"):
        run_odd("batched", True)
    assert run_odd("referring", True).status == "finished"
    with pytest.raises(gpurun.InputError, match="cache: a row holds a lock that cannot be copied"):
        run_odd("locked", True)
    with pytest.raises(
        gpurun.InputError, match=r'cache: should be true, false or "auto", not "yes"'
    ):
        run_odd("slow", "yes")


HUGE = """
import torch

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return torch.zeros(10**5), index % 3
"""


def test_what_cannot_be_kept_is_refused_by_name(here):
    (here / "huge.py").write_text(HUGE)
    with pytest.raises(
        gpurun.InputError, match=r"train.cache: the train rows would take 3725\.4 GiB"
    ):
        run(experiment(dataset="huge.py:Rows", train={"cache": True}))
    with pytest.raises(gpurun.InputError, match=r"train\.cache: it takes no stream"):
        run(experiment(dataset=given("Finite"), train={"cache": True}))


@pytest.mark.parametrize(("waited", "share"), [(0.25, None), (0.5, 0.5)])
def test_slow_loading_is_told_once_above_a_third_of_the_time(monkeypatch, waited, share):
    now, waiting, told = 0, indexed_batches._Waiting(), []
    monkeypatch.setattr(indexed_batches.time, "perf_counter", lambda: now)
    for now in range(10):
        told.append(waiting.share_once(now - waited, is_first=not now))
    assert [each for each in told if each] == [share] * bool(share)


def test_the_run_then_names_workers_and_cache(here, monkeypatch):
    monkeypatch.setattr(indexed_batches._Waiting, "share_once", lambda *_, is_first: is_first * 0.5)
    notes = run(experiment(dataset=given("Rows"), train={"epochs": 1})).record["notes"]
    (note,) = [note for note in notes if "takes 50% of the training time" in note]
    assert "train.workers = 2" in note and "train.cache = true" in note
