"""Calls a run's callbacks, and keeps the user's from disturbing the training by accident."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from gpurun.callbacks.fingerprints import Structure, fingerprint, structure
from gpurun.callbacks.run_view import RunView
from gpurun.contract.callback import Callback
from gpurun.contract.errors import RunError
from gpurun.contract.messages import warn
from gpurun.model.carried import paths_on, with_places
from gpurun.model.state import copy_of_weights, evaluating, train_except
from gpurun.process.explain import explain
from gpurun.runtime.randomness import derive
from gpurun.runtime.runtime import Runtime
from gpurun.store.checkpoints import digest

HOOKS = ("on_start", "on_step", "on_evaluation", "scoring", "on_finish")


class CallbackFailed(RunError):
    """Raised between steps, where the run's state is whole and can be saved."""


class Rebuilt(RunError):
    """A callback has changed what the model or optimizer is made of, so no checkpoint would fit."""


def overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


@dataclass
class Named:
    """A callback that the experiment names."""

    name: str
    callback: Callback
    is_users: bool = False
    """It is the user's code, not a plugin's."""
    restored_digest: str | None = None
    unsaved: Mapping[str, str] = field(default_factory=dict)
    """The fingerprints that its attributes had at the checkpoint, if it has no state_dict."""


class Callbacks:
    def __init__(
        self,
        run: RunView,
        runtime: Runtime,
        seed: int,
        core: Sequence[Callback],
        named: Sequence[Named],
    ) -> None:
        self.run, self._runtime, self._seed, self._named = run, runtime, seed, named
        self._core_by_hook = {h: [c for c in core if overrides(c, h)] for h in HOOKS}
        self._named_by_hook = {
            hook: [place for place, each in enumerate(named) if overrides(each.callback, hook)]
            for hook in HOOKS
        }
        self.follow_steps = bool(self._core_by_hook["on_step"] or self._named_by_hook["on_step"])
        self.may_change_the_model = not all(each.callback.reads_only for each in named)
        self._failures: list[RunError] = []
        self._channels_last = [
            m.weight
            for m in run.model.modules()
            if isinstance(m, torch.nn.Conv2d) and not self.may_change_the_model
            if m.weight.is_contiguous(memory_format=torch.channels_last)
        ]

    def start(self) -> None:
        self.call("on_start")
        self.raise_failure()
        for each in self._named:
            # Also shows a state that cannot be saved, before any work is done.
            now = self._saved(each)
            if each.restored_digest not in (None, digest(now["state"])):
                warn(
                    f"on_start of the callback {each.name} changed the state that was just "
                    "restored, so the run may differ from one that never stopped."
                )
            if lost := [n for n, then in each.unsaved.items() if now["unsaved"].get(n) != then]:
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
        """A failure waits for `raise_failure`, so that the step's other work gets done."""
        if places := self._named_by_hook[hook]:
            earlier = len(self._failures)
            for place in places:
                method = getattr(self._named[place].callback, hook)
                self._attempt(place, hook, partial(method, self.run))
            self._agree(earlier)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        if not (places := self._named_by_hook["scoring"]):
            yield
            return
        earlier, model = len(self._failures), self.run.model
        live = copy_of_weights(model) if self.may_change_the_model else None
        with ExitStack() as entered:
            for place in places:
                # Its own stack, so that it always ends as usual and cannot swallow an error.
                own = ExitStack()
                entered.callback(self._attempt, place, "scoring", own.close)
                self._attempt(place, "scoring", partial(self._enter_scoring, place, own))
            # Scores without one of them would be those of other weights.
            if is_entered := not self._agree(earlier):
                yield
        if self._agree(earlier) and live and isinstance(self._failures[0], CallbackFailed):
            # The one that failed may have left its own tensors in the model, so no copy in place.
            for name, tensor in model.state_dict(keep_vars=True).items():
                tensor.data = live[name]
        if not is_entered:
            self.raise_failure()

    def raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def state_dict(self) -> dict[str, Any]:
        return {"states": [self._saved(each) for each in self._named]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["states"]) != len(self._named):
            raise RunError("its callbacks are not those that the checkpoint was saved with")
        for each, saved in zip(self._named, state["states"], strict=True):
            each.restored_digest, each.unsaved = digest(saved["state"]), saved["unsaved"]
            own = with_places(saved["state"], saved["on_device"], self.run.device)
            with self._blaming(each, "load_state_dict"):
                each.callback.load_state_dict(own)
        self.run.take_logged()

    def _saved(self, each: Named) -> dict[str, Any]:
        with self._blaming(each, "state_dict"):
            state = dict(each.callback.state_dict())
            on_device = paths_on(state, self.run.device)
        return {"state": state, "on_device": on_device, "unsaved": self._unsaved(each.callback)}

    def _unsaved(self, callback: Callback) -> dict[str, str]:
        if callback.reads_only or overrides(callback, "state_dict"):
            return {}
        restored = {*map(id, self.run.model.modules()), *map(id, self.run.model.parameters())}
        return {name: fingerprint(value, restored) for name, value in vars(callback).items()}

    def _enter_scoring(self, place: int, stack: ExitStack) -> None:
        made: Any = self._named[place].callback.scoring(self.run)
        # A method that yields is meant as a context manager, with or without the decorator.
        stack.enter_context(contextmanager(lambda: made)() if inspect.isgenerator(made) else made)

    def _attempt(self, place: int, hook: str, action: Callable[[], object]) -> None:
        """Under the callback's own random stream, which is the same on every rank."""
        each, model, generators = self._named[place], self.run.model, self._runtime.generators
        in_eval_mode = [module for module in model.modules() if not module.training]
        # Taken for each call, since the model may change itself in a step.
        before = None if each.callback.reads_only or hook == "on_finish" else structure(self.run)
        raised = ""
        try:
            with (
                self._blaming(each, hook),
                generators.preserved(),
                self._reading() if each.callback.reads_only else nullcontext(),
            ):
                generators.seed(derive(self._seed, f"callback {place} {hook}", self.run.step))
                action()
        except CallbackFailed as failure:
            self._failures.append(failure)
            raised = f"\nIn the same call, {failure}"
        if before:
            self._check_structure(each, before, raised)
        if not model.training:
            # It has called model.eval() to sample, and the training must not go on so.
            train_except(model, in_eval_mode)

    def _check_structure(self, each: Named, before: Structure, raised: str) -> None:
        if odd := [name for name, _ in before ^ structure(self.run)]:
            message = (
                f"the callback {each.name} has added, resized, replaced or removed {min(odd)}, "
                f"which a resumed run would not know of. Do that where it is built.{raised}"
            )
            self._failures.insert(0, Rebuilt(message))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """The model in eval mode and in the usual layout, on which a `.view` works."""
        kept = [parameter.data for parameter in self._channels_last]
        for parameter in self._channels_last:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        try:
            with evaluating(self.run.model):
                yield
        finally:
            for parameter, data in zip(self._channels_last, kept, strict=True):
                parameter.data = data

    @contextmanager
    def _blaming(self, each: Named, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = explain(error, module=type(each.callback).__module__)
            raise CallbackFailed(
                f"the callback {each.name} failed in {method} at step {self.run.step}: {cause}"
            ) from error

    def _agree(self, earlier_failures: int) -> bool:
        """Makes all ranks stop or fail if one does. Returns whether one has newly failed."""
        failed, ranks = len(self._failures) > earlier_failures, self._runtime.ranks
        if ranks.size == 1 or not any(ranks.largest(failed, bool(self.run.stopped_by))):
            return failed
        own = self.run.stopped_by, self._failures[0] if failed else None
        reasons, errors = zip(*ranks.gather(own), strict=True)
        for reason in filter(None, reasons):
            self.run.stop(reason)
        if not failed:
            self._failures += [type(e)(f"on another rank, {e}") for e in errors if e]
        return any(errors)
