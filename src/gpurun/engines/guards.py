"""Asks Dynamo whether a forward pass is the same at every step, and compiles nothing.

Dynamo traces the model and the loss once, and keeps guards on all that the code has read. The
traced graph never runs: reaching it shows that the guards hold, and which tensors it would take.
"""

import copy
import random
import re
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gpurun.data.batches import mapped
from gpurun.engines import Declined
from gpurun.engines.static_models import has_global_hooks
from gpurun.optim.learner import Learner
from gpurun.process.silence import silenced
from gpurun.runtime.randomness import Generators


class _Reached(Exception):
    """Raised in place of running the traced graph. Its arguments are the graph's inputs."""


def _reach(*inputs: Any) -> NoReturn:
    raise _Reached(*inputs)


def _forward_pass(learner: Learner, batch: Any) -> Any:
    """Computes the loss. This is the function that Dynamo traces."""
    if not torch.compiler.is_compiling():
        raise Declined("Dynamo is switched off")
    # A copy, so that a batch which the model stores is an output of the graph too.
    scored = learner.score(mapped(torch.clone, batch))
    return sum(scored.scalars.values())


class _Tracer:
    """Has Dynamo trace the forward pass, and notes what Dynamo reports."""

    def __init__(self) -> None:
        from torch import _dynamo

        self.outputs: int | None = None
        """How many tensors leave the graph."""
        self.hidden_state: str | None = None
        """An object that the code reads, and whose state no guard covers."""
        self.changed = "something that the step reads"
        """What the latest failed guard was about."""
        self._guarded_names: list[str] = []
        # Dynamo remembers modules by name, and would guard an earlier run's copy of a user's file.
        _dynamo.symbolic_convert._import_module.cache_clear()
        # It keeps those modules among a function's globals, and a few graphs on its code.
        fresh_function = FunctionType(_forward_pass.__code__.replace(), dict(globals()))
        self.traced = _dynamo.optimize(
            self._take_graph,
            nopython=True,
            dynamic=False,
            guard_filter_fn=self._keep_guards,
            guard_fail_fn=self._note_failure,
        )(fresh_function)

    def _take_graph(self, module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        """Stands in for Dynamo's compiler: it counts the graph's outputs, and compiles nothing."""
        if self.outputs is not None:
            raise Declined("it was traced again")
        self.outputs = len(module.graph.output_node().all_input_nodes)
        return _reach

    def _keep_guards(self, guards: list[Any]) -> list[bool]:
        """Keeps every guard, notes what it is about, and declines a hidden state."""
        for guard in guards:
            self._guarded_names.append(_as_written(guard.name))
            if guard.has_value and isinstance(guard.value, random.Random | Iterator):
                self.hidden_state = _as_written(guard.name)
                # At once, since Dynamo's code would draw from it before it reaches the graph.
                raise Declined("it has a hidden state")
        return [True] * len(guards)

    def _note_failure(self, failure: Any) -> None:
        """Finds the longest guarded name that the failed guard's condition mentions."""
        first_line = failure.reason.partition("\n")[0]
        condition = _as_written(first_line.partition("#")[0])
        mentioned = [name for name in self._guarded_names if name and name in condition]
        if mentioned:
            self.changed = f"`{max(mentioned, key=len)}`"


def _as_written(expression: str) -> str:
    """Returns Dynamo's expression, with its paths spelled as the user's code would."""
    plain = re.sub(r"(L\['learner'\]|learner|G\[.*?\])\.", "", expression)
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", plain)


class Guards:
    """Tells whether the model and the loss would still do what they did when they were traced."""

    def __init__(self, learner: Learner, batch: Any) -> None:
        """Traces them on this batch, or raises Declined."""
        from torch import _dynamo

        # The layout of dropout's masks is gpurun's own affair, and never changes.
        self._learner = copy.copy(learner)
        self._learner.orders_masks = False
        self._batch = batch
        self._tracer = _Tracer()
        self._classes = _classes_in(learner.model)
        self._methods = _methods_of(self._classes)
        with (
            _dynamo.config.patch(skip_nnmodule_hook_guards=False),
            silenced(),
            Generators().preserved(),
        ):
            random_state = random.getstate()
            try:
                self.inputs = self._graph_inputs()
                """Every tensor that the forward pass reads, registered with the model or not."""
                self._facts = self._facts_of(self.inputs)
            except Exception as error:
                if self._tracer.hidden_state:
                    raise Declined(f"the step draws from `{self._tracer.hidden_state}`") from None
                raise Declined(_why_untraceable(error)) from None
            if random.getstate() != random_state:
                raise Declined("the step draws from Python's `random`")
        if self._tracer.outputs != 1:
            raise Declined("the step stores a tensor, as `self.last = x` and `spectral_norm` do")
        if any(map(_has_hook, self.inputs)):
            raise Declined("a parameter has a hook")
        self._check_what_dynamo_assumes()

    def check(self) -> None:
        """Raises Declined if anything that the forward pass reads has changed."""
        self._check_what_dynamo_assumes()
        try:
            inputs = self._graph_inputs()
        except Exception:
            raise Declined(f"{self._tracer.changed} has changed") from None
        if self._facts_of(inputs) != self._facts:
            raise Declined("a tensor that the step reads has been replaced, frozen or changed")

    def _check_what_dynamo_assumes(self) -> None:
        if has_global_hooks():
            raise Declined("a hook is set for all modules")
        if _methods_of(self._classes) != self._methods:
            raise Declined("a method of one of the model's classes has been replaced")

    def _graph_inputs(self) -> list[Tensor]:
        """Calls the traced function, and returns the tensors that its graph would take."""
        try:
            self._tracer.traced(self._learner, self._batch)
        except _Reached as reached:
            return [value for value in reached.args if isinstance(value, Tensor)]
        raise Declined("it found no graph")

    def _facts_of(self, inputs: list[Tensor]) -> list[Any]:
        """Returns what a replay relies on, and Dynamo does not guard."""
        facts: list[Any] = []
        for tensor in inputs:
            if tensor.device.type == self._learner.device.type:
                facts.append((tensor.data_ptr(), tensor.requires_grad, _has_hook(tensor)))
            else:
                # A replay has the values of a CPU tensor built in.
                facts.append(tensor.tolist())
        return facts


def _classes_in(model: nn.Module) -> set[type]:
    """Returns the classes of the model's modules, and their bases below nn.Module."""
    classes: set[type] = set()
    for module in model.modules():
        classes.update(type(module).__mro__)
    return classes - {nn.Module, object}


def _methods_of(classes: set[type]) -> list[Any]:
    methods: list[Any] = []
    for kind in classes:
        methods += filter(callable, vars(kind).values())
    return methods


def _has_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _why_untraceable(error: Exception) -> str:
    """Words Dynamo's error, with the user's line where Dynamo gives it."""
    message = str(error) or repr(error)
    cause = message.splitlines()[0].rstrip(".")
    frames = getattr(error, "real_stack", None)
    if frames and frames[-1].line:
        return f"Dynamo cannot trace `{frames[-1].line:.50}`: {cause}"
    return f"Dynamo cannot trace the step: {cause}"
