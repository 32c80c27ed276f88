import functools
import json
import os
import subprocess
import sys

import pytest
import torch

import gpurun
from gpurun_builtin.backends import machine
from gpurun_builtin.backends.cpu import CpuBackend

BACKEND = CpuBackend()
(CPU,) = BACKEND.devices()
BLOCK = 128 * 2**20

OWNED_PROCESS = f"""
import dataclasses, json, sys
import torch
import gpurun
from gpurun_builtin.backends.cpu import CpuBackend
from gpurun_builtin.backends.cuda.backend import CudaBackend

CudaBackend().devices()
backend = CpuBackend()
(cpu,) = backend.devices()
seen = {{}}
with backend.activate(cpu, gpurun.Activation(owns_process=True)):
    torch.ones({BLOCK}, dtype=torch.uint8)
    seen["freed"] = dataclasses.asdict(backend.memory(cpu))
for owned in (False, True):
    with backend.activate(cpu, gpurun.Activation(owns_process=owned)):
        seen[f"peak, owned={{owned}}"] = backend.memory(cpu).peak_bytes
seen["slow imports"] = sorted({{"torch._dynamo", "torchvision"}} & set(sys.modules))
print(json.dumps(seen))
"""

LSTM_IN_BF16 = """
import torch
import gpurun
from gpurun_builtin.backends.cpu import CpuBackend

torch.manual_seed(0)
lstm = torch.nn.LSTM(4, 8)
inputs = torch.randn(3, 2, 4)
wanted, _ = lstm(inputs)
backend = CpuBackend()
with backend.activate(backend.devices()[0], gpurun.Activation(precision="bf16")):
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = lstm(inputs)
    found.sum().backward()
torch.testing.assert_close(found.float(), wanted, rtol=0, atol=0.02)
assert torch.backends.mkldnn.enabled
"""


@pytest.fixture(scope="module")
def seen():
    return json.loads(subprocess.check_output([sys.executable, "-c", OWNED_PROCESS]))


@pytest.mark.slow
def test_the_peak_is_not_the_current_memory(seen):
    assert seen["freed"]["peak_bytes"] - seen["freed"]["allocated_bytes"] > BLOCK / 2
    assert seen["freed"]["free_bytes"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_the_peak_is_reset_only_in_an_owned_process(seen):
    lowered = seen["freed"]["peak_bytes"] - BLOCK / 2
    assert seen["peak, owned=True"] < lowered < seen["peak, owned=False"]


def test_an_ordinary_run_makes_no_slow_import(seen):
    assert seen["slow imports"] == []


def test_the_device_is_named_after_the_processor():
    assert (CPU.id, CPU.available) == ("cpu", True)
    assert CPU.name == machine.processor_name() != ""


def test_a_run_without_a_thread_count_takes_the_usable_cores(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(7)
    with BACKEND.activate(CPU, gpurun.Activation()):
        assert torch.get_num_threads() == machine.usable_cores()


@pytest.mark.slow
def test_an_lstm_runs_in_bf16_on_a_processor_without_it():
    older_processor = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", LSTM_IN_BF16], env=older_processor, check=True)
