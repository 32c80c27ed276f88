"""Turns the facts about CUDA into findings: what is wrong, and how to fix it.

These are pure functions, so each cause is tested without a card.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpurun import Finding
from gpurun_builtin.backends.cuda.facts import Card, Facts, Gpu

_SELECTOR = "the selector at pytorch.org"
_NO_TOOLKIT = "PyTorch's wheels need the NVIDIA driver, but no CUDA Toolkit."
_GET_CUDA_BUILD = (
    f"Uninstall torch and torchvision, then install a CUDA build of both with {_SELECTOR}. "
    + _NO_TOOLKIT
)
# By CUDA's major version.
_OLDEST_DRIVER = {12: 525, 13: 580}


def judge(facts: Facts) -> list[Finding]:
    """Returns the findings on the card, the driver, torch's build and each GPU's first kernel.

    The facts should have been gathered with kernels. A cause is one problem, its effects are none.
    """
    findings = [_judge_card(facts), _judge_driver(facts), _judge_build(facts)]
    if facts.torch.gpus:
        return findings + [judge_gpu(facts, gpu) for gpu in facts.torch.gpus]
    is_explained = any(finding.status == "problem" for finding in findings)
    if _has_card(facts) and not is_explained:
        cause = facts.torch.start_error or "torch lists no device"
        kernel = _problem(
            "kernel",
            detail=f"CUDA does not start: {cause}",
            fix="Check that nvidia-smi lists the card. If it does, reboot; if not, reinstall "
            "the driver.",
        )
    else:
        kernel = Finding(check="kernel", status="note", detail="not tried: no usable card")
    return [*findings, kernel]


def why_no_gpu(facts: Facts) -> str:
    """Says in one line why torch lists no device."""
    findings = judge(facts)
    for finding in findings:
        if finding.status == "problem":
            return finding.detail
    return findings[0].detail


def _problem(check: str, *, detail: str, fix: str) -> Finding:
    return Finding(check=check, status="problem", detail=detail, fix=fix)


# The card, the driver and torch's build


def _has_card(facts: Facts) -> bool:
    """Tells whether there is any sign of an NVIDIA card."""
    if facts.cards_on_bus or facts.driver.cards or facts.driver.state == "mismatched":
        return True
    # A ROCm build lists AMD's cards.
    return bool(facts.torch.gpus) and not facts.torch.hip


def _judge_card(facts: Facts) -> Finding:
    start_error = facts.torch.start_error or ""
    is_hidden = facts.visible_devices is not None and "No CUDA GPUs" in start_error
    if is_hidden and _has_card(facts):
        return _problem(
            "card",
            detail=f"CUDA_VISIBLE_DEVICES={facts.visible_devices!r} hides every card",
            fix="Unset CUDA_VISIBLE_DEVICES, or set it to an index that nvidia-smi lists.",
        )
    cards = facts.driver.cards or facts.torch.gpus
    names = ", ".join(card.name for card in cards)
    if names:
        return Finding(check="card", status="ok", detail=names)
    if _has_card(facts):
        return Finding(check="card", status="ok", detail="an NVIDIA card is present")
    return Finding(
        check="card",
        status="note",
        detail="no NVIDIA card found",
        fix="Runs use the CPU. If the machine has a card, install its driver; in a container, "
        "pass --gpus all; on Colab, choose a GPU runtime.",
    )


def _judge_driver(facts: Facts) -> Finding:
    if not _has_card(facts):
        return Finding(check="driver", status="note", detail="not needed without an NVIDIA card")
    label = "the NVIDIA driver"
    if facts.driver.version:
        label = f"NVIDIA driver {facts.driver.version}"
    # CUDA can work where NVML doesn't (Jetson), or seems too old (forward compatibility).
    if facts.torch.gpus:
        return Finding(check="driver", status="ok", detail=f"{label} works")
    problem = _wrong_driver_version(facts, label) or _unreachable_driver(facts)
    if problem:
        return problem
    return Finding(check="driver", status="ok", detail=f"{label} is loaded")


def _wrong_driver_version(facts: Facts, label: str) -> Finding | None:
    """Returns the problem of a driver that is half updated, or too old for torch."""
    driver = facts.driver
    start_error = facts.torch.start_error or ""
    if driver.state == "mismatched" or "Error 803" in start_error:
        return _problem(
            "driver",
            detail="the NVIDIA driver's libraries don't match its loaded kernel module",
            fix="Reboot: the driver was updated while the old one was in use.",
        )
    needed_major = 0
    if facts.torch.cuda:
        needed_major = int(facts.torch.cuda.partition(".")[0])
    if "too old" in start_error or (driver.cuda_major and driver.cuda_major < needed_major):
        wanted = "the latest"
        if needed_major in _OLDEST_DRIVER:
            wanted = f"{_OLDEST_DRIVER[needed_major]} or later"
        return _problem(
            "driver",
            detail=f"{label} is too old for this torch's CUDA {facts.torch.cuda}",
            fix=f"Update the driver to {wanted}, or install torch built for an older CUDA with "
            f"{_SELECTOR}. {_NO_TOOLKIT}",
        )
    return None


def _unreachable_driver(facts: Facts) -> Finding | None:
    """Returns the problem of a driver that is absent, or does not answer."""
    driver = facts.driver
    if driver.state == "absent" and facts.in_container:
        return _problem(
            "driver",
            detail="the machine has an NVIDIA card, but this container has no driver for it",
            fix="Start the container with --gpus all. The host needs the NVIDIA driver and the "
            "NVIDIA Container Toolkit.",
        )
    if driver.state == "absent":
        return _problem(
            "driver",
            detail="the machine has an NVIDIA card, but no driver is loaded",
            fix=f"Install the driver and reboot. {_NO_TOOLKIT}",
        )
    if driver.state == "failed":
        return _problem(
            "driver",
            detail=f"the NVIDIA driver does not answer: {driver.error}",
            fix="Check that this user can run nvidia-smi. Then reboot, or reinstall the driver.",
        )
    return None


def _judge_build(facts: Facts) -> Finding:
    torch = facts.torch
    if torch.import_error:
        return _problem(
            "torch build",
            detail=f"torch does not import: {torch.import_error}",
            fix=f"Reinstall torch and torchvision with {_SELECTOR}, and check that no file or "
            "folder of yours is named torch.",
        )
    if torch.cuda:
        detail = f"torch {torch.version} is built for CUDA {torch.cuda}"
        return Finding(check="torch build", status="ok", detail=detail)
    if torch.hip:
        detail = f"torch {torch.version} is built for AMD cards (ROCm {torch.hip})"
    else:
        detail = f"torch {torch.version} is built for the CPU only"
    if _has_card(facts) and not torch.gpus:
        return _problem("torch build", detail=detail, fix=_GET_CUDA_BUILD)
    if torch.hip:
        fix = "AMD cards appear as cuda devices. gpurun is not tested on them."
        return Finding(check="torch build", status="note", detail=detail, fix=fix)
    return Finding(check="torch build", status="ok", detail=detail)


# One GPU


def judge_gpu(facts: Facts, gpu: Gpu) -> Finding:
    """Tells whether a device that torch lists can really be used."""
    label = f"cuda:{gpu.index} ({gpu.name})"
    error = gpu.kernel_error or ""
    card = _card_of(facts, gpu)
    if card.mode == "prohibited":
        return _problem(
            "kernel",
            detail=f"{label} is in the compute mode 'prohibited'",
            fix="Choose another card, or have an administrator run nvidia-smi -c DEFAULT.",
        )
    if "no kernel image" in error or not has_code_for(facts.torch.architectures, gpu.capability):
        return _wrong_architecture(facts, gpu, label)
    if error:
        return _failed_kernel(card, label=label, error=error)
    return Finding(check="kernel", status="ok", detail=f"ran on {label}")


def _card_of(facts: Facts, gpu: Gpu) -> Card:
    """Finds the driver's card for one of torch's GPUs, by its UUID.

    The driver numbers cards differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
    """
    for card in facts.driver.cards:
        if card.uuid == gpu.uuid:
            return card
    return Card(name=gpu.name)


def _failed_kernel(card: Card, *, label: str, error: str) -> Finding:
    if "out of memory" in error or "ALLOC_FAILED" in error:
        detail = f"{label} is full"
        if card.free_bytes is not None:
            detail += f" ({card.free_bytes // 2**20} MiB free)"
        return _problem(
            "kernel",
            detail=detail,
            fix="Stop a process that nvidia-smi shows on it, or choose another card.",
        )
    if card.mode == "exclusive" or "busy or unavailable" in error:
        return _problem(
            "kernel",
            detail=f"{label} is held exclusively by another process",
            fix="Wait for the process that nvidia-smi shows on it, or choose another card.",
        )
    return _problem(
        "kernel",
        detail=f"{label} cannot run a kernel: {error}",
        fix="Check the card with nvidia-smi. Then reboot, or reinstall the driver.",
    )


def _wrong_architecture(facts: Facts, gpu: Gpu, label: str) -> Finding:
    architectures = facts.torch.architectures
    if all(gpu.capability < target.capability for target in _parse_targets(architectures)):
        age = "old"
        wanted_cuda = "an older CUDA"
    else:
        age = "new"
        wanted_cuda = "a newer CUDA"
    major, minor = gpu.capability
    return _problem(
        "kernel",
        detail=f"{label} is too {age} for this torch: its compute capability "
        f"is {major}.{minor}, and the build has {', '.join(architectures)}",
        fix=f"Install torch and torchvision built for {wanted_cuda}, with {_SELECTOR}.",
    )


def has_code_for(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """Tells whether a build for these architectures runs on a card of this compute capability.

    It is also true when the list is empty or not NVIDIA's: then only a real kernel can tell.
    """
    targets = _parse_targets(architectures)
    if not targets:
        return True
    return any(target.runs_on(capability) for target in targets)


class _Target(NamedTuple):
    """An architecture that torch was compiled for, such as sm_80, sm_100a or compute_90."""

    kind: str
    capability: tuple[int, int]
    suffix: str

    def runs_on(self, capability: tuple[int, int]) -> bool:
        if self.suffix == "a":  # For exactly that chip.
            return capability == self.capability
        is_new_enough = capability >= self.capability
        if self.kind == "compute" and not self.suffix:
            return is_new_enough  # PTX, which the driver compiles for later cards.
        has_same_major = capability[0] == self.capability[0]
        return is_new_enough and has_same_major


def _parse_targets(architectures: Sequence[str]) -> list[_Target]:
    """Parses NVIDIA's names of architectures, and leaves any other out."""
    targets = []
    for name in architectures:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name)
        if match:
            kind, major, minor, suffix = match.groups()
            targets.append(_Target(kind=kind, capability=(int(major), int(minor)), suffix=suffix))
    return targets
