"""Call expressions, and what calling a class, an object or a choice of them does."""

import ast

from dpfix.analysis.domain.events import Arguments, Event, Operand
from dpfix.analysis.domain.joins import distinct, join_results
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Choice,
    Items,
    Object,
    Partial,
    Routine,
    Type,
    Value,
)
from dpfix.analysis.interpreter.behaviours import (
    CALL,
    ITEM,
    METHOD,
    call_method,
    call_value,
    get_item,
)
from dpfix.analysis.interpreter.frame import Frame, handles
from dpfix.analysis.interpreter.functions import call_routine
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class


@handles(ast.Call)
def evaluate_call(frame: Frame, node: ast.Call) -> Value:
    callee = node.func
    if type(callee) is not ast.Attribute:
        value = frame.eval(callee)
        return CALL[type(value)](frame, value, _arguments(frame, node))
    owner = callee.value
    if type(owner) is ast.Call and type(owner.func) is ast.Name and owner.func.id == "super":
        return _call_super(frame, callee.attr, _arguments(frame, node))
    receiver = frame.eval(owner)
    arguments = _arguments(frame, node)
    if callee.attr in frame.run.watched_methods:
        frame.run.facts.add(Event(f".{callee.attr}", frame.site(node), receiver, arguments))
    return METHOD[type(receiver)](frame, callee, receiver, arguments)


def _arguments(frame: Frame, call: ast.Call) -> Arguments:
    arguments = Arguments(call, [], {})
    spread: list[Operand] = []
    for node in call.args:
        if type(node) is ast.Starred:
            value = frame.eval(node.value)
            if not spread and type(value) is Items and value.exact and value.kind != "dict":
                arguments.positional += [(node, member) for member in value.members]
            else:
                spread.append((node, value))
        elif spread:
            spread.append((node, Items("tuple", [frame.eval(node)])))
        else:
            arguments.positional.append((node, frame.eval(node)))
    for keyword in call.keywords:
        value = frame.eval(keyword.value)
        if keyword.arg:
            arguments.named[keyword.arg] = (keyword.value, value)
        elif (names := _keyword_names(value)) is not None and type(value) is Items:
            node = syntax.untouchable(keyword.value)
            arguments.named.update(
                (name, (node, member)) for name, member in zip(names, value.members, strict=True)
            )
        else:
            arguments.open_ended = True
    if spread:
        arguments.spread, arguments.open_ended = spread, True
    return arguments


def _keyword_names(value: Value) -> list[str] | None:
    if type(value) is not Items or not value.exact:
        return None
    names = [getattr(key, "constant", None) for key in value.keys]
    return [str(name) for name in names] if all(isinstance(name, str) for name in names) else None


def _call_super(frame: Frame, name: str, arguments: Arguments) -> Value:
    function = frame.function
    if not (function and function.owner and function.positional):
        return UNKNOWN
    instance = frame.names.get(function.positional[0].arg, UNKNOWN)
    cls = getattr(instance, "cls", None)
    if cls is None or type(instance) is Type:
        return frame.run.unknown_result(frame, arguments.all())
    if method := frame.run.program.lineage(cls).method(name, after=function.owner):
        return call_routine(frame, Routine(method, instance), arguments)
    return frame.run.call_inherited(frame, instance, name, arguments)


@CALL.of(Type)
def _construct(frame: Frame, callee: Type, arguments: Arguments) -> Value:
    if callee.applied:
        return frame.run.call_inherited(frame, callee, "apply", arguments)
    if special := frame.run.construct(frame, callee.cls, arguments):
        return special
    instance = Object(callee.cls, frame.site(arguments.node), frame.run)
    if initialiser := frame.run.program.lineage(callee.cls).method("__init__"):
        call_routine(frame, Routine(initialiser, instance), arguments)
    return instance


@CALL.of(Object)
def _call_object(frame: Frame, callee: Object, arguments: Arguments) -> Value:
    return call_special(frame, callee, callee.cls, "__call__", arguments)


@ITEM.of(Object)
def _item_of_object(frame: Frame, node: ast.Subscript, owner: Object, key: Value) -> Value:
    return item_by_method(frame, node, owner, owner.cls, key)


def item_by_method(
    frame: Frame, node: ast.Subscript, owner: Value, cls: Class, key: Value
) -> Value:
    if frame.run.program.lineage(cls).method("__getitem__") is None:
        return get_item(frame, node, UNKNOWN, key)
    call = ast.copy_location(ast.Call(node.value, [node.slice], []), node)
    return call_special(frame, owner, cls, "__getitem__", Arguments(call, [(node.slice, key)], {}))


def call_special(frame: Frame, owner: Value, cls: Class, name: str, arguments: Arguments) -> Value:
    method = frame.run.program.lineage(cls).method(name)
    return call_routine(frame, Routine(method, owner), arguments) if method else UNKNOWN


@CALL.of(Partial)
def _call_partial(frame: Frame, callee: Partial, given: Arguments) -> Value:
    bound, hidden = callee.arguments, syntax.untouchable(given.node)
    positional: list[Operand] = [(hidden, value) for _, value in bound.positional]
    named: dict[str, Operand] = {name: (hidden, value) for name, (_, value) in bound.named.items()}
    open_ended = bound.open_ended or given.open_ended
    completed = Arguments(
        given.node, positional + given.positional, named | given.named, open_ended, given.spread
    )
    return call_value(frame, callee.function, completed)


@CALL.of(Choice)
def _call_choice(frame: Frame, callee: Choice, arguments: Arguments) -> Value:
    return CALL.as_one(callee, frame, callee, arguments) or join_results(
        [call_value(frame, option, arguments) for option in distinct(callee)]
    )


@METHOD.of(Choice)
def _method_of_choice(
    frame: Frame, node: ast.Attribute, owner: Choice, arguments: Arguments
) -> Value:
    if together := METHOD.as_one(owner, frame, node, owner, arguments):
        return together
    each = distinct(owner) if frame.run.in_replica else owner.options
    return join_results([call_method(frame, node, option, arguments) for option in each])
