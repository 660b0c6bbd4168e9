"""What each kind of value does when it is called, indexed, iterated over and so on.

A module that brings a kind of value registers its behaviours: `@ATTRIBUTE.of(Tensor)`.
"""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

from dpfix.analysis.domain.events import Arguments, Operand
from dpfix.analysis.domain.values import UNKNOWN, Choice, Value
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project.syntax import Located

Handling = TypeVar("Handling", bound=Callable[..., Any])
Specific = TypeVar("Specific", bound=Callable[..., Any])


class Behaviour(dict[type, Handling]):
    """The function for each type of value. `Value` is the type of the unknown, and the default."""

    def __init__(self, default: Handling) -> None:
        super().__init__({Value: default})
        self.choices: dict[type, Callable[..., Value | None]] = {}

    def __missing__(self, kind: type) -> Handling:
        return self.setdefault(kind, self[Value])

    def of(self, *kinds: type) -> Callable[[Specific], Specific]:
        def register(function: Any) -> Any:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register

    def of_choices_with(self, *kinds: type) -> Callable[[Specific], Specific]:
        """Register a function that gets a whole `Choice`. With None, each option is tried."""

        def register(function: Any) -> Any:
            self.choices.update(dict.fromkeys(kinds, function))
            return function

        return register

    def as_one(self, choice: Choice, *arguments: Any) -> Value | None:
        special = (self.choices.get(type(option)) for option in choice.options)
        function = next(filter(None, special), None)
        return function(*arguments) if function else None


def _unknown(*ignored: Any) -> Value:
    return UNKNOWN


def _nothing(*ignored: Any) -> None:
    return None


def call_attribute(frame: Frame, node: ast.Attribute, owner: Value, arguments: Arguments) -> Value:
    """Call a method that has no model: read the attribute, and then call that."""
    return call_value(frame, get_attribute(frame, node, owner, node.attr), arguments)


ATTRIBUTE: Behaviour[Callable[[Frame, ast.expr, Any, str], Value]] = Behaviour(_unknown)
SET_ATTRIBUTE: Behaviour[Callable[[Frame, Located, Any, str, Value], None]] = Behaviour(_nothing)
CALL: Behaviour[Callable[[Frame, Any, Arguments], Value]] = Behaviour(
    lambda frame, callee, arguments: frame.run.call_unknown(frame, arguments)
)
METHOD: Behaviour[Callable[[Frame, ast.Attribute, Any, Arguments], Value]] = Behaviour(
    call_attribute
)
ELEMENT: Behaviour[Callable[[Frame, ast.expr, Any], Value]] = Behaviour(_unknown)
UNPACK: Behaviour[Callable[[Frame, ast.expr, Any, list[str]], list[Value]]] = Behaviour(
    lambda frame, node, value, names: [element(frame, node, value)] * len(names)
)
ITEM: Behaviour[Callable[[Frame, ast.Subscript, Any, Value], Value]] = Behaviour(_unknown)
SET_ITEM: Behaviour[Callable[[Frame, ast.Subscript, Any, Value, Operand], None]] = Behaviour(
    _nothing
)
LOOP: Behaviour[Callable[[Frame, ast.expr, Any], None]] = Behaviour(_nothing)
"""Notes that a `for` goes over the value."""
BOUND: Behaviour[Callable[[Frame, ast.expr, Any], None]] = Behaviour(_nothing)
"""Notes that the value is a slice's bound."""
NEGATE: Behaviour[Callable[[Any], Value]] = Behaviour(lambda value: value)
IS_NONE: Behaviour[Callable[[Frame, ast.expr, Any], bool | None]] = Behaviour(_nothing)

# Either operand's type may answer. None leaves it to the other's, and then to plain Python.
ARITHMETIC: Behaviour[Callable[[Frame, Located, ast.operator, Operand, Operand], Value | None]] = (
    Behaviour(_nothing)
)
COMPARE: Behaviour[Callable[[Frame, ast.Compare, Operand, Operand], Value | None]] = Behaviour(
    _nothing
)
IN_PLACE: Behaviour[Callable[[Frame, ast.AugAssign, Any, Value], bool | None]] = Behaviour(_nothing)
"""`+=` and its kin. True if that is all there is to do."""


def get_attribute(frame: Frame, node: ast.expr, owner: Value, name: str) -> Value:
    return ATTRIBUTE[type(owner)](frame, node, owner, name)


def set_attribute(frame: Frame, node: Located, owner: Value, name: str, value: Value) -> None:
    SET_ATTRIBUTE[type(owner)](frame, node, owner, name, value)


def call_value(frame: Frame, callee: Value, arguments: Arguments) -> Value:
    return CALL[type(callee)](frame, callee, arguments)


def call_method(frame: Frame, node: ast.Attribute, owner: Value, arguments: Arguments) -> Value:
    return METHOD[type(owner)](frame, node, owner, arguments)


def element(frame: Frame, node: ast.expr, value: Value) -> Value:
    """Return any one of the things that iterating over a value gives."""
    return ELEMENT[type(value)](frame, node, value)


def unpack(frame: Frame, node: ast.expr, value: Value, names: list[str]) -> list[Value]:
    """Return the values of `a, b, ... = value`."""
    return UNPACK[type(value)](frame, node, value, names)


def get_item(frame: Frame, node: ast.Subscript, value: Value, key: Value) -> Value:
    return ITEM[type(value)](frame, node, value, key)
