import json
import sys

import pytest
import torch

from support import experiment, finish, runs_dir, spawn, wait_until, write

pytestmark = pytest.mark.gpu

CONTEXTS = """
import torch
from gpurun_builtin.backends.cuda.backend import CudaBackend
backend = CudaBackend()
devices = backend.devices()
assert all(backend.free_bytes(each) for each in devices if "MIG" not in each.name)
print([torch._C._cuda_hasPrimaryContext(index) for index in range(len(devices))].count(True))
"""


def test_reading_the_free_memory_makes_no_context():
    assert finish(spawn("-c", CONTEXTS, program=[sys.executable]))[0].strip() == "0"


def test_runs_take_a_card_each_and_one_more_shares(here):
    count = min(torch.cuda.device_count() + 1, 4)
    file = write(here, experiment(device="auto", train={"epochs": 10**6}))
    processes = [spawn("exp", file, "-q", "--id", f"run{number}") for number in range(count)]
    devices = []
    for number, process in enumerate(processes):
        record = runs_dir() / f"run{number}" / "run.json"
        wait_until(record.exists, process)
        devices.append(json.loads(record.read_text())["device"])
    assert {device["backend"] for device in devices} == {"cuda"}
    assert len({device["id"] for device in devices}) == min(count, torch.cuda.device_count())
