"""From facts to the cause and its fix. Pure functions, so each cause is tested without a card."""

import re
from collections.abc import Sequence

from gpurun import Finding
from gpurun_builtin.backends.cuda.facts import Card, Facts, Gpu

_SELECTOR = "the selector at pytorch.org"
_NO_TOOLKIT = "PyTorch's wheels need the NVIDIA driver, but no CUDA Toolkit."
_GET_CUDA_BUILD = (
    f"Uninstall torch and torchvision, then install a CUDA build of both with {_SELECTOR}. "
    + _NO_TOOLKIT
)
_OLDEST_DRIVER = {12: 525, 13: 580}


def judge(facts: Facts) -> list[Finding]:
    """Findings for facts gathered with kernels. A cause is one problem, its effects are none."""
    findings = [_card(facts), _driver(facts), _build(facts)]
    if facts.torch.gpus:
        return findings + [judge_gpu(facts, gpu) for gpu in facts.torch.gpus]
    if _has_card(facts) and all(finding.status != "problem" for finding in findings):
        kernel = _problem(
            "kernel",
            f"CUDA does not start: {facts.torch.start_error or 'torch lists no device'}",
            "Check that nvidia-smi lists the card. If it does, reboot; if not, reinstall "
            "the driver.",
        )
    else:
        kernel = Finding(check="kernel", status="note", detail="not tried: no usable card")
    return [*findings, kernel]


def why_no_gpu(facts: Facts) -> str:
    """In one line, why torch lists no device."""
    findings = judge(facts)
    return next((f for f in findings if f.status == "problem"), findings[0]).detail


def judge_gpu(facts: Facts, gpu: Gpu) -> Finding:
    """Whether a device that torch lists can really be used."""
    label = f"cuda:{gpu.index} ({gpu.name})"
    error = gpu.kernel_error or ""
    # The driver numbers cards differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
    card = next((c for c in facts.driver.cards if c.uuid == gpu.uuid), Card(name=gpu.name))
    if card.mode == "prohibited":
        return _problem(
            "kernel",
            f"{label} is in the compute mode 'prohibited'",
            "Choose another card, or have an administrator run nvidia-smi -c DEFAULT.",
        )
    if "no kernel image" in error or not has_code_for(facts.torch.architectures, gpu.capability):
        return _wrong_architecture(facts, gpu, label)
    if not error:
        return Finding(check="kernel", status="ok", detail=f"ran on {label}")
    if "out of memory" in error or "ALLOC_FAILED" in error:
        free = "" if card.free_bytes is None else f" ({card.free_bytes // 2**20} MiB free)"
        return _problem(
            "kernel",
            f"{label} is full{free}",
            "Stop a process that nvidia-smi shows on it, or choose another card.",
        )
    if card.mode == "exclusive" or "busy or unavailable" in error:
        return _problem(
            "kernel",
            f"{label} is held exclusively by another process",
            "Wait for the process that nvidia-smi shows on it, or choose another card.",
        )
    return _problem(
        "kernel",
        f"{label} cannot run a kernel: {error}",
        "Check the card with nvidia-smi. Then reboot, or reinstall the driver.",
    )


def has_code_for(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """True too when the list is empty or not NVIDIA's: then only a real kernel can tell."""
    code = _parse(architectures)
    for kind, built, suffix in code:
        if suffix == "a":  # For exactly that chip.
            runs = built == capability
        elif kind == "compute" and not suffix:  # PTX, which the driver compiles for later cards.
            runs = built <= capability
        else:
            runs = built[0] == capability[0] and built <= capability
        if runs:
            return True
    return not code


def _parse(architectures: Sequence[str]) -> list[tuple[str, tuple[int, int], str]]:
    matches = (re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name) for name in architectures)
    return [(m[1], (int(m[2]), int(m[3])), m[4]) for m in matches if m]


def _wrong_architecture(facts: Facts, gpu: Gpu, label: str) -> Finding:
    architectures = facts.torch.architectures
    too_old = all(gpu.capability < built for _, built, _ in _parse(architectures))
    major, minor = gpu.capability
    return _problem(
        "kernel",
        f"{label} is too {'old' if too_old else 'new'} for this torch: its compute capability "
        f"is {major}.{minor}, and the build has {', '.join(architectures)}",
        f"Install torch and torchvision built for {'an older' if too_old else 'a newer'} CUDA, "
        f"with {_SELECTOR}.",
    )


def _has_card(facts: Facts) -> bool:
    """Whether there is any sign of an NVIDIA card."""
    return bool(
        facts.cards_on_bus
        or facts.driver.cards
        or facts.driver.state == "mismatched"
        or (facts.torch.gpus and not facts.torch.hip)
    )


def _card(facts: Facts) -> Finding:
    torch = facts.torch
    names = ", ".join(card.name for card in facts.driver.cards or torch.gpus)
    hidden = facts.visible_devices is not None and "No CUDA GPUs" in (torch.start_error or "")
    if hidden and _has_card(facts):
        return _problem(
            "card",
            f"CUDA_VISIBLE_DEVICES={facts.visible_devices!r} hides every card",
            "Unset CUDA_VISIBLE_DEVICES, or set it to an index that nvidia-smi lists.",
        )
    if names or _has_card(facts):
        return Finding(check="card", status="ok", detail=names or "an NVIDIA card is present")
    return Finding(
        check="card",
        status="note",
        detail="no NVIDIA card found",
        fix="Runs use the CPU. If the machine has a card, install its driver; in a container, "
        "pass --gpus all; on Colab, choose a GPU runtime.",
    )


def _driver(facts: Facts) -> Finding:
    driver, torch = facts.driver, facts.torch
    error = torch.start_error or ""
    if not _has_card(facts):
        return Finding(check="driver", status="note", detail="not needed without an NVIDIA card")
    version = f"NVIDIA driver {driver.version}" if driver.version else "the NVIDIA driver"
    # CUDA can work where NVML doesn't (Jetson), or seems too old (forward compatibility).
    if torch.gpus:
        return Finding(check="driver", status="ok", detail=f"{version} works")
    if driver.state == "mismatched" or "Error 803" in error:
        return _problem(
            "driver",
            "the NVIDIA driver's libraries don't match its loaded kernel module",
            "Reboot: the driver was updated while the old one was in use.",
        )
    needed = int(torch.cuda.partition(".")[0]) if torch.cuda else 0
    if "too old" in error or (driver.cuda_major or needed) < needed:
        oldest = f"{_OLDEST_DRIVER[needed]} or later" if needed in _OLDEST_DRIVER else "the latest"
        return _problem(
            "driver",
            f"{version} is too old for this torch's CUDA {torch.cuda}",
            f"Update the driver to {oldest}, or install torch built for an older CUDA with "
            f"{_SELECTOR}. {_NO_TOOLKIT}",
        )
    if driver.state == "absent" and facts.in_container:
        return _problem(
            "driver",
            "the machine has an NVIDIA card, but this container has no driver for it",
            "Start the container with --gpus all. The host needs the NVIDIA driver and the "
            "NVIDIA Container Toolkit.",
        )
    if driver.state == "absent":
        return _problem(
            "driver",
            "the machine has an NVIDIA card, but no driver is loaded",
            f"Install the driver and reboot. {_NO_TOOLKIT}",
        )
    if driver.state == "failed":
        return _problem(
            "driver",
            f"the NVIDIA driver does not answer: {driver.error}",
            "Check that this user can run nvidia-smi. Then reboot, or reinstall the driver.",
        )
    return Finding(check="driver", status="ok", detail=f"{version} is loaded")


def _build(facts: Facts) -> Finding:
    torch = facts.torch
    if torch.import_error:
        return _problem(
            "torch build",
            f"torch does not import: {torch.import_error}",
            f"Reinstall torch and torchvision with {_SELECTOR}, and check that no file or "
            "folder of yours is named torch.",
        )
    if torch.cuda:
        detail = f"torch {torch.version} is built for CUDA {torch.cuda}"
        return Finding(check="torch build", status="ok", detail=detail)
    kind = f"AMD cards (ROCm {torch.hip})" if torch.hip else "the CPU only"
    detail = f"torch {torch.version} is built for {kind}"
    if _has_card(facts) and not torch.gpus:
        return _problem("torch build", detail, _GET_CUDA_BUILD)
    if torch.hip:
        fix = "AMD cards appear as cuda devices. gpurun is not tested on them."
        return Finding(check="torch build", status="note", detail=detail, fix=fix)
    return Finding(check="torch build", status="ok", detail=detail)


def _problem(check: str, detail: str, fix: str) -> Finding:
    return Finding(check=check, status="problem", detail=detail, fix=fix)
