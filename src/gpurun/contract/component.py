"""How a plugin describes a component and its options."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic

Lazy = Callable[..., Any] | str


class Options(pydantic.BaseModel):
    """A component's keys in the experiment file.

    Unknown keys are errors. A `pathlib.Path` field arrives absolute. A field's docstring is
    its help text. No field may be called `name`. A field of the type `Any` also takes an object
    from Python, such as a DataFrame.
    """

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )


@dataclass(frozen=True, kw_only=True)
class Component:
    """A named part that a plugin offers, such as a model, a loss or a callback.

    Each function is a callable, or a "module:attribute" string that is imported only when used.
    """

    name: str
    summary: str
    build: Lazy
    options: type[Options] = Options
    objective: Lazy | None = None
    """A model's own `objective(model, batch)`. train.loss replaces it, unless it has a parameter
    `loss`, which then gets that."""
    prepare: Lazy | None = None
    """A model's `prepare(model, batches)`, which sees the training rows once, on the CPU. Keep what
    it finds in buffers, since it is not called where stored weights follow."""
    loss: str | None = None
    """The loss that suits a model's outputs, where the task's default does not."""
    defaults: Mapping[str, Any] | Lazy | None = None
    """A model's defaults for the other tables, or a function of its options that gives them.

    `dataset` applies if the data set has all of its options, and so does an optimizer's table
    without a `name`. `resize`, and `normalize` with numbers, apply only to images with a
    `Data.divisor`. The tables for training apply if the file has [train]. `train` may have both
    `steps` and `epochs`, or both `evaluate_every_` keys, and the run then takes the longer.
    """
    read: Lazy | None = None
    """A data set's `read(state, inputs)`, which turns raw inputs into rows for `predict`."""
    prefetch: Lazy | None = None
    """A data set's `prefetch(options, context)`, which may start reading while torch imports."""
    direction: Literal["max", "min"] | None = None
    """Which way a metric is better. Choosing by the metric needs it."""
    choices: Mapping[str, Lazy] = field(default_factory=dict, hash=False)
    """Provisional: for an option such as `architecture`, a function that lists its values. Whoever
    gives one of them as a component's name is told what to write. Only that error calls it."""


def load_callable(target: Lazy) -> Callable[..., Any]:
    """Returns the function, and imports it first if it is named as "module:attribute"."""
    if not isinstance(target, str):
        return target
    loaded: Callable[..., Any] = pkgutil.resolve_name(target)
    return loaded


def takes_context(function: Callable[..., Any]) -> bool:
    """Tells whether a function asks for a Context, after its two usual parameters.

    A `context` with a number for its default is a length, as in a language model.
    """
    parameters = list(inspect.signature(function).parameters.values())
    for parameter in parameters[2:]:
        if parameter.name == "context":
            return parameter.default in (parameter.empty, None)
    return False
