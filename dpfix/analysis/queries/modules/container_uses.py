"""Whether a use of a list or dict can change it, or keep hold of it."""

import ast

from dpfix.analysis.graph.aliases import alias_uses
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File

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
    aliases = alias_uses(program, file, mention) if hops else None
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
