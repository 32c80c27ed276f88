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
from real_data import skip_or_fail
from support import XOR, experiment, run, toy


def test_the_public_names_are_pinned():
    assert " ".join(gpurun.__all__) == (
        "Activation Backend Callback Component Context Data DataInfo Device Error Executor "
        "Finding Fold InputError Interrupted Memory Options Outcome Resize Result Rows Run "
        "RunError Slot Table Tracker Worker hold_out hookimpl load read_table require run suggest"
    )
    for name in gpurun.__all__:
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


def test_two_runs_in_a_real_notebook_kernel():
    try:
        import ipykernel  # noqa: F401
        from jupyter_client.manager import start_new_kernel
    except ImportError:
        skip_or_fail("ipykernel is not installed")
    cells = [
        "import gpurun, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.a, self.b = torch.nn.Linear(2, 32), torch.nn.Linear(32, 1)\n"
        "    def forward(self, x):\n"
        "        return self.b(torch.relu(self.a(x)))",
        f"train = lambda: gpurun.run({str(XOR)!r}, {{'model': '__main__:Net', 'device': 'cpu'}})",
        "first = train()",
        "second = train()",
        "assert first.weights_sha256 == second.weights_sha256 and first.id != second.id",
        "assert (first.engine, first.metrics['test_accuracy']) == ('dense', 1)",
        "assert type(gpurun.load(second.id)) is Net",
    ]
    manager, client = start_new_kernel(kernel_name="python3")
    try:
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120, output_hook=lambda message: None)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
