import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

Lazy = Callable[..., Any] | str


class Options(pydantic.BaseModel):
    """A component's keys in the experiment file.

    Unknown keys are errors. A `pathlib.Path` field arrives absolute. A field's docstring is
    its help text.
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
    """A model's own `objective(model, batch)`."""
    prepare: Lazy | None = None
    """A model's `prepare(model, batches)`, which sees the training rows once. Not on a restore."""
    loss: str | None = None
    """The loss that suits a model's outputs, where the task's default does not."""
    defaults: Mapping[str, Any] | Lazy | None = None
    """A model's defaults for the other tables, or a function of its options that gives them."""
    read: Lazy | None = None
    """A data set's `read(state, inputs)`, which turns raw inputs into rows for `predict`."""
    prefetch: Lazy | None = None
    """A data set's `prefetch(options, context)`, which may start reading while torch imports."""
    direction: Literal["max", "min"] | None = None
    """Which way a metric is better. Choosing by the metric needs it."""


def load_callable(target: Lazy) -> Callable[..., Any]:
    loaded: Callable[..., Any] = pkgutil.resolve_name(target) if isinstance(target, str) else target
    return loaded


def takes_context(function: Callable[..., Any]) -> bool:
    """A `context` with a number for its default is a length, as in a language model."""
    found = list(inspect.signature(function).parameters.values())[2:]
    return any(each.name == "context" and each.default in (each.empty, None) for each in found)
