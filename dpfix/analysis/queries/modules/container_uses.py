"""Whether a use of a list or dict can change it, or keep hold of it."""

import ast

from dpfix.analysis.domain.values import Routine
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function

ITERATORS = {
    *("len", "enumerate", "zip", "reversed", "list", "tuple", "iter", "map", "filter", "sum"),
    *("print", "any", "all", "sorted", "chain", "bool", "set", "extend", "zip_longest"),
    *("ModuleList", "ParameterList", "ModuleDict", "ParameterDict"),
}
"""These take any sequence, and only read it."""


_READERS = ITERATORS | {"isinstance", "type", "sample", "choice", "checkpoint_sequential"}


_READING_METHODS = {"index", "count", "copy", "items", "keys", "values", "get"}


_READING_PARENTS = (ast.For, ast.comprehension, ast.Starred, ast.Compare, ast.BinOp, ast.UnaryOp)


def only_reads(program: Program, file: File, mention: syntax.Mention, hops: int = 2) -> bool:
    parent = mention.parent
    if isinstance(parent, ast.Subscript):
        return not mention.outward().is_store
    if isinstance(parent, ast.Attribute):
        return parent.attr in _READING_METHODS
    if isinstance(parent, ast.Call) and syntax.last_name(parent.func) in _READERS:
        return True
    if isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot):
        return syntax.literal(parent.comparators[0]) is None  # A copy is another object.
    if isinstance(parent, (*_READING_PARENTS, ast.List, ast.Tuple)) or is_truth_test(mention):
        return True
    if is_unpacked(mention):
        return True
    aliases = followed(program, file, mention) if hops else None
    return aliases is not None and all(only_reads(program, f, m, hops - 1) for f, m in aliases)


def is_unpacked(mention: syntax.Mention) -> bool:
    targets = mention.parent.targets if isinstance(mention.parent, ast.Assign) else []
    return not mention.is_store and [type(target) for target in targets] in (
        [ast.Tuple],
        [ast.List],
    )


def is_truth_test(mention: syntax.Mention) -> bool:
    while isinstance(mention.parent, ast.BoolOp):
        mention = mention.outward()
    return getattr(mention.parent, "test", None) is mention.node


def followed(
    program: Program, file: File, mention: syntax.Mention
) -> list[tuple[File, syntax.Mention]] | None:
    """The uses of the local name or parameter that a value is given to. None if it gets away."""
    parent = mention.parent
    if isinstance(parent, ast.Assign) and isinstance(target := parent.targets[0], ast.Name):
        return _uses_of(file, mention.function, target.id)
    call = mention.parents[-2] if isinstance(parent, ast.keyword) else parent
    function = _callee(program, file, call) if isinstance(call, ast.Call) else None
    if function is None or not isinstance(call, ast.Call):
        return None
    if isinstance(parent, ast.keyword):
        names = [p.arg for p in function.parameters if p.arg == parent.arg]
    else:
        position = call.args.index(mention.node) + function.is_method
        names = [p.arg for p in function.positional[position : position + 1]]
    return _uses_of(function.file, function.node, names[0]) if names else None


def _uses_of(file: File, scope: ast.AST | None, name: str) -> list[tuple[File, syntax.Mention]]:
    inside = (m for m in file.mentions(name) if scope is None or scope in m.parents)
    # `name += [...]` is a store that changes the list itself.
    return [
        (file, m)
        for m in inside
        if isinstance(m.node, ast.Name) and (not m.is_store or isinstance(m.parent, ast.AugAssign))
    ]


def _callee(program: Program, file: File, call: ast.Call) -> Function | None:
    if isinstance(call.func, ast.Attribute) and syntax.is_self(call.func.value):
        found = [
            cls.methods[call.func.attr] for cls in file.classes if call.func.attr in cls.methods
        ]
        return found[0] if len(found) == 1 else None
    value = program.top_level(file).eval(call.func) if syntax.is_pure(call.func) else None
    return value.function if type(value) is Routine else None
