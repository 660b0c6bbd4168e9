"""Calls to the project's own functions, which are interpreted in place."""

import ast
import re

from dpfix.analysis.facts import Meeting, Origin
from dpfix.analysis.frame import Arguments, Frame
from dpfix.analysis.joins import join_results
from dpfix.analysis.scopes import Function
from dpfix.analysis.semantics.devices import arrived, hand_over
from dpfix.analysis.semantics.mixing import note_escapes, opaque, parts
from dpfix.analysis.values import (
    NONE,
    UNKNOWN,
    Device,
    Items,
    Lazy,
    Place,
    Plain,
    Routine,
    Site,
    Tensor,
    Value,
    tensors_in,
)

MAX_DEPTH = 12
MAX_SETUP_DEPTH = 6
_MOVES_TENSORS = re.compile(r"(?:is_tensor\(|Tensor\)).*:\s+return \w+\.(?:to|cuda)\(")


def bind(
    frame: Frame, function: Function, arguments: Arguments, receiver: Value | None
) -> dict[str, Value]:
    """The value of each parameter in one call."""
    names = [parameter.arg for parameter in function.positional]
    signature = function.node.args
    bound: dict[str, Value] = {}
    if receiver is not None and names:
        bound[names.pop(0)] = receiver
    in_replica = frame.run.in_replica
    values = [
        hand_over(frame, arguments.node, op) if in_replica and type(op[1]) is Device else op[1]
        for op in arguments.positional
    ]
    bound.update(zip(names, values, strict=False))
    extra = Items("dict", [])
    for name, operand in arguments.named.items():
        value = hand_over(frame, arguments.node, operand) if in_replica else operand[1]
        if any(parameter.arg == name for parameter in function.parameters):
            bound[name] = value
        else:
            extra.keys.append(Plain("text", name))
            extra.members.append(value)
    if signature.vararg:
        bound[signature.vararg.arg] = Items("tuple", values[len(names) :], not arguments.open_ended)
    if signature.kwarg:
        extra.exact = not arguments.open_ended
        bound[signature.kwarg.arg] = extra
    for parameter in function.parameters:
        if parameter.arg not in bound:
            default = function.defaults.get(parameter.arg)
            if arguments.open_ended or default is None:
                bound[parameter.arg] = opaque(frame, arguments.spread)
            else:
                bound[parameter.arg] = Frame(frame.run, function.file).eval(default)
    return bound


def call_routine(frame: Frame, routine: Routine, arguments: Arguments) -> Value:
    run, function = frame.run, routine.function
    if function in run.stack or len(run.stack) >= MAX_DEPTH or run.calls_left <= 0:
        return opaque(frame, arguments.all())
    if not run.in_replica and not _matters_to_setup(frame, routine, arguments):
        return UNKNOWN
    bound = bind(frame, function, arguments, routine.receiver)
    site = frame.snapshot(arguments.node) if run.in_replica else frame.site(arguments.node)
    callee = Frame(run, function.file, function, bound, frame.branch, site, routine.closure)
    if not run.in_replica:
        run.facts.calls.setdefault(function, []).append(dict(bound))
        return run_body(callee)

    callee.received = _received(frame, site, arguments)
    origins, moves = len(run.facts.origins), len(run.facts.moves)
    result = run_body(callee)
    if callee.received and _moves_any_structure(function):
        result = arrived(result)
    if origins < len(run.facts.origins) or moves < len(run.facts.moves):
        _note_exits(frame, site, result, origins, moves)
    return result


def _moves_any_structure(function: Function) -> bool:
    """The usual recursive `to_device(batch, device)`, whose last `return` is not for tensors."""
    return (
        bool(_MOVES_TENSORS.search(function.text)) and function.text.count(f"{function.name}(") > 1
    )


def _matters_to_setup(frame: Frame, routine: Routine, arguments: Arguments) -> bool:
    """Most of what a script calls parses options and loads data, and is not worth following."""
    if len(frame.run.stack) >= MAX_SETUP_DEPTH:
        note_escapes(frame, arguments)
        return False
    if routine.receiver or routine.function.may_build:
        return True
    return any(
        not isinstance(value, Plain | Lazy) and value is not UNKNOWN for _, value in arguments.all()
    )


def read_property(frame: Frame, node: ast.expr, function: Function, receiver: Value) -> Value:
    run = frame.run
    if function in run.stack or len(run.stack) >= MAX_DEPTH or not function.positional:
        return UNKNOWN
    names = {function.positional[0].arg: receiver}
    return run_body(Frame(run, function.file, function, names, frame.branch, frame.site(node)))


def run_body(frame: Frame) -> Value:
    """Interprets the frame's function and gives what it returns."""
    run, function = frame.run, frame.function
    assert function
    run.calls_left -= 1
    run.facts.entered.setdefault(function, run.assignments)
    run.stack.append(function)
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


def _received(frame: Frame, site: Site, arguments: Arguments) -> dict[Origin, Meeting]:
    """The strays that a call hands over, each with the outermost place that could move it."""
    operands = [op for op in arguments.all() if isinstance(op[1], Tensor | Items)]
    found = [part for operand in operands for part in parts(*operand)]
    strays = [part for part in found if part[2].origins]
    if not strays:
        return {}
    partners = [(n, t) for n, _, t in found if not t.origins and t.place is not Place.UNKNOWN]
    return {
        origin: frame.received.get(origin)
        or Meeting(site, site.at(node), value, partners, "optional")
        for node, value, tensor in strays
        for origin in tensor.origins
    }


def _note_exits(frame: Frame, site: Site, result: Value, origins: int, moves: int) -> None:
    """Records the call as a place to move what the callee made and has not yet used."""
    facts = frame.run.facts
    for tensor in tensors_in(result):
        for origin in tensor.origins:
            if not origin.meetings and origin in facts.origins[origins:]:
                origin.exits.append((site, result))
        for move in tensor.moves:
            if not move.used_in and move in facts.moves[moves:]:
                move.exits.append((site, result))
