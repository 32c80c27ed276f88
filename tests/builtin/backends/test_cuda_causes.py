from dataclasses import replace

import pytest

from gpurun_builtin.backends.cuda.backend import CudaBackend, explain_failure, list_devices
from gpurun_builtin.backends.cuda.causes import has_code_for, judge
from gpurun_builtin.backends.cuda.facts import Card, Driver, Facts, Gpu, Torch

CARD = Card(name="Tesla T4", uuid="aa", free_bytes=3 * 2**20)
GPU = Gpu(index=0, name="Tesla T4", uuid="aa", capability=(7, 5))
DRIVER = Driver(state="loaded", version="580.65", cuda_major=13, cards=(CARD,))
NO_DRIVER = Driver(state="absent", error="NVML Shared Library Not Found")
WHEEL = Torch(version="2.14.1", cuda="13.0", architectures=("sm_75", "sm_80", "sm_90"))
CPU_WHEEL = Torch(version="2.14.1", start_error="Torch not compiled with CUDA enabled")
ROCM_WHEEL = Torch(version="2.14.1", hip="7.0", start_error="No HIP GPUs are available")
HEALTHY = Facts(driver=DRIVER, torch=replace(WHEEL, gpus=(GPU,)), cards_on_bus=1)


def stopped(error, **changes):
    return replace(HEALTHY, torch=replace(WHEEL, start_error=error), **changes)


def listed(card=CARD, **changes):
    torch = replace(WHEEL, gpus=(replace(GPU, **changes),))
    return replace(HEALTHY, torch=torch, driver=replace(DRIVER, cards=(card,)))


NOT_FOUND = "Found no NVIDIA driver on your system."
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
OLD_DRIVER = replace(DRIVER, version="550.54", cuda_major=12)

# The facts, the check that fails, words of the cause, and words of the fix.
CAUSES = {
    "cpu wheel": (replace(HEALTHY, torch=CPU_WHEEL), "torch build", "CPU only", "no CUDA Toolkit"),
    "rocm wheel": (replace(HEALTHY, torch=ROCM_WHEEL), "torch build", "ROCm", "a CUDA build"),
    "broken torch": (
        replace(HEALTHY, torch=Torch(import_error="OSError: libcudnn.so.9")),
        "torch build",
        "does not import: OSError: libcudnn.so.9",
        "Reinstall",
    ),
    "no driver": (stopped(NOT_FOUND, driver=NO_DRIVER), "driver", "no driver", "no CUDA Toolkit"),
    "container": (
        stopped(NOT_FOUND, driver=NO_DRIVER, in_container=True),
        "driver",
        "this container",
        "--gpus all",
    ),
    "old driver, says NVML": (
        stopped("?", driver=OLD_DRIVER),
        "driver",
        "550.54 is too old",
        "580",
    ),
    "old driver, says torch": (
        stopped("The NVIDIA driver on your system is too old", driver=NO_DRIVER),
        "driver",
        "too old",
        "580",
    ),
    "hidden": (
        stopped("No CUDA GPUs are available", visible_devices=""),
        "card",
        "CUDA_VISIBLE_DEVICES='' hides",
        "Unset",
    ),
    "not rebooted, says NVML": (
        stopped("?", driver=Driver(state="mismatched"), cards_on_bus=0),
        "driver",
        "don't match",
        "Reboot",
    ),
    "not rebooted, says torch": (stopped("Error 803: system has"), "driver", "match", "Reboot"),
    "driver refuses": (
        stopped("?", driver=Driver(state="failed", error="Insufficient Permissions")),
        "driver",
        "Insufficient Permissions",
        "nvidia-smi",
    ),
    "old card": (listed(capability=(6, 1)), "kernel", "too old", "an older CUDA"),
    "new card": (listed(capability=(12, 0)), "kernel", "too new", "a newer CUDA"),
    "no kernel image": (listed(kernel_error="no kernel image is"), "kernel", "7.5", "pytorch.org"),
    "full": (listed(kernel_error="CUDA error: out of memory"), "kernel", "full (3 MiB", "Stop"),
    "held": (listed(replace(CARD, mode="exclusive"), kernel_error=BUSY), "kernel", "held", "Wait"),
    "prohibited": (
        listed(replace(CARD, mode="prohibited"), kernel_error=BUSY),
        "kernel",
        "prohibited",
        "-c DEFAULT",
    ),
    "other kernel error": (listed(kernel_error="ECC error"), "kernel", "ECC error", "nvidia-smi"),
    "other start error": (stopped("Error 999", visible_devices="0"), "kernel", "999", "reboot"),
}


def problems(facts):
    return [finding for finding in judge(facts) if finding.status == "problem"]


@pytest.mark.parametrize(("facts", "check", "cause", "fix"), CAUSES.values(), ids=CAUSES)
def test_a_cause_is_one_problem_with_its_fix(facts, check, cause, fix):
    assert [f.check for f in judge(facts)] == ["card", "driver", "torch build", "kernel"]
    (problem,) = problems(facts)
    assert problem.check == check
    assert cause in problem.detail
    assert fix in problem.fix
    (device,) = list_devices(facts)
    assert (device.available, device.reason) == (False, problem.detail)
    assert "\n" not in device.reason


@pytest.mark.parametrize("torch", [replace(WHEEL, start_error=NOT_FOUND), CPU_WHEEL, ROCM_WHEEL])
@pytest.mark.parametrize("driver", [NO_DRIVER, replace(OLD_DRIVER, cards=())])
def test_a_machine_without_a_card_is_healthy(torch, driver):
    facts = Facts(driver=driver, torch=torch, in_container=True, visible_devices="")
    assert problems(facts) == []
    assert list_devices(facts)[0].reason == "no NVIDIA card found"


@pytest.mark.parametrize(
    "facts",
    [
        HEALTHY,
        listed(replace(CARD, mode="exclusive")),
        replace(HEALTHY, driver=NO_DRIVER, cards_on_bus=0),
        replace(HEALTHY, driver=OLD_DRIVER),
    ],
    ids=["plain", "exclusive but free", "no NVML", "forward compatibility"],
)
def test_a_card_that_runs_a_kernel_is_healthy(facts):
    assert {finding.status for finding in judge(facts)} == {"ok"}
    assert [(d.id, d.available) for d in list_devices(facts)] == [("cuda:0", True)]


def test_a_working_amd_card_is_usable_with_a_note():
    gpu = Gpu(index=0, name="Radeon", capability=(11, 0))
    torch = replace(ROCM_WHEEL, start_error=None, gpus=(gpu,), architectures=("gfx1100",))
    facts = Facts(driver=NO_DRIVER, torch=torch)
    assert problems(facts) == []
    assert any(f.status == "note" and "ROCm" in f.detail for f in judge(facts))
    assert list_devices(facts)[0].available


def test_cards_are_matched_by_uuid_and_not_by_position():
    cards = (Card(name="A100", uuid="bb", mode="prohibited"), CARD)
    gpus = (GPU, Gpu(index=1, name="A100", uuid="bb", capability=(8, 0)))
    facts = Facts(driver=replace(DRIVER, cards=cards), torch=replace(WHEEL, gpus=gpus))
    assert [d.available for d in list_devices(facts)] == [True, False]


def test_free_memory_is_the_drivers_figure_for_that_uuid(monkeypatch):
    cards = (Card(name="A100", uuid="bb", free_bytes=7), CARD)
    gpus = (GPU, replace(GPU, index=1, uuid="bb"), replace(GPU, index=2, uuid="a slice"))
    facts = Facts(driver=replace(DRIVER, cards=cards), torch=replace(WHEEL, gpus=gpus))
    monkeypatch.setattr("gpurun_builtin.backends.cuda.backend.gather", lambda: facts)
    backend = CudaBackend()
    assert list(map(backend.free_bytes, backend.devices())) == [CARD.free_bytes, 7, None]


def test_a_failed_first_kernel_is_explained():
    assert "is full (3 MiB free). Stop" in explain_failure(HEALTHY, 0, "CUDA error: out of memory")
    assert "invalid ordinal" in explain_failure(HEALTHY, 5, "invalid ordinal")


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [
        ("sm_80", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_90", (10, 0), False),
        ("sm_120", (12, 1), True),
        ("compute_90", (12, 0), True),
        ("compute_90", (8, 9), False),
        ("sm_100a", (10, 0), True),
        ("sm_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
        ("", (7, 5), True),
    ],
)
def test_which_code_runs_on_which_card(built, capability, runs):
    assert has_code_for(built.split(), capability) is runs
