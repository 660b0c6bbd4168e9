"""Follows a value forwards, into the variable or the parameter that it is given to."""

import ast

from dpfix.analysis.domain.values import Routine
from dpfix.analysis.graph.calls import parameter_for
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.index import Reference
from dpfix.analysis.project.scopes import File, Function


def alias_uses(program: Program, file: File, mention: syntax.Mention) -> list[Reference] | None:
    """Find the uses of the variable or parameter that gets a value. None if it gets away."""
    parent = mention.parent
    if isinstance(parent, ast.Assign) and isinstance(target := parent.targets[0], ast.Name):
        return [(file, use) for use in reads_of(file, mention.function, target.id)]
    call = mention.parents[-2] if isinstance(parent, ast.keyword) else parent
    if not isinstance(call, ast.Call) or not (function := _callee(program, file, call)):
        return None
    if not (name := parameter_for(call, function, mention.node)):
        return None
    return [(function.file, use) for use in reads_of(function.file, function.node, name)]


def reads_of(file: File, scope: syntax.Located | None, name: str) -> list[syntax.Mention]:
    """Find the reads of a variable within a function or a file. `name += ...` is one."""
    uses = (use for use in file.mentions(name, scope) if not use.receiver)
    return [use for use in uses if not use.is_store or isinstance(use.parent, ast.AugAssign)]


def _callee(program: Program, file: File, call: ast.Call) -> Function | None:
    if isinstance(call.func, ast.Attribute) and syntax.is_self(call.func.value):
        name = call.func.attr
        found = [cls.methods[name] for cls in file.classes if name in cls.methods]
        return found[0] if len(found) == 1 else None
    value = program.top_level(file).eval(call.func) if syntax.is_pure(call.func) else None
    return value.function if type(value) is Routine else None
