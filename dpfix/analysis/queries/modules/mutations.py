"""Whether an expression of a constructor would give something else if it were evaluated later."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function

Steps = list[str]
"""The attributes and keys that lead from a variable to one of its parts."""

_ANY = "*"
_ADD = {"append", "extend", "add_module", "register_module", "setdefault"}
_REARRANGE = {"insert", "update", "pop", "remove", "reverse", "sort", "clear"}
_TAKE_EVERY_MEMBER = (ast.Call, ast.comprehension, ast.Starred, ast.BinOp, ast.Compare)
_WEIGHTS = {"weight", "bias", "data", "grad"}


def _follow(use: syntax.Mention) -> tuple[Steps, syntax.Mention]:
    """Return `["b", "c", "*"]` for the `a` in `a.b["c"][0]`, and the whole expression."""
    steps = []
    while isinstance(use.parent, ast.Attribute | ast.Subscript) and use.parent.value is use.node:
        use = use.outward()
        key = use.node.attr if isinstance(use.node, ast.Attribute) else _key(use.node)
        steps.append(key if isinstance(key, str) else _ANY)
    return steps, use


def _key(item: ast.AST) -> object:
    return syntax.literal(getattr(item, "slice", None))


def changed_part(use: syntax.Mention) -> Steps | None:
    """What a use assigns, deletes or rearranges. Empty for the variable itself."""
    steps, whole = _follow(use)
    if whole.call and steps and steps[-1] in _ADD | _REARRANGE:
        return [*steps[:-1], _ANY]
    return steps if whole.is_store else None


def _read_part(use: syntax.Mention) -> Steps:
    steps, whole = _follow(use)
    if whole.call:
        return [*steps[:-1], _ANY]
    return [*steps, _ANY] if isinstance(whole.parent, _TAKE_EVERY_MEMBER) else steps


def changes_what_is_read(change: syntax.Mention, read: syntax.Mention) -> bool:
    """Whether one use of an object changes what another reads.

    `net.body.append(fc)` changes `self.body[-1]`.
    """
    changed, wanted = changed_part(change), _read_part(read)
    return (
        changed is not None
        and len(changed) <= len(wanted)
        and all(_ANY in pair or pair[0] == pair[1] for pair in zip(changed, wanted, strict=False))
    )


def later_uses(
    program: Program, constructor: Function, uses: Iterable[syntax.Mention], after: ast.stmt
) -> Iterator[syntax.Mention]:
    """Drop the uses that the constructor, or what it calls, has run by a statement's end."""
    assert constructor.owner
    building = functions_that_build(program, constructor.owner)
    called_later = {
        call.func.attr
        for call in syntax.calls_in(constructor.node)
        if call.lineno > after.lineno and isinstance(call.func, ast.Attribute)
    }
    for use in uses:
        if use.function is constructor.node:
            if use.statement.lineno > after.lineno:
                yield use
        elif use.function not in building or (use.function and use.function.name in called_later):
            yield use


def functions_that_build(program: Program, cls: Class) -> set[ast.AST]:
    """The constructor, and all that it calls."""
    return {function.node for function in program.blueprint(cls).facts.entered}


def argument_changes(
    program: Program, constructor: Function, name: str
) -> Iterator[syntax.Mention]:
    """Changes within what may be the constructor's argument, under its name or a caller's."""
    assert constructor.owner
    calls = (call for _, call in program.calls(constructor.file, constructor.owner.name))
    given = (a for call in calls for a in arguments_in(call))
    names = {name, *map(syntax.last_name, given)} - {""}
    return (use for _, use in program.references(constructor.file, *names) if changed_part(use))


def global_changes(constructor: Function, name: str) -> list[syntax.Mention]:
    """Find the changes to a variable of the file, apart from its first assignment."""
    uses = (use for use in constructor.file.mentions(name) if not use.receiver)
    return [use for use in uses if changed_part(use) is not None and not _is_local(use, name)][1:]


def _is_local(use: syntax.Mention, name: str) -> bool:
    statements = syntax.statements(use.function) if use.function and use.is_store else None
    return statements is not None and not any(
        isinstance(statement, ast.Global) and name in statement.names for statement in statements
    )


def swaps_a_layer(use: syntax.Mention) -> bool:
    """Whether a use replaces or removes a layer, as `net.body[0] = ...` does."""
    steps, whole = _follow(use)
    if whole.call:
        return bool(steps) and steps[-1] in _REARRANGE
    is_a_setting = isinstance(getattr(whole.parent, "value", None), ast.Constant) and bool(steps)
    return whole.is_store and not is_a_setting and _WEIGHTS.isdisjoint(steps)


def changes_a_member(use: syntax.Mention) -> bool:
    """Whether a use of a container may change a list or dict that is inside it."""
    variables = [use]
    for variable in variables:
        if changed_part(variable):
            return True
        holder = next(p for p in reversed(variable.parents) if not isinstance(p, ast.expr))
        if isinstance(holder, ast.For | ast.Assign):
            targets = [holder.target] if isinstance(holder, ast.For) else holder.targets
            names = (n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name))
            found = (m for n in names for m in syntax.mentions(use.source, n, use.function))
            variables += [m for m in found if m not in variables and m.node.lineno > holder.lineno]
    return False


def is_probed(program: Program, cls: Class, name: str) -> bool:
    """Whether code asks if an instance has an attribute, or looks for it in `__dict__`."""
    for _, string in program.strings(cls.file, name):
        if syntax.literal(string.node) == name:
            reader = syntax.last_name(getattr(string.parent, "func", None))
            around = syntax.identifiers(string.function or string.statement)
            if reader in ("hasattr", "getattr") or not around.isdisjoint(("__dict__", "vars")):
                return True
    return False
