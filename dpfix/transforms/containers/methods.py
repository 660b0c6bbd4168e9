"""Turns a function that the constructor stores on `self` into a method."""

import ast

from dpfix.analysis.domain.values import Attribute, Routine, forced_leaves
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.copies import copies_a_model
from dpfix.analysis.queries.modules.uses import subclasses
from dpfix.transforms.containers.extraction import Extraction, Leaf
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members
from dpfix.transforms.edits.attempts import NoFixError
from dpfix.transforms.target import Target

_FUNCTIONS = (ast.Lambda, ast.Attribute, ast.Name, ast.Subscript)
_COPIED = "A deep copy of the model used the original's weights here, and would now use its own."


def as_member(target: Target, attribute: Attribute) -> Fix:
    """Define a method, or a property for anything else, such as a partial or a proxy."""
    extraction = Extraction(target, attribute)
    note = f"Define `{attribute.name}` in the class, where it gets each replica as `self`."
    has_closures = any(type(v) is Routine and v.closure for v in forced_leaves(attribute.value))
    risk = _COPIED if has_closures and copies_a_model(target.program, target.file) else ""
    parameters = _method_parameters(extraction)
    if parameters is None:
        if attribute.name == "forward":  # Libraries assign it, which a property would refuse.
            raise NoFixError("no one method can stand for all of its values")
        return extraction.as_property(note, risk)
    passed = ", ".join(parameter.partition("=")[0] for parameter in parameters)

    def result(leaf: Leaf, depth: int) -> str:
        if isinstance(leaf.value, ast.Lambda):
            return extraction.text(leaf.value.body, leaf.statement, depth)
        return f"{extraction.text(leaf.value, leaf.statement, depth)}({passed})"

    head = f"def {attribute.name}({', '.join(['self', *parameters])}):"
    method = members.add_after(extraction.constructor, [head], extraction.body(result))
    return extraction.finish(method, note, risk)


def _method_parameters(extraction: Extraction) -> list[str] | None:
    """Return the parameters of a method that can stand for each of the attribute's values."""
    values, is_forward = [leaf.value for leaf in extraction.leaves()], extraction.name == "forward"
    # Code that tests or compares it has to get the function itself.
    is_only_called = all(isinstance(use.parent, ast.Call | ast.keyword) for use in extraction.reads)
    kinds = (*_FUNCTIONS, ast.Call) if is_forward else _FUNCTIONS
    if not ((is_forward or is_only_called) and all(isinstance(v, kinds) for v in values)):
        return None
    calls = extraction.target.program.calls(extraction.target.file, extraction.name, nearby=True)
    signatures = [_parameters_of(extraction, value) for value in values]
    known = [signature for signature in signatures if signature is not None]
    # A library's function can take the same arguments, if they are all passed by position.
    is_positional = not (
        is_forward
        or any(call.keywords for _, call in calls)
        or any("=" in parameter for signature in known for parameter in signature)
    )
    if known and all(k == known[0] for k in known) and (is_positional or known == signatures):
        return known[0]
    return None if any(isinstance(v, ast.Lambda) for v in values) else ["*args", "**kwargs"]


def _parameters_of(extraction: Extraction, function: ast.expr) -> list[str] | None:
    """Return the parameters of a lambda, or of a method of `self`. None if they are unknown."""
    program, owner = extraction.target.program, extraction.constructor.owner
    assert owner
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
    """Return all but the first `skipped` parameters as code. None unless they are simple."""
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
