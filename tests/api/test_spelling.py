"""A Python caller is shown keywords and calls, where a command's user is shown flags."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import gpurun
from gpurun.store import hints
from support import cli, experiment, run, toy, write


@pytest.fixture(scope="module")
def failed_sweep(tmp_path_factory):
    """Has two settings with a result and one that failed, each with a single seed."""
    document = experiment(model=toy("Fragile"), train={"validation": 0.2})
    vary = {"model.fault": ["none", "harmless", "raise"]}
    return gpurun.sweep(document, vary=vary, runs_dir=tmp_path_factory.mktemp("runs"), quiet=True)


@pytest.mark.slow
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
def test_a_path_in_a_hint_is_whole_for_the_shell_and_for_python(
    failed_sweep, monkeypatch, system, path, pasted
):
    monkeypatch.setattr(hints, "os", SimpleNamespace(name=system))
    assert hints.for_the_shell(path) == pasted
    moved = replace(failed_sweep, record={**failed_sweep.record, "path": path})
    literal = json.dumps(path, ensure_ascii=False)
    assert f"\n  gpurun.resume({literal}, retry_failed=True)\n" in repr(moved)


def test_a_study_names_keywords_wherever_it_is_shown(failed_sweep):
    assert failed_sweep.verdict.endswith("Start a sweep with seeds=5.")
    for shown in (repr(failed_sweep), failed_sweep._repr_html_()):
        assert "Start a sweep with seeds=5." in shown
        assert "retry_failed=True)" in shown
        assert "gpurun.show(" in shown
    assert "--retry-failed" in cli("show", failed_sweep.path).stdout


def test_a_resumed_sweep_names_the_keyword_that_retries(failed_sweep, capsys):
    gpurun.resume(failed_sweep)
    assert "Failed trials run again only with retry_failed=True." in capsys.readouterr().err


def test_resuming_a_run_names_keywords(capsys):
    result = run(experiment())
    gpurun.resume(result)
    assert 'overrides={"train.epochs": N}, if higher' in capsys.readouterr().err
    with pytest.raises(gpurun.InputError, match=r"^jobs= is for sweeps"):
        gpurun.resume(result, jobs=2)
    with pytest.raises(gpurun.InputError, match=r"^retry_failed=True is for sweeps"):
        gpurun.resume(result, retry_failed=True)


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda: gpurun.show("last"), "gpurun.run makes one"),
        (lambda: gpurun.sweep(experiment(), trials=2), "give vary= or keys"),
        (lambda: gpurun.sweep(experiment(train={"folds": 3})), "give folds=K or"),
        (
            lambda: gpurun.sweep(experiment(), vary={"optimizer.lr": {"low": 0.1, "high": 1}}),
            "give trials=N, or",
        ),
        (
            lambda: gpurun.bench(experiment(), vary={"train.epochs": [1, 1]}),
            "vary= lists a value twice",
        ),
    ],
)
def test_a_refusal_names_keywords(call, wanted):
    with pytest.raises(gpurun.InputError, match=wanted):
        call()


@pytest.mark.parametrize("name", ["a--keep", "ray start --address a:1 --num-cpus 0", "--seeds 3"])
def test_the_callers_own_words_are_left_alone(name):
    result = run(experiment())
    with pytest.raises(gpurun.InputError) as raised:
        result.predict([[1, 2, 3, 4]], keep=name)
    assert str(raised.value).startswith(f"keep: the input has no column {name!r}")
    typed = cli("predict", "last", "--values", "1,2,3,4", f"--keep={name}", status=2)
    assert f"--keep: the input has no column {name!r}" in typed.stderr


def test_a_list_of_cells_is_not_called_by_its_flag():
    with pytest.raises(gpurun.InputError, match=r"^a row of values "):
        run(experiment(dataset="xor")).predict([[1, 2, 3]])
    with pytest.raises(gpurun.InputError, match=r"or give numbers with a row of values\.$"):
        run(experiment()).predict("rows.csv")


@pytest.mark.slow
def test_a_command_names_flags_after_a_python_call_has_failed(here):
    with pytest.raises(gpurun.InputError, match="Give seeds=N"):
        gpurun.sweep(experiment(), vary={"seed": [1, 2]})
    typed = cli("sweep", write(here, experiment()), "--vary", "seed=1,2", status=2)
    assert "Give --seeds N" in typed.stderr
