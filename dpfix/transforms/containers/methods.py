"""Turns a function that the constructor stores on `self` into a method."""

import ast
from dataclasses import replace

from dpfix.analysis.domain.values import Attribute, Routine, forced_leaves
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.copies import copies_a_model
from dpfix.analysis.queries.modules.uses import subclasses
from dpfix.transforms.containers.deferring import Change, Deferral, Leaf, has_a_long_string
from dpfix.transforms.containers.respelling import NotMovableError
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.target import Target

_ANY = ["*args", "**kwargs"]
_CALL_OR_PASS = (ast.Call, ast.keyword)
_COPIED = "A deep copy of the model used the original's weights here, and would now use its own."


def as_member(target: Target, attribute: Attribute) -> Change | None:
    """A method, or a property for what is not always a function, such as a list of them."""
    try:
        deferral = Deferral(target, attribute)
        change = _from_nested_function(deferral) or _as_method(deferral) or deferral.as_property()
    except NotMovableError:
        return None
    has_closures = any(type(v) is Routine and v.closure for v in forced_leaves(attribute.value))
    if has_closures and not change.risk and copies_a_model(target.program, target.file):
        return replace(change, risk=_COPIED)
    return change


def _from_nested_function(deferral: Deferral) -> Change | None:
    """`def step(x): ...` and `self.step = step`."""
    leaf, constructor, source = deferral.tree, deferral.constructor, deferral.target.source
    if not (isinstance(leaf, Leaf) and isinstance(leaf.value, ast.Name)):
        return None
    name = leaf.value.id
    inner = (s for s in syntax.statements(constructor.node) if isinstance(s, ast.FunctionDef))
    found = [function for function in inner if function.name == name]
    if len(found) != 1 or found[0].decorator_list or len(constructor.mentions(name)) > 1:
        return None
    function = found[0]
    if has_a_long_string(function) or any(a.arg == "self" for a in function.args.args):
        return None
    if any(isinstance(n, ast.Name) for d in function.args.defaults for n in ast.walk(d)):
        return None
    deferral.removed.append(function)
    text = deferral.spelling.text(function, leaf.statement)
    text += source.text[source.span(function)[1] : rewrite.line_span(source, function)[1]]
    old, new = (rewrite.indentation(source, node) for node in (function, constructor.node))
    rest = text.partition("(")[2].replace(f"\n{old}", f"\n{new}")
    head = f"def {deferral.name}(self{', ' if ast.unparse(function.args) else ''}{rest}"
    return deferral.finish(members.add_after(constructor, [head], []))


def _as_method(deferral: Deferral) -> Change | None:
    values = [leaf.value for leaf in deferral.leaves()]
    # Code that tests or compares it has to get the function itself.
    reads = (use for _, use in deferral.uses if not use.is_store and deferral.name != "forward")
    if not all(isinstance(use.parent, _CALL_OR_PASS) for use in reads):
        return None
    calls = deferral.target.program.calls(deferral.target.file, deferral.name, nearby=True)
    named = {keyword.arg for _, call in calls for keyword in call.keywords}
    for value in values:
        if isinstance(value, ast.Call) and _is_partial(value):
            # A caller may override what a partial binds by keyword.
            if not named.isdisjoint({None, *(keyword.arg for keyword in value.keywords)}):
                return None
        elif not isinstance(value, ast.Lambda | ast.Attribute | ast.Name | ast.Subscript):
            return None
    signatures = [_parameters(deferral, f) for value in values for f in _candidates(value)]
    known = [signature for signature in signatures if signature is not None]
    # A library's function can take the same arguments, if they are all passed by position.
    is_plain = (
        not named and deferral.name != "forward" and not any("=" in p for k in known for p in k)
    )
    agree = known and all(k == known[0] for k in known) and (is_plain or known == signatures)
    if not agree and any(isinstance(value, ast.Lambda) for value in values):
        return None
    parameters = known[0] if agree else _ANY
    passed = [parameter.partition("=")[0] for parameter in parameters]
    body = deferral.body(lambda leaf, depth: _call(deferral, leaf, depth, passed))
    head = f"def {deferral.name}({', '.join(['self', *parameters])}):"
    return deferral.finish(members.add_after(deferral.constructor, [head], body))


def _is_partial(node: ast.Call) -> bool:
    return syntax.last_name(node.func) == "partial" and bool(node.args)


def _candidates(node: ast.expr) -> list[ast.expr]:
    """The functions in `{"a": a, "b": b}[key]`."""
    table = node.value if isinstance(node, ast.Subscript) else None
    return table.values if isinstance(table, ast.Dict) else [node]


def _parameters(deferral: Deferral, function: ast.expr) -> list[str] | None:
    """As they would be written in a signature. None if they are unknown, or not simple."""
    program, owner = deferral.target.program, deferral.constructor.owner
    assert owner
    if isinstance(function, ast.Call) and _is_partial(function):
        whole = _parameters(deferral, function.args[0])
        bound = [keyword.arg for keyword in function.keywords]
        rest = (whole or [])[len(function.args) - 1 :]
        free = [parameter for parameter in rest if parameter.partition("=")[0] not in bound]
        return free if whole and free == rest[: len(free)] and whole != _ANY else None
    if isinstance(function, ast.Lambda):
        return _written(function.args, 0)
    if not (isinstance(function, ast.Attribute) and syntax.is_self(function.value)):
        return None
    method = program.lineage(owner).method(function.attr)
    is_overridden = any(function.attr in cls.methods for cls in subclasses(program, owner))
    if method is None or method.decorators or is_overridden:
        return None
    return _written(method.node.args, 1)


def _written(arguments: ast.arguments, skipped: int) -> list[str] | None:
    if arguments.kwonlyargs or arguments.posonlyargs:
        return None
    if not all(isinstance(default, ast.Constant) for default in arguments.defaults):
        return None
    defaults = [""] * (len(arguments.args) - len(arguments.defaults))
    defaults += [f"={ast.unparse(default)}" for default in arguments.defaults]
    written = [a.arg + default for a, default in zip(arguments.args, defaults, strict=True)]
    extras = zip(("*", "**"), (arguments.vararg, arguments.kwarg), strict=True)
    written = written[skipped:] + [stars + extra.arg for stars, extra in extras if extra]
    return None if "self" in written else written


def _call(deferral: Deferral, leaf: Leaf, depth: int, passed: list[str]) -> str:
    def text(node: ast.expr) -> str:
        return deferral.text(node, leaf.statement, depth)

    function = leaf.value
    if isinstance(function, ast.Lambda):
        return text(function.body)
    if not isinstance(function, ast.Call):
        return f"{text(function)}({', '.join(passed)})"
    if not syntax.is_pure(function.args[0]) or not all(k.arg for k in function.keywords):
        raise NotMovableError
    arguments = [
        *map(text, function.args[1:]),
        *(name for name in passed if not name.startswith("**")),
        *(f"{keyword.arg}={text(keyword.value)}" for keyword in function.keywords),
        *(name for name in passed if name.startswith("**")),
    ]
    return f"{text(function.args[0])}({', '.join(arguments)})"
