import errno
import os
from contextlib import nullcontext

import pytest

from gpurun.contract.errors import RunError
from gpurun.store import saving


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_batch_syncs_every_file_before_it_renames_any_and_keeps_their_order(
    tmp_path, monkeypatch
):
    (tmp_path / "a").write_bytes(b"old")
    real, seen = os.fsync, []

    def watched(descriptor):
        real(descriptor)
        seen.append(((tmp_path / "a").read_bytes(), (tmp_path / "b").exists()))

    monkeypatch.setattr(os, "fsync", watched)
    with saving.batched():
        with saving.replacing(tmp_path / "a", keep_old_as=tmp_path / "previous") as partial:
            partial.write_bytes(b"new")
        saving.remove(tmp_path / "previous")
        saving.write_bytes(tmp_path / "b", b"first")
        saving.write_bytes(tmp_path / "b", b"second")
    assert seen == [(b"old", False)] * 2
    assert contents(tmp_path) == {"a": b"new", "b": b"second"}


def test_a_batch_that_cannot_sync_changes_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"), saving.batched():
        saving.write_bytes(tmp_path / "a", b"new")
        saving.write_bytes(tmp_path / "b", b"new")
    assert contents(tmp_path) == {"a": b"old"}


@pytest.mark.parametrize("refusals", [3, 99])
def test_a_rename_waits_briefly_for_a_reader_as_windows_needs(tmp_path, monkeypatch, refusals):
    real, pauses = os.replace, []

    def while_it_is_read(source, target):
        if len(pauses) < refusals and os.fspath(source).endswith(".partial"):
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", while_it_is_read)
    monkeypatch.setattr("time.sleep", pauses.append)
    with (
        pytest.raises(RunError, match="denied") if refusals == 99 else nullcontext(),
        saving.replacing(tmp_path / "a", keep_old_as=tmp_path / "previous") as partial,
    ):
        partial.write_bytes(b"new")
    assert contents(tmp_path) == {"previous": b"old"} | ({} if refusals == 99 else {"a": b"new"})
    assert sum(pauses) < 2


def test_a_failed_write_spares_the_rest_of_its_batch(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with saving.batched():
        saving.write_bytes(tmp_path / "a", b"new")
        saving.write_bytes(tmp_path / "b", b"new")
        with pytest.raises(RunError), saving.replacing(tmp_path / "a"):
            raise OSError(errno.EIO, "Input/output error")
    assert contents(tmp_path) == {"a": b"old", "b": b"new"}
