import dataclasses
import inspect
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch

import gpurun
from support import experiment, run, toy


def test_the_public_names_are_pinned():
    assert " ".join(gpurun.__all__) == (
        "Activation Backend Callback Component Context Data DataInfo Device Error Executor "
        "Finding Fold InputError Interrupted Memory Options Outcome Resize Result Rows Run "
        "RunError Slot Study Table Tracker Worker bench compare decode_text export hold_out "
        "hookimpl load predict read_table report require resume rm run runs show suggest sweep "
        "table tag watch"
    )
    for name in gpurun.__all__:
        assert getattr(gpurun, name).__doc__ or name == "hookimpl"
        if not dataclasses.is_dataclass(getattr(gpurun, name)):
            continue
        parameters = inspect.signature(getattr(gpurun, name)).parameters.values()
        assert {parameter.kind for parameter in parameters} == {inspect.Parameter.KEYWORD_ONLY}


def callers_settings():
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        sys.float_info.min / 2,
        signal.getsignal(signal.SIGINT),
    )


def test_the_callers_settings_neither_change_nor_matter():
    document = experiment(deterministic=True, device={"name": "cpu", "threads": 2})
    usual = run(document).weights_sha256
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = callers_settings()
            result = run(document)
            gpurun.load(result)
            with pytest.raises(gpurun.RunError):
                run(document | {"model": toy("Fragile", fault="raise")})
            assert callers_settings() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.weights_sha256 == usual


def test_it_runs_outside_the_main_thread():
    results = []
    (thread := threading.Thread(target=lambda: results.append(run(experiment())))).start()
    thread.join()
    assert results[0].status == "finished"
