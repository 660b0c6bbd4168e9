"""Every call to a module's forward, for a fix that changes what it takes or gives."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.values import Module
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.callers import constructing_scripts
from dpfix.analysis.queries.wrapping import wrapping
from dpfix.analysis.runs.starts import Summary


@dataclass(frozen=True, slots=True)
class ForwardCalls:
    calls: list[Event]
    """One for each call expression, wrapped or not, in scripts and in parents' forward paths."""
    is_complete: bool
    """Nothing shows that code which no run has followed calls it too."""


def forward_calls(program: Program, cls: Class) -> ForwardCalls:
    return program.remember(("forward calls", cls), lambda: _find(program, cls))


def _find(program: Program, cls: Class) -> ForwardCalls:
    forward = program.entry(cls)
    scripts = [*wrapping(program, cls.file).scripts, *constructing_scripts(program, cls)]
    parents = (path.facts for path in _parents(program, cls))
    calls: dict[ast.AST, Event] = {}
    escapes = False
    for facts in (*scripts, *parents):
        for call in facts.of(Happening.MODULE_CALL):
            module = call.receiver
            if type(module) is Module and module.cls and program.entry(module.cls) is forward:
                calls.setdefault(call.site.node, call)
                escapes |= module.escaped
    return ForwardCalls(list(calls.values()), not escapes)


def _parents(program: Program, cls: Class) -> Iterator[Summary]:
    """The forward paths of the modules whose code names the class."""
    for file, use in program.references(cls.file, cls.name):
        function = file.enclosing(use.parents)
        if function and function.owner and (path := program.forward(function.owner)):
            yield path
