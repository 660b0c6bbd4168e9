"""Lists, tuples, sets and dicts, and iterating over or indexing a choice of values."""

import ast

from dpfix.analysis.domain.events import Arguments, Operand
from dpfix.analysis.domain.joins import MAX_OPTIONS, join_all
from dpfix.analysis.domain.values import (
    DATA,
    NONE,
    UNKNOWN,
    Choice,
    Items,
    Plain,
    Value,
    constant_of,
)
from dpfix.analysis.interpreter.behaviours import (
    ELEMENT,
    IN_PLACE,
    ITEM,
    LOOP,
    SET_ITEM,
    UNPACK,
    element,
    get_item,
    unpack,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project import syntax


@ELEMENT.of(Items)
def _element(frame: Frame, node: ast.expr, items: Items) -> Value:
    return join_all(items.keys if items.kind == "dict" else items.members)


@ELEMENT.of(Choice)
def _element_of_choice(frame: Frame, node: ast.expr, choice: Choice) -> Value:
    return join_all(element(frame, node, option) for option in choice.options)


def loop_over(frame: Frame, node: ast.expr, value: Value) -> Value:
    """Return the value of the variable of a `for` statement or a comprehension."""
    LOOP[type(value)](frame, node, value)
    return element(frame, node, value)


@UNPACK.of(Items)
def _unpack(frame: Frame, node: ast.expr, items: Items, names: list[str]) -> list[Value]:
    if items.exact and items.kind != "dict" and len(items.members) == len(names):
        return list(items.members)
    first = items.members[: min(items.head, len(names))]
    return first + [element(frame, node, items)] * (len(names) - len(first))


@UNPACK.of(Choice)
def _unpack_choice(frame: Frame, node: ast.expr, choice: Choice, names: list[str]) -> list[Value]:
    rows = [unpack(frame, node, option, names) for option in choice.options if option is not NONE]
    return [join_all(column) for column in zip(*rows, strict=True)] or [UNKNOWN] * len(names)


def item_of(node: ast.Subscript, items: Items, key: Value) -> Value:
    constant = constant_of(key)
    if isinstance(node.slice, ast.Slice):
        end = syntax.literal(node.slice.upper)
        is_a_start = not (node.slice.lower or node.slice.step)
        if is_a_start and type(end) is int and end <= _in_place(items):
            return Items("tuple", items.members[:end], exact=True)
        return Items(items.kind, list(items.members))
    if type(constant) is int and 0 <= constant < items.head:
        return items.members[constant]
    if items.kind == "dict" and constant is not ...:
        pairs = zip(items.keys, items.members, strict=True)
        return join_all(value for held, value in pairs if constant_of(held) in (constant, ...))
    length = len(items.members)
    if items.exact and type(constant) is int and -length <= constant < length:
        return items.members[constant]
    return join_all(items.members)


def _in_place(value: Value) -> int:
    """Count how many of a tuple's first members are known."""
    if type(value) is not Items or value.kind != "tuple":
        return 0
    return len(value.members) if value.exact else value.head


@ITEM.of(Choice)
def _item_of_choice(frame: Frame, node: ast.Subscript, choice: Choice, key: Value) -> Value:
    return ITEM.as_one(choice, frame, node, choice, key) or join_all(
        get_item(frame, node, option, key) for option in choice.options
    )


@SET_ITEM.of(Items)
def store_item(
    frame: Frame, node: ast.Subscript, items: Items, key: Value, stored: Operand
) -> None:
    is_range = isinstance(node.slice, ast.Slice)
    add_member(items, element(frame, node, stored[1]) if is_range else stored[1], key)


@SET_ITEM.of(Choice)
def _store_in_choice(
    frame: Frame, node: ast.Subscript, choice: Choice, key: Value, stored: Operand
) -> None:
    for option in choice.options:
        SET_ITEM[type(option)](frame, node, option, key, stored)


@IN_PLACE.of(Items)
def _add_in_place(frame: Frame, node: ast.AugAssign, items: Items, value: Value) -> bool:
    extends = items.kind == "list" and isinstance(node.op, ast.Add)
    if extends:
        extend(frame, node.value, items, value)
    return extends


def add_member(items: Items, member: Value, key: Value = UNKNOWN) -> None:
    items.exact = False
    if len(items.members) < MAX_OPTIONS and (items.kind == "dict" or member not in items.members):
        items.members.append(member)
        if items.kind == "dict":
            items.keys.append(key)


def items_method(frame: Frame, items: Items, name: str, arguments: Arguments) -> Value:
    node = arguments.node
    if name in ("append", "add", "appendleft"):
        add_member(items, arguments.first)
    elif name in ("insert", "setdefault"):
        add_member(items, arguments.rest().first, arguments.first)
    elif name in ("extend", "update"):
        extend(frame, node, items, arguments.first)
        for keyword, (_, value) in arguments.named.items():
            add_member(items, value, Plain("text", keyword))
    elif name in ("reverse", "sort", "remove", "pop", "clear"):
        items.exact = False
    if name in ("pop", "get", "setdefault"):
        return join_all(items.members)
    if name == "copy":
        return Items(items.kind, list(items.members), items.exact, list(items.keys))
    if name in ("values", "itervalues"):
        return Items("iterator", list(items.members))
    if name in ("items", "iteritems"):
        pair = Items("tuple", [join_all(items.keys), join_all(items.members)], exact=True)
        return Items("iterator", [pair])
    return Items("iterator", list(items.keys)) if name == "keys" else DATA


def extend(frame: Frame, node: ast.expr, items: Items, source: Value) -> None:
    if type(source) is not Items:
        add_member(items, element(frame, node, source))
    elif items.kind != "dict":
        for member in list(source.keys if source.kind == "dict" else source.members):
            add_member(items, member)
    elif source.kind == "dict":
        for key, member in list(zip(source.keys, source.members, strict=True)):
            add_member(items, member, key)
    else:
        for pair in list(source.members):
            key, member = unpack(frame, node, pair, ["", ""])
            add_member(items, member, key)


def combine_sequences(frame: Frame, operator: ast.operator, *operands: Operand) -> Value:
    kind = next(value.kind for _, value in operands if type(value) is Items)
    exact = [value for _, value in operands if type(value) is Items and value.exact]
    is_short = sum(len(items.members) for items in exact) <= 2 * MAX_OPTIONS
    if len(exact) == 2 and is_short and isinstance(operator, ast.Add):
        return Items(kind, exact[0].members + exact[1].members, exact=True)
    result = Items("list" if kind == "dict" else kind, [])
    # `[empty(0)] * steps` only reserves slots.
    if isinstance(operator, ast.Mult) and exact:
        if all(getattr(member, "rows", None) == 0 for member in exact[0].members):
            return result
    first = operands[0][1]
    if type(first) is Items and isinstance(operator, ast.Add):  # `(loss,) + outputs[2:]`
        result.head = _in_place(first)
        result.members = first.members[: result.head]
    for node, value in operands:
        if type(value) is Items or isinstance(operator, ast.Add):
            extend(frame, node, result, value)
    return result
