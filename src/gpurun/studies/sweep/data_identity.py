"""What a sweep knows of its data, and which of that each trial's data must match."""

import json
from collections.abc import Iterable, Sequence

from gpurun.config.source import NAME_KEYS
from gpurun.store.records import DataSignature, Trial
from gpurun.studies.sweep.jobs import CheckedSetting
from gpurun.studies.sweep.plan import Plan


def agreed_signatures(plan: Plan, checks: Iterable[CheckedSetting]) -> list[DataSignature]:
    """Returns one signature for each data key, without the fingerprints that the checks differ on.

    The user's data is random if it differs between workers, even where each gets it the same twice.
    """
    by_key: dict[str, DataSignature] = {}
    for check in checks:
        first = by_key.setdefault(plan.data_key(check.data.settings), check.data)
        if check.is_users_data and first.fingerprint != check.data.fingerprint:
            first.fingerprint = None
        if first.steady_fingerprint != check.data.steady_fingerprint:
            first.steady_fingerprint = None
    return list(by_key.values())


class KnownData:
    """The signatures of a sweep's data: from its checks, and from the trials that have run."""

    def __init__(self, plan: Plan, checked: Sequence[DataSignature]) -> None:
        """Indexes the signatures of the data by setting and seed.

        `checked` are from before the first trial. Sweeps of gpurun 0.1 have none.
        """
        self._data_key = plan.data_key
        self._threads = checked[0].threads if checked else None
        self._first_by_key = {plan.data_key(each.settings): each for each in checked}
        self._by_key_and_seed = {(key, each.seed): each for key, each in self._first_by_key.items()}

    def learn_from(self, trial: Trial) -> None:
        """Keeps the signature of a trial that is the first with its data and its seed."""
        key = self._data_key(trial.settings)
        is_known = (key, trial.seed) in self._by_key_and_seed
        if is_known or not trial.fingerprint or self._is_random(trial):
            return
        signature = DataSignature(
            settings=trial.settings,
            seed=trial.seed,
            fingerprint=trial.fingerprint,
            start_from_sha256=self._start_from_digest(trial),
            threads=self._threads,
        )
        self._by_key_and_seed[key, trial.seed] = signature
        self._first_by_key.setdefault(key, signature)

    def _start_from_digest(self, trial: Trial) -> str | None:
        keys = (*NAME_KEYS, "start_from")
        for signature in self._first_by_key.values():
            if all(signature.settings.get(key) == trial.settings.get(key) for key in keys):
                return signature.start_from_sha256
        return None

    def expected_for(self, trial: Trial) -> DataSignature | None:
        """Returns the signature of the trial's data and seed, of its data, or the most alike."""
        key = self._data_key(trial.settings)
        if (key, trial.seed) in self._by_key_and_seed:
            return self._by_key_and_seed[key, trial.seed]
        if key in self._first_by_key:
            return self._first_by_key[key]
        if not self._first_by_key:
            return None
        most_alike = max(self._first_by_key, key=lambda other: _count_equal_settings(key, other))
        return self._first_by_key[most_alike]

    def _is_random(self, trial: Trial) -> bool:
        expected = self.expected_for(trial)
        return expected is not None and expected.fingerprint is None

    def has_changed_between(self, trials: Iterable[Trial]) -> bool:
        """Whether two finished trials that should have had the same rows had different ones."""
        fingerprints: dict[tuple[str, int], str] = {}
        for trial in trials:
            if not trial.fingerprint or trial.status != "finished":
                continue
            key = self._data_key(trial.settings)
            first = fingerprints.setdefault((key, trial.seed), trial.fingerprint)
            if first != trial.fingerprint and not self._is_random(trial):
                return True
        return False


def _count_equal_settings(data_key: str, other_data_key: str) -> int:
    other = json.loads(other_data_key)
    return sum(other.get(key) == value for key, value in json.loads(data_key).items())
