"""A step of two CNNs with and without channels-last, in turns: python layouts.py [DEVICE]"""

import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from tabulate import tabulate

from gpurun.components.registry import discover
from gpurun.config.files import open_source
from gpurun.devices.selection import list_candidates
from gpurun.process.context import RunContext
from gpurun.studies.bench.contender import WARM_UP_STEPS, Contender
from timing import EXPERIMENTS

MODELS = {"fashion-cnn.toml": {}, "with 128 and 256 channels": {"model.channels": [128, 256]}}
TURNS, TURN_SECONDS = 5, 0.1

device = (sys.argv[1:] or ["cpu"])[0]
host = RunContext(registry=discover(), runs_dir=Path(), owns_process=True)
offer = next(
    offer for offer in list_candidates(host.registry) if offer.device.id.startswith(device)
)
backend = type(offer.backend)
# Most processors only emulate bf16, at minutes for these steps.
precisions = ["fp32"] if device == "cpu" else [p for p in backend.precisions if p != "fp64"]


def step_seconds(settings):
    """Without channels-last, and with it."""
    source = open_source(EXPERIMENTS / "fashion-cnn.toml").overridden(settings)
    with ExitStack() as stack:
        times = {}
        for converted in ((), backend.precisions):
            backend.channels_last = converted
            contender = stack.enter_context(Contender(source, host))
            contender.time_steps(WARM_UP_STEPS)
            times[contender] = []
        steps = max(2, round(TURN_SECONDS * 2 / contender.time_steps(2)))
        for _ in range(TURNS):
            for contender, own in times.items():
                own.append(contender.time_steps(steps) / steps)
        return [statistics.median(own) for own in times.values()]


rows = []
for name, settings in MODELS.items():
    for precision in precisions:
        usual, last = step_seconds(settings | {"device.name": device, "train.precision": precision})
        rows.append([name, precision, usual * 1e3, last * 1e3, usual / last])
print(f"On {offer.device.name}, medians of {TURNS}")
print(tabulate(rows, ["", "", "usual ms", "channels-last ms", "speed-up"], floatfmt=".3f"))
