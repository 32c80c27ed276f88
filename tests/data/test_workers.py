"""Real worker processes: they change no result, fail clearly, and leave nothing behind."""

import multiprocessing
import os
import signal
import socket
from multiprocessing import resource_sharer

import psutil
import pytest
import torch

import gpurun
import toy_data
from gpurun.contract import messages
from gpurun.data import loader_workers
from gpurun.store import checkpoints
from gpurun.store.folder import RunFolder
from support import (
    assert_same_run,
    built,
    cli_json,
    experiment,
    finish,
    given,
    logged_steps,
    posix_only,
    resume,
    run,
    runs_dir,
    started,
    stopped_at,
    wait_until,
    wait_until_gone,
    write,
)

pytestmark = posix_only


def workers_of(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if child.name() == "pt_data_worker"]


def noisy(workers, **train):
    train = {"epochs": 3, "workers": workers, "validation": 0.2, **train}
    return experiment(model=given("linear"), dataset=given("noisy"), train=train)


@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_run_and_may_change_on_a_resume():
    whole = run(noisy(0))
    for workers in (1, 3):
        assert_same_run(run(noisy(workers)).record, whole)
    for step in (1, 2, 3):
        assert_same_run(resume(stopped_at(noisy(2), step), **{"train.workers": step - 1}), whole)
    assert not workers_of()


def test_no_two_batches_get_the_same_draws():
    with built(noisy(2, shuffle=False, batch_size=8, validation=0)) as training:
        inputs = [training.batch_source.batches(step)[0].data[0] for step in range(10)]
    noise = torch.cat(inputs) - toy_data.rows()[0].repeat(2, 1)
    assert len(noise[:, 1].round(decimals=5).unique()) > 75


def test_workers_do_not_share_the_offset_of_an_open_file(tmp_path):
    (file := tmp_path / "rows").write_bytes(toy_data.rows()[0].numpy().tobytes())
    document = experiment(dataset=given("FromFile", path=str(file)))
    assert run(document, **{"train.workers": 3}).weights_sha256 == run(document).weights_sha256


def test_a_stream_whose_batches_are_pinned_goes_on_after_its_first_pass(monkeypatch):
    """As on a card, with torch's real pinning thread."""
    document = experiment(dataset=given("Sharded"), train={"workers": 2})
    unpinned = run(document)
    pinned = []
    usual = loader_workers.workers_for
    monkeypatch.setattr(
        loader_workers, "workers_for", lambda *given: usual(*given[:3], True, given[4])
    )
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda own, *_: pinned.append(own) or own)
    assert_same_run(run(document).record, unpinned)
    assert pinned and not workers_of()


def test_a_dataset_with_its_own_generator_gets_a_warning():
    notes = run(experiment(dataset=given("OwnGenerator"), train={"workers": 2})).record["notes"]
    assert any("repeat its draws" in note for note in notes)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill", "data worker has died: its process was killed by signal 9"),
        ("hang", "no batch for 2 s"),
        ("raise", r"(?s)the row is broken.*toy_data.py\", line"),
    ],
)
def test_a_workers_fault_is_a_clear_error_and_the_run_is_saved(tmp_path, fault, message):
    (flag := tmp_path / "flag").touch()
    train = {"epochs": 9, "workers": 2, "worker_timeout_seconds": 2 if fault == "hang" else 60}
    document = experiment(dataset=given("Faulty", fault=fault, flag_path=str(flag)), train=train)
    with pytest.raises(gpurun.RunError, match=message) as raised:
        run(document)
    assert "The run is saved" in str(raised.value) and not workers_of()
    flag.unlink()
    (folder,) = runs_dir().glob("*-toy")
    assert_same_run(resume(folder), run(document))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(tmp_path, number):
    document = noisy(2, epochs=10**6, checkpoint_every_seconds=0)
    process, folder = started("exp", write(tmp_path, document), "--quiet")
    wait_until(lambda: logged_steps(folder) > 1, process)
    workers = workers_of(process.pid)
    assert len(workers) == 6
    # A terminal signals the whole group; a lack of memory kills only one.
    (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
    errors = finish(process, -number if number == signal.SIGKILL else 128 + number)[1]
    assert "Traceback" not in errors
    epochs = {"train.epochs": cli_json("show", folder)["epochs"] + 2}
    assert resume(folder, **epochs)["weights_sha256"] == run(document, **epochs).weights_sha256
    wait_until_gone(workers)


@pytest.mark.parametrize(("noise", "differs"), [(0.1, True), (0.0, False)])
def test_an_older_checkpoint_says_when_its_draws_now_differ(noise, differs):
    folder = RunFolder(stopped_at(experiment(dataset=given("Rows", noise=noise)), 2))
    with messages.sent_to(pytest.fail):
        state = checkpoints.load(folder)
    del state["conditions"]["seeds_each_batch"]
    checkpoints.save(folder, state)
    assert any("draws now differ" in note for note in resume(folder.path)["notes"]) == differs


def test_each_loader_has_its_own_workers_unless_overruled_and_they_may_write(tmp_path):
    dataset = given("read_only_by_test_workers", path=str(marks := tmp_path / "marks"))
    document = experiment(dataset=dataset, train={"batch_size": 8})
    run(document)
    assert b"w" in marks.read_bytes()
    run(document, **{"train.workers": 0})
    assert marks.read_bytes() == 40 * b"-"


def test_a_loader_with_its_own_iter_is_not_read_once_by_each_worker():
    document = experiment(dataset=given("loader", kind="subclass", shuffle=True))
    result = run(document | {"train": {"epochs": 1, "workers": 2}})
    assert result.steps == 6 and any("is not used" in note for note in result.record["notes"])


def test_ctrl_c_while_a_worker_hangs_saves_the_run(tmp_path):
    (flag := tmp_path / "flag").touch()
    train = {"epochs": 9, "workers": 1, "log_every_steps": 1}
    document = experiment(dataset=given("Faulty", fault="hang", flag_path=str(flag)), train=train)
    process, folder = started("exp", write(tmp_path, document), "--quiet")
    wait_until(lambda: logged_steps(folder) == 3, process)
    os.killpg(process.pid, signal.SIGINT)
    assert "saved at step 3" in finish(process, 130)[1]
    flag.unlink()
    assert_same_run(resume(folder), run(document))


def hang_up_midway():
    loader_workers._set_up([], 0)
    handle = resource_sharer.DupFd(0)
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(handle._id[0])
    # The server answers in turn, so it has met the broken connection by now.
    handle.detach()


def test_a_worker_is_silent_when_its_reader_dies_while_it_takes_a_batch(capfd):
    worker = multiprocessing.get_context("fork").Process(target=hang_up_midway)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert "Traceback" not in capfd.readouterr().err
