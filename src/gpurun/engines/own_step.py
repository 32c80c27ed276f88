"""Calls the user's `step(model, batch, update)`, in place of the usual step."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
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
        optimizers = learner.optimizers.by_name
        self.idle = {name for name, optimizer in optimizers.items() if optimizer.parameters}
        """The optimizers that have not stepped yet."""
        self.has_cleared_others = False
        """It has thrown away gradients from a `backward()` of the step function's own."""
        self._learner = learner
        self._phase = phase
        self._applied: dict[str, tuple[int, int]] = {}
        """The id and the version of each gradient that this step has applied."""
        self._autocast = autocast(learner.device, learner.precision)

    def begin(self, step: int) -> None:
        self.step = step
        self.latest_loss = None
        self._applied = {}
        self._learner.forget_gradients()

    def __call__(self, loss: Tensor, name: str | None = None, retain_graph: bool = False) -> None:
        """Clears, backpropagates, clips and steps the optimizer of that name, or else every one."""
        learner = self._learner
        self._check_name(name)
        loss = one_number("update: the loss", loss)
        learner.adopt_unfrozen()
        parameters = learner.parameters
        if name is not None:
            parameters = learner.optimizers.by_name[name].parameters
        self._clear_gradients(parameters)
        self.latest_loss = loss.detach()
        trainable = [parameter for parameter in parameters.values() if parameter.requires_grad]
        if not trainable:
            return
        inputs = None
        if len(parameters) != len(learner.parameters):
            # The other optimizers' gradients are then neither computed nor touched.
            inputs = trainable
        with self._without_autocast():
            with self._phase("backward"):
                learner.backward(loss, inputs=inputs, retain_graph=retain_graph)
            gradients = {key: p.grad for key, p in parameters.items() if p.grad is not None}
            if not gradients:
                raise InputError(
                    f"update: the loss does not depend on the parameters of {name or 'the model'}. "
                    "Look for a .detach() too many, or for swapped names."
                )
            with self._phase("update"):
                learner.update(gradients)
        # A fused step hides its writes, and a kept graph would then run back through new weights.
        torch.autograd.graph.increment_version([parameters[key] for key in gradients])
        self._note_applied(gradients)

    def _check_name(self, name: str | None) -> None:
        known = self._learner.optimizers.by_name
        if name is not None and name not in known:
            raise InputError(
                f"update: there is no optimizer {name!r:.60}. "
                f"{suggest(str(name), known)} Each is a table: [optimizers.{name}]."
            )

    def _clear_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        """Clears the gradients, and notes if one of them has not been applied."""
        for key, parameter in parameters.items():
            gradient = parameter.grad
            if gradient is not None and self._applied.get(key) != (id(gradient), gradient._version):
                self.has_cleared_others = True
            parameter.grad = None

    def _without_autocast(self) -> AbstractContextManager[object]:
        if self._autocast:
            return self._autocast(enabled=False)
        return nullcontext()

    def _note_applied(self, gradients: Mapping[str, Tensor]) -> None:
        for key, gradient in gradients.items():
            self._applied[key] = (id(gradient), gradient._version)
        if self.idle:
            optimizer_names = self._learner.optimizers.name_by_parameter
            self.idle -= {optimizer_names[key] for key in gradients}


class OwnStep(Engine):
    """Hands each batch to the step function, and logs what that returns."""

    name = "eager"

    def __init__(
        self,
        function: Callable[..., Any],
        learner: Learner,
        batch_source: BatchSource,
        total_steps: int,
        phase: Phase = nullcontext,
    ) -> None:
        self._function = function
        self._learner = learner
        self._batch_source = batch_source
        self._phase = phase
        self._update = Update(learner, phase)
        self._autocast = autocast(learner.device, learner.precision)
        self._steps_until_check = min(total_steps, _MOST_IDLE_STEPS)

    def step(self, step: int) -> Scalars:
        learner = self._learner
        with self._phase("data"):
            (batch,) = self._batch_source.batches(step)
        self._update.begin(step)
        keywords = {}
        if learner.carried:
            keywords["state"] = learner.carried.values
        with self._phase("forward"), self._with_autocast():
            returned = self._function(learner.model, batch.data, self._update, **keywords)
        if learner.carried:
            detach_all(learner.carried.values)
        self._steps_until_check -= 1
        if self._steps_until_check == 0:
            self._warn_of_mistakes()
        if returned is None:
            returned = self._update.latest_loss
        return self._scalars(returned)

    def _with_autocast(self) -> AbstractContextManager[object]:
        if self._autocast:
            return around_a_loss(self._autocast)
        return nullcontext()

    def _warn_of_mistakes(self) -> None:
        if self._update.idle:
            names = ", ".join(map(repr, sorted(self._update.idle)))
            warn(f"The step function has not yet updated with the optimizer {names}.")
        if self._update.has_cleared_others:
            warn(
                "The step function calls backward() itself, and `update` clears those gradients. "
                "If they should count, give `update` the sum of the losses."
            )

    def _scalars(self, returned: Any) -> Scalars:
        """Turns what the step function returned into tensors of one number, on the device."""
        if not isinstance(returned, Mapping):
            returned = {"loss": returned}
        dtype = self._batch_source.preprocessor.dtype
        device = self._learner.device
        scalars = {}
        for name, value in returned.items():
            if isinstance(value, Real):
                scalars[str(name)] = torch.full((), float(value), dtype=dtype, device=device)
            elif value is not None and name not in ("output", "target"):
                number = one_number(f"train.step_function's {name!r}", value)
                scalars[str(name)] = number.detach().to(device, dtype, copy=True)
        return scalars
