"""Every call to a module's forward, for a fix that changes what it takes or gives."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.values import Module, Site
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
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
    doubtful: tuple[Site, ...] = ()
    """The calls that may reach this forward, and may reach another."""


def forward_calls(program: Program, cls: Class) -> ForwardCalls:
    return program.remember(("forward calls", cls), lambda: _find(program, cls))


def _find(program: Program, cls: Class) -> ForwardCalls:
    forward = program.entry(cls)
    scripts = [*wrapping(program, cls.file).scripts, *constructing_scripts(program, cls)]
    parents = (path.facts for path in _parents(program, cls))
    calls: dict[ast.AST, Event] = {}
    others: set[ast.AST] = set()
    escapes = False
    for facts in (*scripts, *parents):
        for call in facts.of(Happening.MODULE_CALL):
            module = call.receiver
            if type(module) is Module and module.cls and program.entry(module.cls) is forward:
                calls.setdefault(call.site.node, call)
                escapes |= module.escaped
            elif type(module) is Module and module.certain:
                others.add(call.site.node)
    for site in _own_calls(program, cls):
        calls.setdefault(site.node, Event(Happening.MODULE_CALL, site, Module(None, cls)))
    doubtful = [call.site for node, call in calls.items() if node in others]
    doubtful += (s for s in _look_alikes(program, cls, calls) if s.node not in others)
    return ForwardCalls(list(calls.values()), not (escapes or doubtful), tuple(doubtful))


def _parents(program: Program, cls: Class) -> Iterator[Summary]:
    """The forward paths of the modules whose code names the class, or that are wrapped."""
    users = (file.enclosing(use.parents) for file, use in program.references(cls.file, cls.name))
    owners = [function.owner for function in users if function and function.owner]
    for owner in dict.fromkeys([*owners, *wrapping(program, cls.file).replicated]):
        if path := program.forward(owner):
            yield path


def _own_calls(program: Program, cls: Class) -> Iterator[Site]:
    """`self(...)`, `self.forward(...)` and `super().forward(...)`, which no run need reach."""
    forward = program.entry(cls)
    uses = [(cls.file, use) for use in cls.mentions("self")]
    for file, use in (*uses, *program.references(cls.file, "forward")):
        function = file.enclosing(use.parents) if use.call else None
        if use.call and function and function.owner:
            is_inherited = syntax.last_name(getattr(use.receiver, "func", None)) == "super"
            after = function.owner if is_inherited else None
            if is_inherited or use.is_own or syntax.is_self(use.node):
                if program.lineage(function.owner).method("forward", after) is forward:
                    yield Site(file, use.call, function)


def _look_alikes(program: Program, cls: Class, calls: dict[ast.AST, Event]) -> Iterator[Site]:
    """`model(batch)` in code that no run has followed, where a known call is spelled alike."""
    spellings = {_spelling(node) for node in calls if isinstance(node, ast.Call)}
    names = sorted({name for name, _ in spellings} - {"", "self", "forward"})
    for file, call in program.calls(cls.file, *names, nearby=True):
        if call not in calls and _spelling(call) in spellings:
            function = file.enclosing(syntax.parents_of(file.source, call))
            if not (function and function.owner and program.entry(function.owner) is function):
                yield Site(file, call, function)


def _spelling(call: ast.Call) -> tuple[str, int]:
    return syntax.last_name(call.func), len(call.args) + len(call.keywords)
