"""How much longer an experiment trains beside a busy core, and beside a copy of itself."""

import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import click
from tabulate import tabulate

from timing import EXPERIMENTS, GPURUN, timed


def alone(command):
    return timed(command).result["seconds"]["train"]


def beside_a_busy_core(command):
    spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        return alone(command)
    finally:
        spinning.kill()
        spinning.wait()


def two_at_once(command):
    """The slower of the two."""
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(alone, [command] * 2))


@click.command(help=__doc__)
@click.option("--repeats", default=3)
@click.option("--experiment", "names", multiple=True, default=["mnist", "fashion-mnist"])
def main(repeats, names):
    rows, cases = [], (alone, beside_a_busy_core, two_at_once)
    for name in names:
        command = [*GPURUN, "exp", EXPERIMENTS / f"{name}.toml", "--json", "--device", "cpu"]
        turns = [[case(command) for case in cases] for _ in range(repeats)]
        usual, *others = map(statistics.median, zip(*turns, strict=True))
        rows.append([name, usual, *(seconds / usual for seconds in others)])
    print(tabulate(rows, ["", "alone s", "busy / alone", "two at once / alone"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
