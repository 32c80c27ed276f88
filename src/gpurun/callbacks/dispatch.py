"""Calls a run's callbacks, and keeps the user's from disturbing the training by accident."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpurun.callbacks.changes import Structure, fingerprint, keeping_rates, only_reading, structure
from gpurun.callbacks.run_view import RunView
from gpurun.contract.callback import Callback
from gpurun.contract.errors import RunError
from gpurun.contract.messages import warn
from gpurun.model.carried import moved_to, paths_on
from gpurun.model.state import copy_of_weights, evaluating, train_except
from gpurun.optim.optimizers import Optimizer
from gpurun.process.explain import explain
from gpurun.runtime.randomness import derive
from gpurun.runtime.runtime import Runtime
from gpurun.store.checkpoints import digest

HOOKS = ("on_start", "on_step", "on_scored", "on_evaluation", "scoring", "on_finish")
_UNGUARDED = nullcontext()


class CallbackFailed(RunError):
    """A callback has raised an error.

    This is raised between steps, where the run's state is whole and can be saved.
    """


class Rebuilt(RunError):
    """A callback has changed what the model or optimizer is made of, so no checkpoint would fit."""


def overrides(callback: Callback, method: str) -> bool:
    """Whether the callback has a method of this name other than Callback's own."""
    function = getattr(getattr(callback, method), "__func__", None)
    return function is not getattr(Callback, method)


@dataclass
class Named:
    """A callback that the experiment names."""

    name: str
    callback: Callback
    is_users: bool = False
    """It is the user's code, not a plugin's."""
    restored_digest: str | None = None
    """Of the state that a checkpoint gave it."""
    unsaved: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints that its attributes had at the checkpoint, if it has no state_dict."""


class Callbacks:
    """Calls the core's callbacks directly, and the experiment's under guard.

    Each of the experiment's gets a random stream of its own. Its failure is kept until the run can
    be saved, and is shared with the other ranks.
    """

    def __init__(
        self,
        run: RunView,
        runtime: Runtime,
        seed: int,
        core: Sequence[Callback],
        named: Sequence[Named],
        scheduled: Sequence[Optimizer],
        holds_to_promises: bool,
    ) -> None:
        """Sorts the callbacks by their hooks. `scheduled` are the optimizers with a scheduler."""
        self._scheduled = scheduled
        self._holds_to_promises = holds_to_promises
        self.run = run
        self._runtime = runtime
        self._seed = seed
        self._named = named
        self._core_by_hook: dict[str, list[Callback]] = {}
        self._indices_by_hook: dict[str, list[int]] = {}
        """Of the named callbacks that have each hook."""
        for hook in HOOKS:
            self._core_by_hook[hook] = [each for each in core if overrides(each, hook)]
            self._indices_by_hook[hook] = [
                index for index, each in enumerate(named) if overrides(each.callback, hook)
            ]
        self.follow_steps = bool(self._core_by_hook["on_step"] or self._indices_by_hook["on_step"])
        self.swap_weights = bool(self._indices_by_hook["scoring"])
        """The weights that are scored may be others than those that train."""
        self.may_change_the_model = not all(each.callback.reads_only for each in named)
        self._failures: list[RunError] = []
        self._channels_last: list[Tensor] = []
        if not self.may_change_the_model:
            self._channels_last = _channels_last_weights(run.model)

    def start(self) -> None:
        """Calls `on_start`, and warns of a callback that a resume has not restored."""
        self.call("on_start")
        self.raise_failure()
        for each in self._named:
            # Also shows a state that cannot be saved, before any work is done.
            saved = self._state_of(each)
            if each.restored_digest not in (None, digest(saved["state"])):
                warn(
                    f"on_start of the callback {each.name} changed the state that was just "
                    "restored, so the run may differ from one that never stopped."
                )
            current = saved["unsaved"]
            lost = [name for name, stored in each.unsaved.items() if current.get(name) != stored]
            if lost:
                warn(
                    f"The callback {each.name} has no state_dict, so it has forgotten "
                    f"{', '.join(lost)}, and the run may differ from one that never stopped."
                )

    def call(self, hook: str) -> None:
        self.call_core(hook)
        self.call_named(hook)

    def call_core(self, hook: str) -> None:
        for callback in self._core_by_hook[hook]:
            getattr(callback, hook)(self.run)

    def call_named(self, hook: str) -> None:
        """Calls the experiment's callbacks.

        A failure waits for `raise_failure`, so that the step's other work gets done.
        """
        indices = self._indices_by_hook[hook]
        if not indices:
            return
        failures_before = len(self._failures)
        for index in indices:
            method = getattr(self._named[index].callback, hook)
            self._attempt(index, hook, partial(method, self.run))
        self._share_failures(failures_before)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Enters each callback's `scoring`, in which it may put other weights in the model."""
        indices = self._indices_by_hook["scoring"]
        if not indices:
            yield
            return
        failures_before = len(self._failures)
        model = self.run.model
        trained_weights = None
        if self.may_change_the_model:
            trained_weights = copy_of_weights(model)
        with ExitStack() as exits:
            for index in indices:
                # A stack for each, so that it always ends as usual and cannot swallow an error.
                stack = ExitStack()
                exits.callback(self._attempt, index, "scoring", stack.close)
                self._attempt(index, "scoring", partial(self._enter_scoring, index, stack))
            # Scores without one of them would be those of other weights.
            all_entered = not self._share_failures(failures_before)
            if all_entered:
                yield
        has_failed = self._share_failures(failures_before)
        if has_failed and trained_weights and isinstance(self._failures[0], CallbackFailed):
            # The one that failed may have left its own tensors in the model, so no copy in place.
            for name, tensor in model.state_dict(keep_vars=True).items():
                tensor.data = trained_weights[name]
        if not all_entered:
            self.raise_failure()

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def raise_failure(self) -> None:
        """Raises the first failure that has been kept, if there is one."""
        if self._failures:
            raise self._failures[0]

    def state_dict(self) -> dict[str, Any]:
        return {"states": [self._state_of(each) for each in self._named]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["states"]) != len(self._named):
            raise RunError("its callbacks are not those that the checkpoint was saved with")
        for each, saved in zip(self._named, state["states"], strict=True):
            each.restored_digest = digest(saved["state"])
            each.unsaved = saved["unsaved"]
            restored = moved_to(saved["state"], saved["on_device"], self.run.device)
            with self._blaming(each, "load_state_dict"):
                each.callback.load_state_dict(restored)
        self.run.take_logged()

    def _state_of(self, each: Named) -> dict[str, Any]:
        """Returns a callback's entry in a checkpoint."""
        with self._blaming(each, "state_dict"):
            state = dict(each.callback.state_dict())
            on_device = paths_on(state, self.run.device)
        return {"state": state, "on_device": on_device, "unsaved": self._unsaved(each.callback)}

    def _unsaved(self, callback: Callback) -> dict[str, str]:
        """Fingerprints the attributes of a callback that may change the run and saves nothing."""
        if callback.reads_only or overrides(callback, "state_dict"):
            return {}
        model = self.run.model
        restored = {id(part) for part in (*model.modules(), *model.parameters())}
        return {name: fingerprint(value, restored) for name, value in vars(callback).items()}

    def _enter_scoring(self, index: int, stack: ExitStack) -> None:
        returned: Any = self._named[index].callback.scoring(self.run)
        if inspect.isgenerator(returned):
            # A method that yields is meant as a context manager, with or without the decorator.
            stack.enter_context(contextmanager(lambda: returned)())
        else:
            stack.enter_context(returned)

    def _attempt(self, index: int, hook: str, action: Callable[[], object]) -> None:
        """Runs one call of a callback, and keeps its failure.

        It runs under the callback's own random stream, which is the same on every rank.
        """
        each = self._named[index]
        model = self.run.model
        generators = self._runtime.generators
        in_eval_mode = [module for module in model.modules() if not module.training]
        structure_before = None
        guard: AbstractContextManager[None] = _UNGUARDED
        if each.callback.reads_only:
            guard = self._reading()
        elif hook != "on_finish":
            # Taken for each call, since the model may change itself in a step.
            structure_before = structure(self.run)
        also_raised = ""
        try:
            with (
                self._blaming(each, hook),
                self._promises(each, hook),
                generators.preserved(),
                guard,
            ):
                generators.seed(derive(self._seed, f"callback {index} {hook}", self.run.step))
                action()
        except CallbackFailed as failure:
            self._failures.append(failure)
            also_raised = f"\nIn the same call, {failure}"
        if structure_before:
            self._check_structure(each, structure_before, also_raised)
        if not model.training:
            # It has called model.eval() to sample, and the training must not go on so.
            train_except(model, in_eval_mode)

    def _promises(self, each: Named, hook: str) -> AbstractContextManager[None]:
        """Returns what refuses a change in this call that the training would not follow."""
        if hook == "on_finish" or not self._holds_to_promises:
            return _UNGUARDED
        if not each.callback.reads_only:
            return keeping_rates(self._scheduled)
        is_a_power_of_two = self.run.step.bit_count() <= 1
        return only_reading(self.run, hook != "on_step" or is_a_power_of_two)

    def _check_structure(self, each: Named, before: Structure, also_raised: str) -> None:
        changed = [name for name, _ in before ^ structure(self.run)]
        if changed:
            message = (
                f"the callback {each.name} has added, resized, replaced or removed {min(changed)}, "
                f"which a resumed run would not know of. Do that where it is built.{also_raised}"
            )
            self._failures.insert(0, Rebuilt(message))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Puts the model in eval mode, and in the usual layout, on which a `.view` works."""
        originals = [weight.data for weight in self._channels_last]
        for weight in self._channels_last:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        try:
            with evaluating(self.run.model):
                yield
        finally:
            for weight, original in zip(self._channels_last, originals, strict=True):
                weight.data = original

    @contextmanager
    def _blaming(self, each: Named, method: str) -> Iterator[None]:
        """Turns any error into a CallbackFailed that names the callback."""
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = explain(error, module=type(each.callback).__module__)
            raise CallbackFailed(
                f"the callback {each.name} failed in {method} at step {self.run.step}: {cause}"
            ) from error

    def _share_failures(self, failures_before: int) -> bool:
        """Makes all ranks stop or fail if one does. Returns whether one has newly failed."""
        ranks = self._runtime.ranks
        has_failed = len(self._failures) > failures_before
        if ranks.size == 1 or not any(ranks.largest(has_failed, bool(self.run.stopped_by))):
            return has_failed
        failure_here = self._failures[0] if has_failed else None
        any_failed = False
        for reason, failure in ranks.gather((self.run.stopped_by, failure_here)):
            if reason:
                self.run.stop(reason)
            if failure:
                any_failed = True
                if not has_failed:
                    self._failures.append(type(failure)(f"on another rank, {failure}"))
        return any_failed


def _channels_last_weights(model: nn.Module) -> list[Tensor]:
    weights = [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return [weight for weight in weights if weight.is_contiguous(memory_format=torch.channels_last)]
