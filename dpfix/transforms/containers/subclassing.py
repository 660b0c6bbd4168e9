"""Turns a `forward` that is bound to one layer into a method, which each replica gets too."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError

_NOTE = (
    "Give the layer a subclass with that `forward`. "
    "It can no longer be pickled whole, and a test of its exact type fails."
)


def override_forward(program: Program, site: Site) -> Fix:
    """Replace `layer.forward = MethodType(function, layer)`."""
    source = site.file.source
    statement = syntax.statement_among((*syntax.parents_of(source, site.node), site.node))
    binding = _binding(site.file, statement)
    if binding is None:
        raise NoFixError("it is no plain `MethodType(function, layer)`")
    if _is_handled_otherwise(program, site.file):
        raise NoFixError("other code keeps or assigns a `forward`")
    layer, function = map(source.segment, binding)
    if "type" in site.file.bindings or (site.function and "type" in site.function.local_names):
        raise NoFixError("`type` has another meaning here")
    members = f"{{{spelling.string(site, 'forward')}: {function}}}"
    code = f"{layer}.__class__ = type(type({layer}).__name__, (type({layer}),), {members})"
    return Fix("unsafe", _NOTE, tuple(rewrite.replace(source, statement, code)))


def _binding(file: File, statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    """Return the layer, and the function that is bound to it."""
    match statement:
        case ast.Assign([ast.Attribute(layer, "forward")], ast.Call(binder, [function, bound], [])):
            is_own = syntax.is_pure(layer) and ast.dump(bound) == ast.dump(layer)
            if is_own and file.dotted(binder) == "types.MethodType":
                return layer, function
    return None


def _is_handled_otherwise(program: Program, file: File) -> bool:
    """Whether a `forward` is kept for later, and so stays bound to the original."""
    return any(
        use.receiver and not use.call and not (use.is_store and _binding(other, use.statement))
        for other, use in program.references(file, "forward")
    )
