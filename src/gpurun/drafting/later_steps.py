"""Looks in a script's loops for what could make a later step differ from the first three.

No proof on those steps can show that. Each function returns the first place of its kind, such as
"train.py, line 40", or None. A place is only ever a reason to mark the draft.
"""

import ast
import math
from collections.abc import Collection, Sequence

from gpurun.drafting import nodes
from gpurun.drafting.loops import Loop, Loops, Scope
from gpurun.drafting.repeated_code import RepeatedCode, Site
from gpurun.usercode import syntax

_CHANGING_CALLS = ("requires_grad_", "clamp_", "clip_", "clip_grad_value_", "add_param_group")


def early_exit(code: RepeatedCode, loop: Loop) -> str | None:
    """Finds a `break` or a `return` that may end the loop early."""
    for site in code.sites:
        is_own = site.loop is loop and site.scope is loop.scope
        if is_own and isinstance(site.node, ast.Break | ast.Return):
            return site.place
    return None


def change_by_hand(code: RepeatedCode, attributes: Collection[str]) -> str | None:
    """Finds code that sets one of these attributes, or changes weights in place."""
    for file, node in code.with_called_functions():
        is_watched = isinstance(node, ast.Attribute) and node.attr in attributes
        if (is_watched and nodes.is_assigned(node)) or nodes.called_name(node) in _CHANGING_CALLS:
            return nodes.place_of(file, node)
    return None


def learning_rate_by_hand(code: RepeatedCode) -> str | None:
    """Finds code that writes to an optimizer's groups, or makes a scheduler."""
    for file, node in code.with_called_functions():
        if _may_set_the_learning_rate(node):
            return nodes.place_of(file, node)
    return None


def _may_set_the_learning_rate(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and node.args and "lr_scheduler" in ast.unparse(node.func):
        return nodes.called_name(node) != "step"
    if isinstance(node, ast.For) and "param_groups" in ast.unparse(node.iter):
        return any(map(_written_dict, ast.walk(node)))
    return "param_groups" in _written_dict(node)


def _written_dict(node: ast.AST) -> str:
    """Returns the code of the dict that this node writes to, or "" if it writes to none."""
    if isinstance(node, ast.Subscript) and nodes.is_assigned(node):
        return ast.unparse(node.value)
    if isinstance(node, ast.Call) and nodes.called_name(node) == "update":
        return ast.unparse(node.func)
    return ""


def varying_input(code: RepeatedCode, lasting: Collection[object]) -> str | None:
    """Finds a statement by which the step's inputs depend on the round, as in `loss * epoch`.

    The `lasting` objects, such as the model, are among the inputs, and must not be made anew.
    """
    ids = set(map(id, lasting))
    for scope in code.loops.scopes:
        sites = [site for site in code.sites if site.scope is scope]
        variables = [site.node for site in sites if isinstance(site.node, ast.Name)]
        read = {node.id for node in variables if not nodes.is_assigned(node)}
        lasting_names = {name for name in read if id(scope.variables.get(name)) in ids}
        statements = [site for site in reversed(sites) if isinstance(site.node, ast.stmt)]
        # Backward from the step, and then from the end of the round before.
        statements.sort(key=lambda site: site.node.lineno > site.scope.line)
        found = _follow_back(code, statements, lasting_names)
        if found:
            return found.place
    return None


def _follow_back(code: RepeatedCode, statements: Sequence[Site], lasting: set[str]) -> Site | None:
    """Follows the step's inputs through these statements, to one that depends on the round."""
    needed = set(lasting)
    for site in statements:
        node = site.node
        scope = site.scope
        if isinstance(node, ast.Continue) and site.is_occasional and node.lineno < scope.line:
            return site
        if isinstance(node, ast.For) and site.is_running:
            source = nodes.without_wrappers(node.iter)
            if site.loop is code.loops.innermost and code.reads_a_counter(source, scope):
                return site
            needed -= nodes.all_names(node.target)
        elif _feeds_the_step(site, needed):
            source = nodes.without_wrappers(node.value)
            if _varies(code, site, source, lasting):
                return site
            if isinstance(node, ast.Assign):
                needed -= nodes.assigned_names(node) - lasting
        else:
            continue
        needed |= nodes.read_names(source) - code.counters[scope]
    return None


def _feeds_the_step(site: Site, needed: set[str]) -> bool:
    """Whether a simple statement leads to the backward pass, or assigns what that needs."""
    if not isinstance(site.node, ast.Assign | ast.AugAssign | ast.Expr):
        return False
    return site.is_running or bool(nodes.assigned_names(site.node) & needed)


def _varies(code: RepeatedCode, site: Site, source: ast.expr, lasting: set[str]) -> bool:
    """Whether a statement that feeds the step may act otherwise in another round."""
    if site.is_occasional:
        return True
    if site.is_running:
        # A call such as `train(epoch)` may pass a counter on. That function is read in its turn.
        is_the_step = site.scope is code.loops.scopes[-1]
        return is_the_step and code.reads_a_counter(source, site.scope)
    assigned = nodes.assigned_names(site.node)
    is_made_anew = assigned & lasting and not assigned & nodes.all_names(site.node.value)
    return bool(is_made_anew) or code.reads_a_counter(source, site.scope)


def second_training(loops: Loops, model: object) -> str | None:
    """Finds a later call that may train the model, before its variable is bound again."""
    trainers = set()
    if not _runs_under_an_if(loops.scopes[-1]):
        trainers = {scope.name for scope in loops.scopes[1:]}
    for scope in loops.scopes:
        end = _line_of_next_model(loops, scope, model)
        for node, conditions in scope.walk():
            if conditions or not isinstance(node, ast.Call) or not scope.line < node.lineno < end:
                continue
            # By its whole name, so that `model.train()` is not taken for a function `train`.
            if nodes.called_name(node) == "backward" or ast.unparse(node.func) in trainers:
                return nodes.place_of(scope.file, node)
    return None


def _runs_under_an_if(scope: Scope) -> bool:
    """Whether the running line is under an `if`, as in a function that also evaluates."""
    return any(isinstance(node, ast.If) and scope.is_at(node) for node, _ in scope.walk())


def _line_of_next_model(loops: Loops, scope: Scope, model: object) -> float:
    """Returns the first line after the loops that binds the model's variable again."""
    lines = []
    for name, line in syntax.bindings(scope.node):
        is_after_the_loops = line > scope.line and not loops.around(scope, line)
        if is_after_the_loops and scope.variables.get(name) is model:
            lines.append(line)
    return min(lines, default=math.inf)
