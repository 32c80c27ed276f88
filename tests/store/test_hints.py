"""The commands in hints can be pasted into a shell, or into Python."""

import json
from types import SimpleNamespace

import pytest

from gpurun.contract import spelling
from gpurun.process.workers import Worker
from gpurun.store import hints
from gpurun.store.folder import RunFolder
from gpurun.store.records import SweepRecord
from support import TESTS, runs_dir


@pytest.mark.windows
@pytest.mark.parametrize(
    ("system", "path", "pasted"),
    [
        ("nt", r"D:\course\runs\1a-xor", r"D:\course\runs\1a-xor"),
        ("nt", r"D:\実験\1a-xor", r"D:\実験\1a-xor"),
        ("nt", r"\\server\my runs\1a-xor", r'"\\server\my runs\1a-xor"'),
        ("nt", r"C:\Users\O'Brien\1a-xor", '"C:\\Users\\O\'Brien\\1a-xor"'),
        ("nt", r"D:\R&D\#2\1a-xor", r'"D:\R&D\#2\1a-xor"'),
        ("nt", r"D:\with --full data\1a-xor", r'"D:\with --full data\1a-xor"'),
        ("posix", r"/a\b/it's here", "'/a\\b/it'\"'\"'s here'"),
    ],
)
def test_a_path_is_whole_for_the_shell_and_for_python(monkeypatch, system, path, pasted):
    monkeypatch.setattr(hints, "os", SimpleNamespace(name=system))
    assert hints.command("show", path) == f"gpurun show {pasted}"
    with spelling.for_python():
        assert hints.command("show", path) == f"gpurun.show({json.dumps(path, ensure_ascii=False)})"


def test_resuming_a_run_from_python_names_its_live_objects():
    record = RunFolder(TESTS / "fixtures" / "format-1" / "finished").record()
    record.path = str(runs_dir() / record.id)
    record.experiment["model"] = {"name": "<live>:Net"}
    record.ranks = 2
    assert hints.resume_command(record) == "torchrun --nproc-per-node 2 -m gpurun resume finished"
    with spelling.for_python():
        assert hints.resume_command(record) == 'gpurun.resume("finished", model=...)'


def test_resuming_a_sweep_from_python_names_the_live_objects_that_its_trials_use():
    document = {"dataset": "<live>:data", "model": "<live>:Net", "train": {"loss": "<live>:old"}}
    source = {"document": document, "overrides": [{"key": "train.loss", "value": "mse"}]}
    plan = {"source": source, "space": {"model": ["mlp"], "train.metrics": [["<live>:score"]]}}
    record = SweepRecord.model_construct(id="1a-x", path=str(runs_dir() / "1a-x"), plan=plan)
    assert hints.resume_command(record, retry_failed=True) == "gpurun resume 1a-x --retry-failed"
    with spelling.for_python():
        call = hints.resume_command(record, retry_failed=True)
    assert call == 'gpurun.resume("1a-x", dataset=..., metrics=..., retry_failed=True)'


def test_a_worker_spells_each_call_as_its_parent_does():
    worker = Worker()
    try:
        with spelling.for_python():
            assert worker.call(spelling.option, "seeds", 5) == "seeds=5"
        assert worker.call(spelling.option, "seeds", 5) == "--seeds 5"
    finally:
        Worker.stop([worker])
