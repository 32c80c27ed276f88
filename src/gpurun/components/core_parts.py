"""The core's own losses, metrics, optimizers and schedulers, offered through the plugin hooks.

They live here, not in gpurun_builtin, because the engines have fast paths for them.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from gpurun.contract.component import Component, Options, load_callable
from gpurun.contract.hooks import hookimpl

# The ranges of numbers that the core's keys take.
Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Direction = Literal["max", "min"]


class Optimizer(Options):
    lr: NotNegative = 1e-3
    """The learning rate; with a scheduler, its highest value."""
    weight_decay: NotNegative = 0.0
    """As in torch.optim."""


class Sgd(Optimizer):
    momentum: NotNegative = 0.0
    """As in torch.optim."""
    dampening: NotNegative = 0.0
    """As in torch.optim."""
    nesterov: bool = False
    """As in torch.optim."""

    def model_post_init(self, context: Any, /) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")


class Adam(Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """As in torch.optim."""
    eps: Positive = 1e-8
    """As in torch.optim."""
    amsgrad: bool = False
    """As in torch.optim."""


class AdamW(Adam):
    weight_decay: NotNegative = 0.01
    """Decoupled, as in torch.optim.AdamW."""


class StepDecay(Options):
    every_epochs: Count = 1
    """Epochs between drops."""
    every_steps: Count | None = None
    """In place of every_epochs."""
    gamma: Positive = 0.1
    """What the rate is multiplied by."""

    def model_post_init(self, context: Any, /) -> None:
        if self.every_steps and self.every_epochs != 1:
            raise ValueError("give every_epochs or every_steps, not both")


class Cosine(Options):
    min_lr: NotNegative = 0.0
    """The rate after the last step."""


class Linear(Options):
    min_lr: NotNegative = 0.0
    """The rate after the last step."""


class OneCycle(Options):
    warmup_fraction: float = Field(0.3, gt=0, lt=1)
    """Share of the steps in which the rate rises to optimizer.lr."""
    div_factor: Positive = 25.0
    """The first rate is optimizer.lr divided by this."""
    final_div_factor: Positive = 1e4
    """The last rate is the first divided by this."""
    cycle_momentum: bool = True
    """Move the momentum, or Adam's first beta, from 0.95 to 0.85 and back."""


class Plateau(Options):
    metric: str | None = None
    """Default: validation_loss, or train_loss without validation rows."""
    direction: Direction | None = None
    """For a number of your own, whether max or min is better."""
    patience_epochs: int = Field(10, ge=0)
    """Under train.evaluate_every_steps, it counts evaluations."""
    factor: float = Field(0.1, gt=0, lt=1)
    """What the rate is multiplied by."""
    min_lr: NotNegative = 0.0
    """The lowest rate."""


class Weighted(Options):
    class_weights: Any = None
    """The word "balanced", or a number for each class."""

    def model_post_init(self, context: Any, /) -> None:
        weights = self.class_weights
        if weights in (None, "balanced"):
            return
        if not (isinstance(weights, list) and all(map(_is_positive_number, weights))):
            raise ValueError('class_weights is "balanced" or a list of numbers above 0')


def _is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


class Nll(Weighted):
    ignore_index: int | None = None
    """A label that is left out of the loss and the metrics, such as padding."""


class CrossEntropy(Nll):
    label_smoothing: Fraction = 0.0
    """As in PyTorch."""


@dataclass(frozen=True)
class _Build:
    """A component's `build`, which imports its module, and so torch, only when called."""

    module: str
    name: str

    def __call__(self, options: Options, argument: Any) -> Any:
        build = load_callable(f"gpurun.{self.module}:build")
        return build(self.name, options, argument)


def _component(module: str, name: str, summary: str, **more: Any) -> Component:
    return Component(name=name, summary=summary, build=_Build(module, name), **more)


@hookimpl
def gpurun_losses() -> list[Component]:
    loss = partial(_component, "model.losses")
    return [
        loss("cross-entropy", "For class labels, from logits", options=CrossEntropy),
        loss("nll", "For class labels, from log-probabilities", options=Nll),
        loss("bce-with-logits", "For yes or no, from logits", options=Weighted),
        loss("mse", "Mean squared error"),
        loss("mae", "Mean absolute error"),
        loss("model", "What the model returns when it is given the whole batch"),
    ]


@hookimpl
def gpurun_metrics() -> list[Component]:
    metric = partial(_component, "evaluation.metrics")
    return [
        metric("accuracy", "The share of right labels", direction="max"),
        metric("balanced-accuracy", "The mean recall of the classes", direction="max"),
        metric("macro-f1", "The mean F1 score of the classes", direction="max"),
        metric("auc", "The area under the ROC curve, a mean over the classes", direction="max"),
        metric("dice", "The Dice score of the foreground, or the classes' mean", direction="max"),
        metric("iou", "Intersection over union, of the same classes as dice", direction="max"),
        metric("top-5-accuracy", "The share of labels among the five likeliest", direction="max"),
        metric("perplexity", "e to the mean cross-entropy of a label", direction="min"),
        metric("mae", "Mean absolute error", direction="min"),
        metric("rmse", "Root mean squared error", direction="min"),
        metric("r2", "The share of the variance that is explained", direction="max"),
    ]


@hookimpl
def gpurun_optimizers() -> list[Component]:
    optimizer = partial(_component, "optim.optimizers")
    return [
        optimizer("sgd", "Stochastic gradient descent", options=Sgd),
        optimizer("adam", "Adam", options=Adam),
        optimizer("adamw", "Adam with decoupled weight decay", options=AdamW),
    ]


@hookimpl
def gpurun_schedulers() -> list[Component]:
    scheduler = partial(_component, "optim.schedules")
    return [
        scheduler("constant", "Keeps the rate, as after a warm-up"),
        scheduler("linear", "Lowers the rate evenly", options=Linear),
        scheduler("step", "Lowers the rate every so many epochs or steps", options=StepDecay),
        scheduler("cosine", "Lowers the rate along half a cosine", options=Cosine),
        scheduler("one-cycle", "Raises the rate, then lowers it", options=OneCycle),
        scheduler("plateau", "Lowers the rate when a metric stalls", options=Plateau),
    ]
