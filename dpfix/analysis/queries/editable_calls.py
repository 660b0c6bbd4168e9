"""The calls to a forward, where a fix can be sure to change them all, and nothing else."""

import ast

from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.values import Module
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.queries.forward_calls import forward_calls
from dpfix.analysis.queries.uses import are_related
from dpfix.analysis.queries.wrapping import wrapping
from dpfix.analysis.runs.starts import Summary


def editable_calls(program: Program, summary: Summary) -> list[Event] | None:
    found = forward_calls(program, summary.cls)
    calls = [call for call in found.calls if can_take(summary.entry, call)]
    if not (calls and found.is_complete) or any(call.arguments.open_ended for call in calls):
        return None
    nodes = {call.node for call in calls}
    seen = {call.node for call in found.calls}
    for facts in wrapping(program, summary.cls.file).scripts:
        for call in facts.of(Happening.MODULE_CALL):
            seen.add(call.node)
            if call.node in nodes and _runs_another_forward(program, call, summary.entry):
                return None
    has_more = any(_has_a_twin(call, seen) for call in calls) or _calls_itself(program, summary)
    return None if has_more else calls


def can_take(forward: Function, call: Event) -> bool:
    """A script with a choice of models has other calls for the other ones."""
    given, parameters = call.arguments, forward.positional[1:]
    if given.open_ended or forward.node.args.vararg:
        return True
    missing = {p.arg for p in parameters[len(given.positional) :]} - given.named.keys()
    return len(given.positional) <= len(parameters) and missing <= forward.defaults.keys()


def _runs_another_forward(program: Program, call: Event, forward: Function) -> bool:
    cls = call.receiver.cls if type(call.receiver) is Module else None
    entry = program.entry(cls) if cls else None
    return entry is None or (entry is not forward and can_take(entry, call))


def _has_a_twin(call: Event, seen: set[ast.Call]) -> bool:
    """Whether the file has another `model(...)`, in code that no run has entered."""
    callee = call.node.func
    uses = call.site.file.mentions(name) if (name := syntax.last_name(callee)) else ()
    return any(
        use.call and use.call not in seen and syntax.same_code(use.node, callee) for use in uses
    )


def _calls_itself(program: Program, summary: Summary) -> bool:
    """`self(x)`, `self.forward(x)` or `super().forward(x)`, as in a method that samples."""
    for file, use in program.references(summary.cls.file, "forward", "self"):
        is_own = use.is_own or syntax.is_self(use.node) or isinstance(use.receiver, ast.Call)
        function = file.enclosing(use.parents) if use.call and is_own else None
        if function and function.owner and function is not summary.entry:
            if are_related(program, summary.cls, function.owner):
                return True
    return False
