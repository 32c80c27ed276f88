"""The parts of the cuda backend that need no card."""

import gc
import os
import sys
import weakref
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pynvml
import pytest
import torch

import gpurun
from gpurun_builtin.backends.cuda import graphs, memory
from gpurun_builtin.backends.cuda.backend import CudaBackend
from gpurun_builtin.backends.cuda.facts import Card, count_cards_on_bus, gather
from gpurun_builtin.backends.cuda.settings import cuda_settings
from support import finish, spawn

cudnn = torch.backends.cudnn
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")


def tf32_switches():
    return [s.fp32_precision for s in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]


@pytest.mark.parametrize("precision", CudaBackend.precisions)
def test_tf32_is_on_only_when_asked_for(precision):
    before = tf32_switches()
    with cuda_settings(gpurun.Activation(precision=precision)):
        assert tf32_switches() == ["tf32" if precision == "tf32" else "ieee"] * 3
    assert tf32_switches() == before
    # The older switches raise when they are left at odds with the newer.
    assert (cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, False)


def legacy_switches():
    matmul = torch.backends.cuda.matmul
    return [matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision()]


@pytest.mark.parametrize("precision", CudaBackend.precisions)
def test_the_legacy_switches_agree_since_the_compiler_reads_them(precision):
    wanted = [False, False, "highest"]
    if precision == "tf32":
        wanted = [True, True, "high"]
    with cuda_settings(gpurun.Activation(precision=precision)):
        assert legacy_switches() == wanted
        # Inductor's convolutions read this one.
        assert cudnn.fp32_precision == cudnn.conv.fp32_precision
        with cudnn.flags(enabled=False):
            pass
        assert legacy_switches() == wanted


AROUND_A_RUN = """
import sys
import warnings

import torch
from torch import backends

import gpurun
from gpurun_builtin.backends.cuda.settings import cuda_settings

LEGACY = {"fp32": [False, False, "highest"], "tf32": [True, True, "high"]}

def read(name):
    try:
        return eval(name)
    except RuntimeError:
        return "raises"

def legacy():
    names = ["backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"]
    return [read(name) for name in [*names, "torch.get_float32_matmul_precision()"]]

def switches():
    owners = ["", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn.matmul"]
    return legacy() + [read(f"backends{owner}.fp32_precision") for owner in owners]

with warnings.catch_warnings(action="error"), cuda_settings(gpurun.Activation()):
    pass
for choice in sys.argv[1:]:
    exec(choice)
    before = switches()
    for precision, wanted in LEGACY.items():
        with cuda_settings(gpurun.Activation(precision=precision)):
            assert legacy() == wanted, (choice, legacy())
        assert switches() == before, (choice, before, switches())
"""


@pytest.mark.slow
def test_a_callers_own_tf32_choices_come_back_whichever_switches_made_them():
    """In a process of its own, where each choice adds to the last."""
    choices = [
        "backends.fp32_precision = 'tf32'",
        "backends.fp32_precision = 'none'; assert backends.cuda.matmul.fp32_precision == 'none'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32 = False",
        "backends.cudnn.allow_tf32 = False",
        "backends.cudnn.fp32_precision = 'tf32'",
    ]
    finish(spawn(*choices, program=[sys.executable, "-c", AROUND_A_RUN]))


@pytest.mark.parametrize("precision", CudaBackend.precisions)
def test_dynamo_traces_once_and_its_guards_hold(precision):
    layer = torch.nn.Linear(4, 4)
    rows = torch.ones(2, 4)
    traced = []

    def note(graph, inputs):
        traced.append(graph)
        return graph.forward

    def twice(rows):
        return layer(layer(rows).relu()).relu()

    torch.compiler.reset()
    with cuda_settings(gpurun.Activation(precision=precision)):
        before = tf32_switches() + legacy_switches()
        compiled = torch.compile(twice, backend=note, fullgraph=True, dynamic=False)
        for _ in range(3):
            assert torch.equal(compiled(rows), twice(rows))
        assert tf32_switches() + legacy_switches() == before
    assert len(traced) == 1


@pytest.mark.parametrize("workspace", [None, ":16:8"])
def test_deterministic_mode_is_set_and_restored(monkeypatch, workspace):
    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if workspace:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", workspace)
    with cuda_settings(gpurun.Activation(deterministic=True)):
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == (workspace or ":4096:8")
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == workspace


@without_cuda
def test_no_gpu_is_assumed():
    (device,) = CudaBackend().devices()
    assert (device.id, device.available) == ("cuda", False)
    assert device.reason


@without_cuda
def test_activating_a_missing_card_names_the_cause_and_restores_the_settings():
    backend, before = CudaBackend(), (tf32_switches(), torch.get_num_threads())
    device = gpurun.Device(id="cuda:0", name="gone")
    with (
        pytest.raises(gpurun.InputError) as caught,
        backend.activate(device, gpurun.Activation(threads=3)),
    ):
        pass
    assert backend.devices()[0].reason in str(caught.value)
    assert (tf32_switches(), torch.get_num_threads()) == before


@pytest.mark.parametrize("available", [True, False])
def test_is_available_is_called_and_not_just_named(monkeypatch, available):
    card = SimpleNamespace(name="T4", major=7, minor=5, uuid="aa")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert [device.available for device in CudaBackend().devices()] == [available]


def test_the_peak_and_the_free_memory_count_a_graphs_pool_while_it_lives(monkeypatch):
    card = SimpleNamespace(allocated=0, reserved=0, peak=0)

    def hold(size):
        card.allocated += size
        card.peak, card.reserved = (max(n, card.allocated) for n in (card.peak, card.reserved))

    for name, answer in {
        "current_device": lambda: 0,
        "memory_allocated": lambda index: card.allocated,
        "memory_reserved": lambda index: card.reserved,
        "max_memory_allocated": lambda index: card.peak,
        "mem_get_info": lambda index: (1000 - card.reserved, 1000),
        "reset_peak_memory_stats": lambda index: setattr(card, "peak", card.allocated),
        "empty_cache": lambda: setattr(card, "reserved", card.allocated),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    memory.reset_peak(0)
    hold(10)
    with memory.counting_pool_of(graph := torch.nn.Identity()):
        hold(300), hold(-300)
    assert memory.measure(0) == gpurun.Memory(allocated_bytes=10, peak_bytes=310, free_bytes=690)
    hold(200), hold(-200)
    del graph
    hold(400), hold(-400)
    assert memory.measure(0) == gpurun.Memory(allocated_bytes=10, peak_bytes=510, free_bytes=990)


def test_a_failed_capture_lets_go_of_its_tensors_without_a_collection(monkeypatch, request):
    for name in ("_on_side_stream", "counting_pool_of", "_leave_capture_mode"):
        monkeypatch.setattr(graphs, name, lambda *arguments: nullcontext())
    for name in ("CUDAGraph", "graph_pool_handle", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments, **options: nullcontext())
    alive = weakref.WeakValueDictionary()

    def step():
        alive["activation"] = activation = torch.ones(1)
        raise torch.OutOfMemoryError(f"no room beside {activation.shape}")

    request.addfinalizer(gc.enable)
    gc.disable()
    with suppress(torch.OutOfMemoryError):
        graphs.capture(step)
    assert not alive


def refuse(code):
    def query(*arguments):
        raise pynvml.NVMLError(code)

    return query


@pytest.mark.parametrize(
    ("code", "state"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "absent"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "absent"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatched"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "failed"),
    ],
)
def test_nvml_errors_are_told_apart(monkeypatch, code, state):
    monkeypatch.setattr(pynvml, "nvmlInit", refuse(code))
    assert gather().driver.state == state


def test_a_refused_query_loses_only_its_own_fact(monkeypatch):
    answers = {
        "nvmlInit": None,
        "nvmlShutdown": None,
        "nvmlSystemGetDriverVersion": "550.54",
        "nvmlSystemGetCudaDriverVersion": 12040,
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": object(),
        "nvmlDeviceGetName": "T4",
        "nvmlDeviceGetUUID": "GPU-aa",
        "nvmlDeviceGetComputeMode": pynvml.NVML_COMPUTEMODE_PROHIBITED,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *arguments, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    driver = gather().driver
    assert (driver.version, driver.cuda_major) == ("550.54", 12)
    assert driver.cards == (Card(name="T4", uuid="aa", mode="prohibited"),)


def test_only_nvidias_display_controllers_count_as_cards(tmp_path):
    assert count_cards_on_bus(tmp_path) == 0
    bus = {
        "card": ("0x10de", "0x030200"),
        "its sound": ("0x10de", "0x040300"),
        "intel": ("0x8086", "0x030000"),
    }
    for name, (vendor, kind) in bus.items():
        device = tmp_path / "sys/bus/pci/devices" / name
        device.mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
    assert count_cards_on_bus(tmp_path) == 1
