"""The settings that a run gives its process, and takes back."""

import json
import os
import subprocess
import sys

import pytest
import torch

from gpurun_builtin.backends.machine import usable_cores
from support import built, experiment

OWNED_PROCESS = """
import json, sys
import torch
from gpurun.runtime.runtime import open_runtime
from gpurun.config.resolve import resolve
from gpurun.config.files import open_source
from gpurun.process.context import RunContext
from gpurun.components.registry import discover

host = RunContext(registry=discover(), runs_dir=None, owns_process=True)
document = {"model": "mlp", "dataset": "xor", "device": {"name": "cpu", "threads": 2}}
with open_runtime(resolve(open_source(document), host.registry), host):
    # Long enough to be shared among the threads.
    denormals = int((torch.full([2**20], 1e-30) * 1e-10).view(torch.int32).count_nonzero())
print(json.dumps([denormals, sys.float_info.min / 2]))
"""


@pytest.mark.slow
def test_denormals_are_flushed_on_every_thread_of_an_owned_process():
    during, afterwards = json.loads(subprocess.check_output([sys.executable, "-c", OWNED_PROCESS]))
    assert during == 0
    assert afterwards > 0


def test_denormals_are_left_alone_in_a_callers_process():
    with built(experiment()):
        assert sys.float_info.min / 2 > 0


def settings():
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def test_stages_nest_and_restore_after_an_error():
    before = settings()
    with built(experiment(device={"name": "cpu", "threads": 3})):
        assert torch.get_num_threads() == 3
        inner = experiment(deterministic=True, train={"engine": "eager"})
        with pytest.raises(KeyError), built(inner):
            assert settings() == (usable_cores(), True, False)
            raise KeyError
        assert settings() == (3, *before[1:])
    assert settings() == before


def test_a_callers_warn_only_mode_comes_back(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    with built(experiment(deterministic=True)):
        assert settings()[1:] == (True, False)
    assert settings()[1:] == (True, True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="asks GNU's OpenMP runtime")
@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, 2000), ({"GOMP_SPINCOUNT": "77"}, 77), ({"OMP_WAIT_POLICY": "passive"}, 0)],
)
def test_openmps_threads_spin_briefly_unless_the_user_has_chosen(own, spins):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("GOMP_", "KMP_"))}
    shown = subprocess.check_output(
        [sys.executable, "-c", "import gpurun; import torch"],
        env=environment | own | {"OMP_DISPLAY_ENV": "verbose"},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown
