"""What a sweep knows of its data, and which of that each trial is held to."""

import json
from collections.abc import Iterable, Sequence

from gpurun.store.records import Trial, Witness
from gpurun.studies.sweep.jobs import Checked
from gpurun.studies.sweep.plan import Plan

RANDOM_DATA = (
    "The data differs each time it is loaded, so a change to it would go unnoticed, and a stopped "
    "trial begins anew. Draw it from context.seed to mend that."
)
MIXED_DATA = (
    "No lead is claimed: trials with the same seed trained on different rows, so the data changed "
    "between them. Start a new sweep."
)
TRAINED_ROWS = (
    "No lead is claimed: start_from was trained on rows that the seeds hold out, which favours "
    "the settings that change its weights least. Sweep on rows that it has not seen."
)


def agreed(plan: Plan, checks: Iterable[Checked]) -> list[Witness]:
    """One for each data key. The user's data is also random if it differs between workers."""
    found: dict[str, Witness] = {}
    for check in checks:
        first = found.setdefault(plan.data_key(check.witness.settings), check.witness)
        if check.is_users_data and first.fingerprint != check.witness.fingerprint:
            first.fingerprint = None
        if first.steady_fingerprint != check.witness.steady_fingerprint:
            first.steady_fingerprint = None
    return list(found.values())


class Witnesses:
    def __init__(self, plan: Plan, checked: Sequence[Witness]) -> None:
        """`checked` are from before the first trial. Sweeps of gpurun 0.1 have none."""
        self._key = plan.data_key
        self._threads = checked[0].threads if checked else None
        self._first = {self._key(each.settings): each for each in checked}
        self._by_seed = {(key, each.seed): each for key, each in self._first.items()}

    def learn(self, trial: Trial) -> None:
        key = self._key(trial.settings)
        if (
            trial.fingerprint
            and (key, trial.seed) not in self._by_seed
            and not self.is_random(trial)
        ):
            self._by_seed[key, trial.seed] = witness = Witness(
                settings=trial.settings,
                seed=trial.seed,
                fingerprint=trial.fingerprint,
                start_from_sha256=self._start_of(trial),
                threads=self._threads,
            )
            self._first.setdefault(key, witness)

    def _start_of(self, trial: Trial) -> str | None:
        start = trial.settings.get("start_from")
        alike = (each for each in self._first.values() if each.settings.get("start_from") == start)
        return next((each.start_from_sha256 for each in alike), None)

    def nearest(self, trial: Trial) -> Witness | None:
        """With the trial's data and seed, or else with its data, or else the most like it."""
        key = self._key(trial.settings)
        return (
            self._by_seed.get((key, trial.seed))
            or self._first.get(key)
            or max(self._first.values(), key=lambda each: self._likeness(each, trial), default=None)
        )

    def is_random(self, trial: Trial) -> bool:
        witness = self.nearest(trial)
        return witness is not None and witness.fingerprint is None

    def are_contradicted(self, trials: Iterable[Trial]) -> bool:
        seen: dict[tuple[str, int], str] = {}
        return any(
            seen.setdefault((self._key(trial.settings), trial.seed), trial.fingerprint)
            != trial.fingerprint
            and not self.is_random(trial)
            for trial in trials
            if trial.fingerprint and trial.status == "finished"
        )

    def _likeness(self, witness: Witness, trial: Trial) -> int:
        own, other = (json.loads(self._key(each.settings)) for each in (trial, witness))
        return sum(other.get(key) == value for key, value in own.items())
