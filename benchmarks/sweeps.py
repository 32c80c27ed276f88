"""A sweep of 100 seeds against a plain loop over them, and a sweep's cost for each trial."""

import sys

from timing import EXPERIMENTS, GPURUN, in_turns, median

SWEEP = [*GPURUN, "sweep", EXPERIMENTS / "xor.toml", "--set=model.hidden=64", "--json"]


def plain_loop():
    import torch

    import peer

    work = peer.WORKLOADS["xor-64"]
    for seed in range(100):
        torch.manual_seed(seed)
        model = peer.make_model(work)
        optimizer = peer.make_optimizer(work, model)
        peer.loop(work, model, optimizer, lambda: [peer.XOR], lambda: [peer.XOR], "cpu", 1000)


def main():
    sweeps = {
        "gpurun": [*SWEEP, "--seeds=100"],
        "gpurun --jobs 2": [*SWEEP, "--seeds=100", "--jobs=2"],
    }
    runs = in_turns({"plain loop": [sys.executable, __file__, "plain"], **sweeps}, 5)
    for name, own in runs.items():
        ratio = median(runs["plain loop"]) / median(own)
        spread = f"{min(r.seconds for r in own):.1f}-{max(r.seconds for r in own):.1f}"
        print(f"100 seeds, {name}: {median(own):.1f} s ({spread}), ratio {ratio:.1f}", flush=True)
    for engine in ("dense", "stacked"):
        # Trials of one step: all that is left is the cost of being a trial.
        brief = [*SWEEP, "--set=train.epochs=1", f"--set=train.engine={engine}"]
        runs = in_turns({count: [*brief, f"--seeds={count}"] for count in (100, 1000)}, 2)
        each = (median(runs[1000]) - median(runs[100])) / 900
        few, many = (median(runs[n], lambda run: run.peak_bytes) / 1e6 for n in (100, 1000))
        print(f"{engine}: {each * 1e3:.1f} ms a trial; peak {few:.0f}, then {many:.0f} MB")


if __name__ == "__main__":
    plain_loop() if sys.argv[1:] == ["plain"] else main()
