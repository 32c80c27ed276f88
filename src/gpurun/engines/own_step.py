"""The user's `step(model, batch, update)`, in place of the usual step."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gpurun.contract.errors import InputError, suggest
from gpurun.contract.messages import warn
from gpurun.data.batch_source import BatchSource
from gpurun.engines.eager import Phase, Scalars
from gpurun.engines.engine import Engine
from gpurun.model.carried import detach_all
from gpurun.model.objective import one_number
from gpurun.model.precision import around_a_loss, autocast
from gpurun.optim.learner import Learner

# A GAN may update its generator only every few steps.
_MOST_IDLE_STEPS = 100


class Update:
    """What a step function gets as `update`."""

    def __init__(self, learner: Learner, phase: Phase) -> None:
        self.step = 0
        """The step's number, from 0."""
        self.latest_loss: Tensor | None = None
        self.idle = {name for name, o in learner.optimizers.by_name.items() if o.parameters}
        """The optimizers that have not stepped yet."""
        self.has_cleared_others = False
        """It has thrown away gradients from a `backward()` of the step function's own."""
        self._learner, self._phase = learner, phase
        self._used: dict[str, tuple[int, int]] = {}
        self._mixed = autocast(learner.device, learner.precision)

    def begin(self, step: int) -> None:
        self.step, self.latest_loss, self._used = step, None, {}
        self._learner.forget_gradients()

    def __call__(self, loss: Tensor, name: str | None = None, retain_graph: bool = False) -> None:
        """Clears, backpropagates, clips and steps the optimizer of that name, or else every one."""
        learner, optimizers = self._learner, self._learner.optimizers
        if name is not None and name not in optimizers.by_name:
            raise InputError(
                f"update: there is no optimizer {name!r:.60}. "
                f"{suggest(str(name), optimizers.by_name)} Each is a table: [optimizers.{name}]."
            )
        loss = one_number("update: the loss", loss)
        learner.adopt_unfrozen()
        own = learner.parameters if name is None else optimizers.by_name[name].parameters
        for key, parameter in own.items():
            if (left := parameter.grad) is not None:
                self.has_cleared_others |= self._used.get(key) != (id(left), left._version)
            parameter.grad = None
        self.latest_loss = loss.detach()
        if not (trainable := [parameter for parameter in own.values() if parameter.requires_grad]):
            return
        # The other optimizers' gradients are then neither computed nor touched.
        inputs = None if len(own) == len(learner.parameters) else trainable
        with self._mixed(enabled=False) if self._mixed else nullcontext():
            with self._phase("backward"):
                learner.backward(loss, inputs=inputs, retain_graph=retain_graph)
            gradients = {key: p.grad for key, p in own.items() if p.grad is not None}
            if not gradients:
                raise InputError(
                    f"update: the loss does not depend on the parameters of {name or 'the model'}. "
                    "Look for a .detach() too many, or for swapped names."
                )
            with self._phase("update"):
                learner.update(gradients)
        # A fused step hides its writes, and a kept graph would then run back through new weights.
        torch.autograd.graph.increment_version([own[key] for key in gradients])
        self._used |= {key: (id(each), each._version) for key, each in gradients.items()}
        if self.idle:
            self.idle -= {optimizers.owners[key] for key in gradients}


class OwnStep(Engine):
    name = "eager"

    def __init__(
        self,
        function: Callable[..., Any],
        learner: Learner,
        batch_source: BatchSource,
        total_steps: int,
        phase: Phase = nullcontext,
    ) -> None:
        self._function, self._learner, self._batch_source = function, learner, batch_source
        self._phase, self._update = phase, Update(learner, phase)
        self._mixed = autocast(learner.device, learner.precision)
        self._steps_until_check = min(total_steps, _MOST_IDLE_STEPS)

    def step(self, step: int) -> Scalars:
        learner, update = self._learner, self._update
        with self._phase("data"):
            (batch,) = self._batch_source.batches(step)
        update.begin(step)
        state = {"state": learner.carried.values} if learner.carried else {}
        with self._phase("forward"), around_a_loss(self._mixed) if self._mixed else nullcontext():
            returned = self._function(learner.model, batch.data, update, **state)
        if learner.carried:
            detach_all(learner.carried.values)
        self._steps_until_check -= 1
        if not self._steps_until_check:
            self._check_updates()
        return self._scalars(update.latest_loss if returned is None else returned)

    def _check_updates(self) -> None:
        if idle := ", ".join(map(repr, sorted(self._update.idle))):
            warn(f"The step function has not yet updated with the optimizer {idle}.")
        if self._update.has_cleared_others:
            warn(
                "The step function calls backward() itself, and `update` clears those gradients. "
                "If they should count, give `update` the sum of the losses."
            )

    def _scalars(self, returned: Any) -> Scalars:
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        dtype, device = self._batch_source.preprocessor.dtype, self._learner.device
        scalars = {}
        for name, value in named.items():
            if isinstance(value, Real):
                scalars[str(name)] = torch.full((), float(value), dtype=dtype, device=device)
            elif value is not None and name not in ("output", "target"):
                number = one_number(f"train.step_function's {name!r}", value)
                scalars[str(name)] = number.detach().to(device, dtype, copy=True)
        return scalars
