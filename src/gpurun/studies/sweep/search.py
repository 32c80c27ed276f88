"""Chooses settings with Optuna. The sweep's folder is the record; the study is rebuilt from it."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpurun.config.source import Table
from gpurun.contract.errors import require
from gpurun.studies.sweep.plan import Plan

_DRAWS = 200


class Search:
    def __init__(self, plan: Plan, metric: str, direction: str, tried: int) -> None:
        """`tried` settings come from before a resume; the sampler must not draw them again."""
        self._optuna = optuna = require("optuna", "a search")
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._plan, self._metric = plan, metric
        self._space = {key: self._distribution(values) for key, values in plan.space.items()}
        self._study = optuna.create_study(
            direction="maximize" if direction == "max" else "minimize",
            sampler=optuna.samplers.TPESampler(seed=(plan.first_seed + tried) % 2**32),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
        )
        self._fallback = optuna.samplers.RandomSampler(seed=(plan.first_seed + tried) % 2**32)
        self._tried: list[Table] = []
        self._open: dict[int, Any] = {}

    def _distribution(self, values: Any) -> Any:
        kinds = self._optuna.distributions
        if isinstance(values, list):
            # By position, since Optuna's choices cannot be lists or tables.
            return kinds.CategoricalDistribution(range(len(values)))
        whole = isinstance(values["low"], int) and isinstance(values["high"], int)
        return (kinds.IntDistribution if whole else kinds.FloatDistribution)(**values)

    def ask(self, index: int, fixed: Table | None = None) -> Table:
        space = self._plan.space
        if fixed is not None:
            self._study.enqueue_trial(
                {
                    k: space[k].index(v) if isinstance(space[k], list) else v
                    for k, v in fixed.items()
                }
            )
        trial, sampler = self._study.ask(self._space), self._study.sampler
        # TPE returns to settings that did well, which with the same seeds would teach nothing.
        self._study.sampler = self._fallback
        for _ in range(_DRAWS if fixed is None else 0):
            if trial.params not in self._tried:
                break
            self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
            trial = self._study.ask(self._space)
        self._study.sampler = sampler
        self._tried.append(trial.params)
        self._open[index] = trial
        return {
            k: space[k][v] if isinstance(space[k], list) else v for k, v in trial.params.items()
        }

    def pruner(self, index: int) -> Callable[[int, Mapping[str, Any]], bool] | None:
        return _Pruner(pickle.dumps(self._open[index]), self._metric) if self._plan.prune else None

    def tell(
        self, index: int, curve: Mapping[int, float], value: float | None, pruned: bool
    ) -> None:
        trial, states = self._open.pop(index), self._optuna.trial.TrialState
        for epoch, point in curve.items():
            trial.report(point, epoch)
        if value is None:
            self._study.tell(trial, state=states.PRUNED if pruned else states.FAIL)
        else:
            self._study.tell(trial, value)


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
