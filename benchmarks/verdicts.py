"""How often a sweep claims a lead that is not there, and finds one that is, on simulated scores."""

import math
import random
import sys

from gpurun.store.records import Trial
from gpurun.studies.sweep.ranking import rank

# A seed's own luck, such as an easy split, is the same for every setting.
SEED_DEVIATION = 0.03
TRIAL_DEVIATION = 0.01
PAIRED_DEVIATION = math.sqrt(2) * TRIAL_DEVIATION
MOST_FALSE_CLAIMS, FEWEST_FOUND = 0.08, 0.8


def simulated(chance, leads, seeds, rows):
    """`leads` are in paired deviations. With `rows`, a score is an accuracy on so many."""
    luck, trials = [chance.gauss(0.8, SEED_DEVIATION) for _ in range(seeds)], []
    for setting, lead in enumerate(leads):
        for seed in range(seeds):
            score = luck[seed] + chance.gauss(lead * PAIRED_DEVIATION, TRIAL_DEVIATION)
            metrics = {"score": round(score * rows) / rows if rows else score, "loss": 1 - score}
            trials.append(
                Trial(
                    id=str(len(trials)),
                    settings={"setting": setting},
                    seed=seed,
                    status="finished",
                    metrics=metrics,
                )
            )
    by_setting = [trials[start : start + seeds] for start in range(0, len(trials), seeds)]
    return rank(by_setting, "score", "max")


def claims(sweeps, leads, seeds=5, rows=None):
    """For each sweep, the setting that it called ahead, or None."""
    chance = random.Random(f"{leads} {seeds} {rows}")
    rankings = (simulated(chance, leads, seeds, rows) for _ in range(sweeps))
    return [each.best.settings["setting"] if each.ahead else None for each in rankings]


def false_claims(sweeps, leads, seeds=5, rows=None):
    return 1 - claims(sweeps, leads, seeds, rows).count(None) / sweeps


def found(sweeps, leads):
    return claims(sweeps, leads).count(0) / sweeps


def main(sweeps=200):
    print(f"A false claim, in {sweeps} sweeps of 2, 3 and 5 seeds:")
    nulls = {"2 equal": [0] * 2, "10 equal": [0] * 10, "2 equal, 8 far behind": [0, 0] + [-10] * 8}
    for name, leads in nulls.items():
        for rows in (None, 100, 50, 20):
            shares = [false_claims(sweeps, leads, seeds, rows) for seeds in (2, 3, 5)]
            scores = f"accuracy on {rows} rows" if rows else "a continuous score"
            missed = "" if max(shares) <= MOST_FALSE_CLAIMS else " (a miss)"
            print(f"  {name}, {scores}: {', '.join(f'{share:.1%}' for share in shares)}{missed}")
    print("A lead of two paired deviations is found, with 5 seeds:")
    for name, leads in {
        "2 settings": [2, 0],
        "10, each rival a deviation behind the last": [2, *range(0, -9, -1)],
        "10, all nine rivals level": [2] + [0] * 9,
    }.items():
        share = found(sweeps, leads)
        print(f"  {name}: {share:.1%}{'' if share >= FEWEST_FOUND else ' (a miss)'}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
