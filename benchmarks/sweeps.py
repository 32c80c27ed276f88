"""Times a sweep of 100 seeds against a plain loop over them, and its cost for each trial."""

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


def against_the_plain_loop():
    commands = {
        "plain loop": [sys.executable, __file__, "plain"],
        "gpurun": [*SWEEP, "--seeds=100"],
        "gpurun --jobs 2": [*SWEEP, "--seeds=100", "--jobs=2"],
    }
    runs = in_turns(commands, 5)
    for name, its_runs in runs.items():
        middle = median(its_runs)
        ratio = median(runs["plain loop"]) / middle
        seconds = [run.seconds for run in its_runs]
        spread = f"{min(seconds):.1f}-{max(seconds):.1f}"
        print(f"100 seeds, {name}: {middle:.1f} s ({spread}), ratio {ratio:.1f}", flush=True)


def cost_of_a_trial(engine):
    """Runs trials of one step, so that all that is left is the cost of being a trial."""
    one_step = [*SWEEP, "--set=train.epochs=1", f"--set=train.engine={engine}"]
    runs = in_turns({count: [*one_step, f"--seeds={count}"] for count in (100, 1000)}, 2)
    each = (median(runs[1000]) - median(runs[100])) / 900
    peak_of_few = median(runs[100], lambda run: run.peak_bytes) / 1e6
    peak_of_many = median(runs[1000], lambda run: run.peak_bytes) / 1e6
    print(
        f"{engine}: {each * 1e3:.1f} ms a trial; peak {peak_of_few:.0f}, then {peak_of_many:.0f} MB"
    )


def main():
    against_the_plain_loop()
    for engine in ("dense", "stacked"):
        cost_of_a_trial(engine)


if __name__ == "__main__":
    if sys.argv[1:] == ["plain"]:
        plain_loop()
    else:
        main()
