import json
import subprocess
import sys

import pytest
import torch

import gpurun
from gpurun_builtin.backends import host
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
with backend.activate(cpu, gpurun.Activation(owns_process=True, threads=2)):
    # Long enough to be shared among the threads.
    seen["denormals"] = int((torch.full([2**20], 1e-30) * 1e-10).view(torch.int32).count_nonzero())
    torch.ones({BLOCK}, dtype=torch.uint8)
    seen["freed"] = dataclasses.asdict(backend.memory(cpu))
seen["denormal afterwards"] = sys.float_info.min / 2
for owned in (False, True):
    with backend.activate(cpu, gpurun.Activation(owns_process=owned)):
        seen[f"peak, owned={{owned}}"] = backend.memory(cpu).peak_bytes
seen["slow imports"] = sorted({{"torch._dynamo", "torchvision"}} & set(sys.modules))
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen():
    return json.loads(subprocess.check_output([sys.executable, "-c", OWNED_PROCESS]))


def test_denormals_are_flushed_on_every_thread_of_an_owned_process(seen):
    assert seen["denormals"] == 0
    assert seen["denormal afterwards"] > 0


def test_denormals_are_left_alone_in_a_callers_process():
    with BACKEND.activate(CPU, gpurun.Activation()):
        assert sys.float_info.min / 2 > 0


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
    assert CPU.name == host.processor_name() != ""


def settings():
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def test_activations_nest_and_restore_after_an_error():
    before = settings()
    with BACKEND.activate(CPU, gpurun.Activation(threads=3)):
        assert torch.get_num_threads() == 3
        with pytest.raises(KeyError), BACKEND.activate(CPU, gpurun.Activation(deterministic=True)):
            assert settings() == (host.usable_cores(), True, False)
            raise KeyError
        assert settings() == (3, *before[1:])
    assert settings() == before


def test_a_callers_warn_only_mode_comes_back(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    with BACKEND.activate(CPU, gpurun.Activation(deterministic=True)):
        assert settings()[1:] == (True, False)
    assert settings()[1:] == (True, True)
