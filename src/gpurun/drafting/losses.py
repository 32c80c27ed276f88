"""Finds a script's loss: by the call that computed it, or else by its value."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gpurun.config.layers import Table
from gpurun.data.batches import leaves
from gpurun.drafting.draft import Unknown
from gpurun.drafting.names import Names, construction_options, options_of
from gpurun.drafting.watching import Call, Construction, Pass
from gpurun.model.decoding import logits_of
from gpurun.usercode.libraries import installed_name


class _BuiltIn(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    module: type
    options: tuple[str, ...] = ()


_BUILT_INS = (
    _BuiltIn(
        "cross-entropy", F.cross_entropy, nn.CrossEntropyLoss, ("ignore_index", "label_smoothing")
    ),
    _BuiltIn("nll", F.nll_loss, nn.NLLLoss, ("ignore_index",)),
    _BuiltIn("bce-with-logits", F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    _BuiltIn("mse", F.mse_loss, nn.MSELoss),
    _BuiltIn("mae", F.l1_loss, nn.L1Loss),
)
OBJECTIVE_WANTED = "Name a function objective(model, batch) that returns the script's loss."


def find(
    first: Pass,
    model_call: Call,
    names: Names,
    constructions: dict[int, Construction],
) -> Table:
    """Returns the loss as a table of [train], or raises Unknown."""
    returned = model_call.result
    if any(_is_all_of(first.loss, tensor) for tensor in leaves(returned) if not tensor.ndim):
        return {"name": "model"}
    output = logits_of(returned)
    call = loss_call(first)
    last = call.result if call else output
    if not isinstance(output, Tensor) or not _is_all_of(first.loss, last):
        raise Unknown(
            f"the loss is more than a function of the output and the target. {OBJECTIVE_WANTED}"
        )
    matches = []
    if call:
        table = _by_call(call, names, constructions)
        if table and _have_same_values(call.args[0], output):
            return table
        if table and len(table) == 1:
            # The loop has a step of its own, such as a sigmoid, between the model and the loss.
            matches = _by_value(output, call.args[1:2], call.result)
    else:
        matches = _by_value(output, first.tensors_at_hand, first.loss)
    if not matches:
        raise Unknown(f"the loss is none that a file can name. {OBJECTIVE_WANTED}")
    name, _ = matches[0]
    return {"name": name}


def _have_same_values(one: Tensor, other: Tensor) -> bool:
    """Whether they hold the same numbers, in any shape and order."""
    return torch.equal(one.flatten().sort().values, other.flatten().sort().values)


def loss_call(each: Pass) -> Call | None:
    """Returns the last call of a pass that took two tensors and gave one number."""
    for call in reversed(each.calls):
        gives_a_number = isinstance(call.result, Tensor) and call.result.numel() == 1
        if gives_a_number and not call.has_weights and len(call.args) > 1:
            return call
    return None


def written_out_target(each: Pass, output: Any) -> Tensor | None:
    """Returns the variable that a loss without a call has compared the output with."""
    if not isinstance(output, Tensor):
        return None
    found = _by_value(output, each.tensors_at_hand, each.loss)
    return next((target for _, target in found), None)


def _is_all_of(loss: Tensor, part: Tensor) -> bool:
    """Whether the loss depends on the weights through this tensor alone.

    A term that is tiny or zero in the first steps would not show in their result.
    """
    node: Any = loss.grad_fn
    while node is not None and node is not part.grad_fn:
        earlier = {each for each, _ in node.next_functions if each}
        node = earlier.pop() if len(earlier) == 1 else None
    return node is not None


def _by_call(call: Call, names: Names, constructions: dict[int, Construction]) -> Table | None:
    """Names the class or the function that was called with its options, or else the instance."""
    callee = call.callee
    if isinstance(callee, nn.Module):
        definition: Any = type(callee)
        options = construction_options(constructions[id(callee)])
    else:
        definition = callee
        options = options_of(callee, call.options)
    for built_in in _BUILT_INS:
        is_the_same = definition in (built_in.function, built_in.module)
        if is_the_same and options is not None and options.keys() <= set(built_in.options):
            return {"name": built_in.name, **options}
    library_name = installed_name(definition)
    if library_name and options is not None:
        return {"name": library_name, **options}
    # A function's further arguments may change from step to step.
    name = names.of(callee)
    if name and len(call.args) == 2 and (isinstance(callee, nn.Module) or options == {}):
        return {"name": name}
    return None


@torch.no_grad()
def _by_value(output: Tensor, targets: list[Tensor], loss: Tensor) -> list[tuple[str, Tensor]]:
    """Returns each built-in loss and target that give this value for the output."""
    found = []
    for built_in in _BUILT_INS:
        for target in targets:
            if target.requires_grad or target.shape[:1] != output.shape[:1]:
                continue
            aligned = target
            if target.numel() == output.numel():
                aligned = target.reshape(output.shape).to(output.dtype)
            elif built_in.module not in (nn.CrossEntropyLoss, nn.NLLLoss):
                continue
            with suppress(RuntimeError, IndexError, ValueError):
                value = built_in.function(output, aligned)
                if torch.isclose(value, loss.to(output.dtype), rtol=1e-4):
                    found.append((built_in.name, target))
    return found
