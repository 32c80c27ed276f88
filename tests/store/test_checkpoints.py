import errno
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpurun.contract import messages
from gpurun.contract.errors import RunError
from gpurun.store import checkpoints, saving, tensor_format
from gpurun.store.folder import RunFolder

KEYS = st.sampled_from(["a", "b", "a/b", "", "1", "$tensor", "$tuple", 1, 2.5, None, (1, "a")])
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.lists(st.integers(0, 9), max_size=3).map(torch.tensor)
)
STATES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def load(folder):
    """Fails on a warning, such as that the checkpoint before was used."""
    with messages.sent_to(lambda message: pytest.fail(message.text)):
        return checkpoints.load(folder)


@given(STATES)
def test_any_nested_state_comes_back_as_it_was(tmp_path, state):
    folder = RunFolder(tmp_path)
    checkpoints.save(folder, {"progress": {}, "own": state})
    assert repr(load(folder)["own"]) == repr(state)


def save_step(folder, step, size=1000):
    checkpoints.save(folder, {"progress": {"step": step}, "own": torch.full([size], step)})


def step_in(path):
    return checkpoints.read(path)["progress"]["step"]


@pytest.fixture
def trash(monkeypatch):
    """The size of each file that is deleted or renamed over, which Google Drive would keep."""
    sizes = []

    def watch(function, dropped):
        def watched(*paths, **options):
            if Path(paths[dropped]).exists():
                sizes.append(Path(paths[dropped]).stat().st_size)
            function(*paths, **options)

        monkeypatch.setattr(os, function.__name__, watched)

    watch(os.replace, dropped=1)
    watch(os.unlink, dropped=0)
    return sizes


@pytest.mark.windows
@pytest.mark.parametrize("is_batched", [False, True])
def test_checkpoints_take_turns_in_two_files_and_leave_nothing_in_a_trash(
    tmp_path, trash, is_batched
):
    folder = RunFolder(tmp_path)
    for step, size in enumerate([1000, 3000, 10, 0, 2000, 5]):
        with saving.batched(is_batched):
            save_step(folder, step, size)
        assert load(folder)["own"].tolist() == [step] * size
    assert step_in(tmp_path / checkpoints.PREVIOUS) == 4
    assert trash == []
    saving.remove(tmp_path / checkpoints.PREVIOUS)
    assert trash == [0]


@pytest.mark.windows
@pytest.mark.parametrize(("has_latest", "survivor"), [(True, 2), (False, 1)])
def test_a_failed_save_spares_the_newest_whole_checkpoint(
    tmp_path, monkeypatch, has_latest, survivor
):
    def full(tensor):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = RunFolder(tmp_path)
    save_step(folder, 1)
    save_step(folder, 2)
    if not has_latest:
        (tmp_path / checkpoints.LATEST).unlink()
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(tensor_format, "pieces", full)
        save_step(folder, 3)
    assert load(folder)["progress"]["step"] == survivor


@pytest.mark.windows
def test_a_backup_made_of_hard_links_is_not_written_over(tmp_path):
    folder = RunFolder(tmp_path)
    for step in range(4):
        save_step(folder, step)
        os.link(tmp_path / checkpoints.LATEST, tmp_path / f"backup-{step}")
    saving.remove(tmp_path / checkpoints.PREVIOUS)
    assert [step_in(tmp_path / f"backup-{step}") for step in range(4)] == [0, 1, 2, 3]


def test_a_reader_that_the_run_overtakes_gets_the_newest_checkpoint(tmp_path, monkeypatch):
    folder = RunFolder(tmp_path)
    save_step(folder, 1)
    steps_to_save = [2, 3]
    empty = torch.empty

    def while_the_run_goes_on(*arguments, **options):
        while steps_to_save:
            save_step(folder, steps_to_save.pop(0))
        return empty(*arguments, **options)

    monkeypatch.setattr(torch, "empty", while_the_run_goes_on)
    assert load(folder)["progress"]["step"] == 3
