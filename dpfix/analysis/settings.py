"""Values that reach a model from a command line, a configuration object or a `global`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dpfix.analysis import naming, syntax
from dpfix.analysis.frame import Frame, Run
from dpfix.analysis.joins import join_all
from dpfix.analysis.scopes import File
from dpfix.analysis.values import UNKNOWN, Plain, Site, Value

if TYPE_CHECKING:
    from dpfix.analysis.program import Program


def setting(program: Program, file: File, name: str) -> Value:
    """The value of `args.<name>`: what the project assigns to it, else its argparse default."""
    assigned = [
        _evaluate(program, other, mention.parent.value)
        for other, mention in program.mentions(file, name)
        if isinstance(mention.node, ast.Attribute)
        and isinstance(mention.parent, ast.Assign)
        and mention.is_store
        and naming.SETTINGS.match(syntax.last_name(mention.node.value))
    ]
    return join_all([*(assigned or _defaults(program, file, name)), UNKNOWN])


def _defaults(program: Program, file: File, name: str) -> Iterator[Value]:
    flags = {f"--{name}", f"--{name.replace('_', '-')}", f"-{name}"}
    for other, mention in program.mentions(file, "add_argument"):
        call = mention.call
        if call and any(syntax.literal(argument) in flags for argument in call.args):
            if default := syntax.keyword(call, "default"):
                value = _evaluate(program, other, default)
                is_index = type(value) is Plain and type(value.constant) is int
                yield (
                    Plain("number", getattr(value, "constant", 0), Site(other, call))
                    if is_index
                    else value
                )


def assigned_globally(program: Program, file: File, name: str) -> Value:
    """A name that only functions assign, after declaring it `global`."""
    values = [
        _evaluate(program, file, mention.parent.value)
        for mention in file.mentions(name)
        if mention.is_store
        and isinstance(mention.parent, ast.Assign)
        and mention.function
        and any(name in s.names for s in mention.function.body if isinstance(s, ast.Global))
    ]
    return join_all([*values, UNKNOWN])


def _evaluate(program: Program, file: File, node: ast.expr) -> Value:
    return Frame(Run(program, in_replica=False), file).eval(node)
