"""Chooses settings with Optuna. The sweep's folder is the record; the study is rebuilt from it."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpurun.config.layers import Table
from gpurun.contract.errors import require
from gpurun.studies.sweep.grid import Grid, is_whole_range

_MOST_REDRAWS = 200


class Search:
    """An Optuna study, whose trials are the sweep's settings by their numbers.

    Optuna is given a list's positions for choices, since its own cannot be lists or tables.
    """

    def __init__(self, grid: Grid, *, metric: str, direction: str, tried: int) -> None:
        """Starts a search of the grid's space.

        `tried` settings come from before a resume; the sampler must not draw them again.
        """
        optuna = require("optuna", "a search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optuna = optuna
        self._grid = grid
        self._metric = metric
        self._space = {key: self._distribution(values) for key, values in grid.space.items()}
        seed = (grid.first_seed + tried) % 2**32
        optuna_direction = "maximize" if direction == "max" else "minimize"
        self._study = optuna.create_study(
            direction=optuna_direction,
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
        )
        self._random_sampler = optuna.samplers.RandomSampler(seed=seed)
        self._tried_params: list[Table] = []
        self._open_trials: dict[int, Any] = {}

    def _distribution(self, values: Any) -> Any:
        distributions = self._optuna.distributions
        if isinstance(values, list):
            return distributions.CategoricalDistribution(range(len(values)))
        if is_whole_range(values):
            return distributions.IntDistribution(**values)
        return distributions.FloatDistribution(**values)

    def ask(self, index: int) -> Table:
        """Chooses the setting of this number."""
        trial = self._redrawn_until_new(self._study.ask(self._space))
        self._open(index, trial)
        settings: Table = dict(self._grid.source.names) | trial.params
        for key, position in trial.params.items():
            if isinstance(self._grid.space[key], list):
                settings[key] = self._grid.space[key][position]
        return settings

    def replay(self, index: int, settings: Table) -> None:
        """Takes in a setting that was chosen before a resume."""
        params = {key: settings[key] for key in self._grid.space}
        for key, values in self._grid.space.items():
            if isinstance(values, list):
                params[key] = values.index(settings[key])
        self._study.enqueue_trial(params)
        self._open(index, self._study.ask(self._space))

    def _open(self, index: int, trial: Any) -> None:
        self._tried_params.append(trial.params)
        self._open_trials[index] = trial

    def _redrawn_until_new(self, trial: Any) -> Any:
        """Returns this trial or, if its settings have been tried, a random one.

        TPE returns to settings that did well, which with the same seeds would teach nothing.
        """
        usual_sampler = self._study.sampler
        self._study.sampler = self._random_sampler
        for _ in range(_MOST_REDRAWS):
            if trial.params not in self._tried_params:
                break
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            trial = self._study.ask(self._space)
        self._study.sampler = usual_sampler
        return trial

    def pruner(self, index: int) -> Callable[[int, Mapping[str, Any]], bool] | None:
        """Returns what tells a worker to give this setting up, if the sweep prunes."""
        if not self._grid.prune:
            return None
        return _Pruner(pickle.dumps(self._open_trials[index]), self._metric)

    def tell(
        self, index: int, curve: Mapping[int, float], value: float | None, is_pruned: bool
    ) -> None:
        """Gives Optuna a setting's result. One without a value was pruned, or has failed."""
        trial = self._open_trials.pop(index)
        states = self._optuna.trial.TrialState
        for epoch, point in curve.items():
            trial.report(point, epoch)
        if value is not None:
            self._study.tell(trial, value)
        elif is_pruned:
            self._study.tell(trial, state=states.PRUNED)
        else:
            self._study.tell(trial, state=states.FAIL)


@dataclass
class _Pruner:
    """Decides in the worker, on a copy of the study as it was when the trial began."""

    pickled: bytes
    metric: str
    trial: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # On arrival, not in the first trial: importing Optuna keeps tracebacks, which would
        # keep that trial's frames and tensors for good.
        vars(self).update(state, trial=pickle.loads(state["pickled"]))

    def __call__(self, epoch: int, metrics: Mapping[str, Any]) -> bool:
        if metrics.get(self.metric) is None:
            return False
        self.trial.report(metrics[self.metric], epoch)
        return bool(self.trial.should_prune())
