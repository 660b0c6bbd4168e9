"""Calls to the project's own functions, which are interpreted in place."""

import ast
from functools import partial

from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.joins import join_results
from dpfix.analysis.domain.values import NONE, UNKNOWN, Closure, Items, Plain, Routine, Value
from dpfix.analysis.interpreter.behaviours import CALL
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project.scopes import Function

MAX_DEPTH = 60
EXACT_REPEATS = 200
"""After this many calls to functions that have run before, an earlier result serves if it can."""
MAX_REPEATS = 10_000


def bind(
    frame: Frame,
    function: Function,
    arguments: Arguments,
    receiver: Value | None,
    closure: Closure | None = None,
) -> dict[str, Value]:
    """Return the value of each parameter in one call."""
    run, signature = frame.run, function.node.args
    values = [receiver] if receiver is not None and function.positional else []
    for given in arguments.positional:
        values.append(run.pass_argument(frame, arguments.node, given))
    bound = dict(zip(function.parameter_names[: len(function.positional)], values, strict=False))
    extra: dict[str, Value] = {}
    for name, given in arguments.named.items():
        value = run.pass_argument(frame, arguments.node, given)
        (bound if name in function.parameter_set else extra)[name] = value
    is_exact = not arguments.open_ended
    if signature.vararg:
        spread = [m for _, part in arguments.spread if type(part) is Items for m in part.members]
        rest = values[len(function.positional) :] + spread
        bound[signature.vararg.arg] = Items("tuple", rest, is_exact)
    if signature.kwarg:
        keys: list[Value] = [Plain("text", name) for name in extra]
        bound[signature.kwarg.arg] = Items("dict", list(extra.values()), is_exact, keys)
    if not bound.keys() >= function.parameter_set:
        scope = Frame(run, function.file, closure=closure)
        defaults = function.defaults if is_exact else {}
        for name in function.parameter_names:
            if name not in bound:
                default = defaults.get(name)
                bound[name] = (
                    scope.eval(default) if default else run.unknown_result(frame, arguments.spread)
                )
    return bound


@CALL.of(Routine)
def call_routine(frame: Frame, routine: Routine, arguments: Arguments) -> Value:
    run, function = frame.run, routine.function
    if function in run.stack or run.program.is_library_to(frame.file, function):
        return run.unknown_result(frame, arguments.all())
    if not run.follows(frame, routine, arguments):
        return UNKNOWN
    if len(run.stack) >= MAX_DEPTH:
        return _give_up(frame, routine, arguments, f"it is {MAX_DEPTH} calls deep")
    bound = bind(frame, function, arguments, routine.receiver, routine.closure)
    if earlier := run.last_calls.get(function):
        if run.repeats >= EXACT_REPEATS and (summary := run.summarise(frame, bound, earlier)):
            return summary
        if run.repeats >= MAX_REPEATS:
            reason = f"it comes after {MAX_REPEATS:,} other calls"
            return _give_up(frame, routine, arguments, reason)
        run.repeats += 1
    site = frame.snapshot(arguments.node) if run.in_replica else frame.site(arguments.node)
    callee = Frame(run, function.file, function, dict(bound), frame.branch, site, routine.closure)
    if not run.in_replica:
        run.facts.calls.setdefault(function, []).append(bound)
    result = run.enter(frame, callee, arguments, partial(run_body, callee))
    run.last_calls[function] = (bound, result)
    return result


def _give_up(frame: Frame, routine: Routine, arguments: Arguments, reason: str) -> Value:
    frame.note(Happening.LIMIT, arguments.node, routine, Plain("text", reason))
    return frame.run.unknown_result(frame, arguments.all())


def read_property(frame: Frame, node: ast.expr, function: Function, receiver: Value) -> Value:
    run = frame.run
    if (
        function in run.stack
        or not function.positional
        or run.program.is_library_to(frame.file, function)
    ):
        return UNKNOWN
    names = {function.positional[0].arg: receiver}
    reader = Frame(run, function.file, function, names, frame.branch, frame.site(node))
    if run.in_replica or "cached_property" not in function.decorators:
        return run_body(reader)
    if (receiver, function) not in run.cached_properties:
        run.cached_properties[receiver, function] = run_body(reader)
    return run.cached_properties[receiver, function]


def run_body(frame: Frame) -> Value:
    """Interpret the frame's function, and return its result."""
    run, function = frame.run, frame.function
    assert function
    run.facts.entered.setdefault(function, run.assignments)
    run.stack.append(function)
    for parameter in function.parameters if frame.file.seen else ():
        if given := frame.names.get(parameter.arg):
            frame.names[parameter.arg] = run.as_seen(frame, parameter, given)
    body = function.node.body
    if isinstance(body, ast.expr):
        result = frame.eval(body)
    else:
        falls_through = not frame.execute(body)
        results = [value for _, value in frame.returns]
        result = join_results([*results, NONE] if falls_through and not results else results)
        if frame.yields:
            result = Items("iterator", frame.yields)
    run.stack.pop()
    if frame.global_names and run.top:
        run.top.names.update((n, frame.names[n]) for n in frame.global_names if n in frame.names)
    return result
