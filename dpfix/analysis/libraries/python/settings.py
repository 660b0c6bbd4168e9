"""Values that reach a model from a command line or a configuration object."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.joins import join_all
from dpfix.analysis.domain.values import UNKNOWN, Lazy, Plain, Site, Value, constant_of
from dpfix.analysis.interpreter.frame import Analysis
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File


def setting(program: Analysis, file: File, name: str) -> Value:
    """Return what the project assigns to `args.<name>`, or else its argparse default."""
    value = Lazy(name, lambda: _look_up(program, file, name))
    return program.remember(("setting", file, name), lambda: value)


def _look_up(program: Analysis, file: File, name: str) -> Value:
    assigned = [
        program.top_level(other).eval(mention.parent.value)
        for other, mention in program.references(file, name)
        if isinstance(mention.parent, ast.Assign)
        and mention.is_store
        and hints.looks_like_settings(syntax.last_name(mention.receiver))
    ]
    return join_all([*(assigned or _defaults(program, file, name)), UNKNOWN])


def _defaults(program: Analysis, file: File, name: str) -> Iterator[Value]:
    flags = {f"--{name}", f"--{name.replace('_', '-')}", f"-{name}"}
    for other, call in program.calls(file, "add_argument"):
        default = syntax.keyword(call, "default")
        if default and any(syntax.literal(argument) in flags for argument in call.args):
            value = program.top_level(other).eval(default)
            is_index = type(constant_of(value)) is int
            yield Plain("number", constant_of(value), Site(other, call)) if is_index else value
