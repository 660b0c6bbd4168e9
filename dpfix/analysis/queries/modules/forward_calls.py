"""Every call to a module's forward, for a fix that changes what it takes or gives."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Arguments, Event, Happening
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import UNKNOWN, Module, Site
from dpfix.analysis.graph.calls import can_take, is_spread
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.queries.modules.callers import constructing_scripts
from dpfix.analysis.queries.wrappers.wrapping import wrapping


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


def all_forward_calls(program: Program, cls: Class) -> ForwardCalls:
    """Find the calls of scripts that get the model from a factory too, by a run of each."""

    def find() -> ForwardCalls:
        dependents = program.imports.dependents
        starts = (program.file(p) for p in dependents(cls.file.path) if not dependents(p))
        return _find(program, cls, list(filter(None, starts)))

    return program.remember(("all forward calls", cls), find)


def _find(program: Program, cls: Class, starts: Sequence[File] = ()) -> ForwardCalls:
    forward = program.entry(cls)
    if forward is None:
        return ForwardCalls([], is_complete=False)
    scripts = [*wrapping(program, cls.file).scripts, *constructing_scripts(program, cls)]
    scripts += (program.setup(file, is_script=True) for file in starts)
    parents = (path.facts for path in _parents(program, cls))
    calls: dict[ast.AST, Event] = {}
    others: set[ast.AST] = set()
    seen: set[ast.AST] = set()
    escapes = False
    for facts in (*scripts, *parents):
        for call in facts.of(Happening.MODULE_CALL):
            module, node = call.receiver, call.site.node
            if type(module) is not Module:
                continue
            entry = program.entry(module.cls) if module.cls else None
            if entry or module.certain:
                seen.add(node)
            if entry and not can_take(entry, call.node):
                continue  # A script with a choice of models has other calls for the other ones.
            if entry is forward:
                calls.setdefault(node, call)
                escapes |= module.escaped
            elif module.certain:
                others.add(node)
    for call in _own_calls(program, cls):
        calls.setdefault(call.node, call)
    doubtful = [call.site for node, call in calls.items() if node in others]
    doubtful += (s for s in _look_alikes(program, forward, calls) if s.node not in seen)
    doubtful += (s for s in _unknown_models(forward, starts) if s.node not in {*seen, *calls})
    return ForwardCalls(list(calls.values()), not (escapes or doubtful), tuple(doubtful))


def _parents(program: Program, cls: Class) -> Iterator[Summary]:
    """The forward paths of the modules whose code names the class, or that are wrapped."""
    users = (file.enclosing(use.parents) for file, use in program.references(cls.file, cls.name))
    owners = [function.owner for function in users if function and function.owner]
    for owner in dict.fromkeys([*owners, *wrapping(program, cls.file).replicated]):
        if path := program.forward(owner):
            yield path


def _own_calls(program: Program, cls: Class) -> Iterator[Event]:
    """Find `self(...)`, `self.forward(...)` and `super().forward(...)`, run or not."""
    forward = program.entry(cls)
    uses = [(cls.file, use) for use in cls.mentions("self")]
    for file, use in (*uses, *program.references(cls.file, "forward")):
        function = file.enclosing(use.parents) if use.call else None
        if use.call and function and function.owner:
            is_inherited = syntax.last_name(getattr(use.receiver, "func", None)) == "super"
            after = function.owner if is_inherited else None
            if is_inherited or use.is_own or syntax.is_self(use.node):
                if program.lineage(function.owner).method("forward", after) is forward:
                    site, given = Site(file, use.call, function), _unknown_arguments(use.call)
                    yield Event(Happening.MODULE_CALL, site, Module(None, cls), given)


def _unknown_arguments(call: ast.Call) -> Arguments:
    named = {k.arg: (k.value, UNKNOWN) for k in call.keywords if k.arg}
    return Arguments(call, [(node, UNKNOWN) for node in call.args], named, is_spread(call))


def _look_alikes(
    program: Program, forward: Function, calls: dict[ast.AST, Event]
) -> Iterator[Site]:
    """Find calls that no run has followed, and that are spelled as a known call is."""
    names = {syntax.last_name(call.node.func) for call in calls.values()} - {"", "self", "forward"}
    for file, call in program.calls(forward.file, *sorted(names), nearby=True):
        if call not in calls and can_take(forward, call):
            function = file.enclosing(syntax.parents_of(file.source, call))
            if not (function and function.owner and program.entry(function.owner) is function):
                yield Site(file, call, function)


def _unknown_models(forward: Function, starts: Sequence[File]) -> Iterator[Site]:
    """Find `net(x)` at a script's top level, where some function has built `net`."""
    for file in starts:
        for name, bindings in file.bindings.items():
            values = (getattr(binding.statement, "value", None) for binding in bindings)
            if hints.looks_like_model(name) and any(isinstance(v, ast.Call) for v in values):
                for use in file.mentions(name):
                    if use.call and not use.function and can_take(forward, use.call):
                        yield Site(file, use.call)
