"""The abstract values: what each thing is, and where it lives."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dpfix.analysis.evidence import Branch, Coverage, Subject
from dpfix.analysis.scopes import Class, File, Function
from dpfix.analysis.syntax import Located

if TYPE_CHECKING:
    from dpfix.analysis.facts import Move, Origin
    from dpfix.analysis.frame import Arguments, Frame, Run


class Place(Enum):
    CPU = "the CPU"
    FIXED = "one fixed GPU"
    CURRENT = "the current GPU"
    MODEL = "the replica's device, as its weights are"
    INPUT = "wherever an argument of forward is"
    UNKNOWN = "an unknown device"


@dataclass(slots=True, eq=False)
class Site:
    """A node, as one path through the program reaches it."""

    file: File
    node: Located
    function: Function | None = None
    branch: Branch = ()
    caller: Site | None = None
    names: dict[str, Value] = field(default_factory=dict)
    """The local names that are certainly bound here. Filled only where a fix may need them."""

    def at(self, node: Located) -> Site:
        return Site(self.file, node, self.function, self.branch, self.caller, self.names)

    def guards(self) -> list[str]:
        """The tests on the way here, as code."""
        return [ast.unparse(test) for test, _ in self.branch if isinstance(test, ast.expr)]

    def callers(self) -> Iterator[Site]:
        site = self.caller
        while site:
            yield site
            site = site.caller


class Value:
    __slots__ = ()


UNKNOWN = Value()


@dataclass(slots=True, eq=False)
class Plain(Value):
    """Python data that holds no tensor."""

    kind: Literal["none", "number", "text", "size", "array", "dtype", "data"]
    constant: object = ...
    site: Site | None = None
    role: Literal["", "batch size", "longest", "dotted"] = ""
    """`dotted` is a float or a string that has, or prints with, a dot."""


NONE = Plain("none", None)
NUMBER = Plain("number")
TEXT = Plain("text")
SIZE = Plain("size")
DTYPE = Plain("dtype")
DATA = Plain("data")


@dataclass(slots=True, eq=False)
class Device(Value):
    place: Place
    index: int | None = None
    defined: Site | None = None
    of: Tensor | None = None
    """The tensor that it was taken from, on the forward path."""
    passed: Move | None = None
    """Set once it has been handed to a helper, where a fix belongs at that call."""


NOT_BATCH = -1

Tag = Literal[
    "",
    "parameter",
    "buffer",
    "trainable",
    "packed",
    "hidden",
    "longest",
    "distribution",
    "gathered",
]


@dataclass(slots=True, eq=False)
class Tensor(Value):
    """A tensor, or with `subject` set, a value that may turn out to be one."""

    place: Place
    subject: Subject | None = None
    roots: tuple[Subject, ...] = ()
    """The arguments whose device it shares."""
    origins: tuple[Origin, ...] = ()
    """Why it does not follow the replica."""
    rank: int | None = None
    leading: Subject | int | None = None
    """Dim 0: that of an argument, a known size, or `NOT_BATCH`."""
    tag: Tag = ""
    otherwise: Literal["", "none", "other"] = ""
    """What it is on the paths where it is no tensor."""
    moves: tuple[Move, ...] = ()
    left: tuple[Origin, ...] = ()
    """The origins that a move has freed it from."""
    made: Site | None = None
    """Where it was created or placed. In a replica, set only if no input went into it."""

    def derived(self, rank: int | None = None, keeps_leading: bool = False) -> Tensor:
        """The result of an operation on this tensor alone."""
        leading = self.leading if keeps_leading else None
        return Tensor(
            self.place,
            self.subject,
            self.roots,
            self.origins,
            rank,
            leading,
            moves=self.moves,
            left=self.left,
            made=self.made,
        )


@dataclass(slots=True, eq=False)
class Items(Value):
    """A list, tuple, set or dict. With `exact`, `members` is its content in order."""

    kind: Literal["list", "tuple", "set", "dict", "iterator"]
    members: list[Value]
    exact: bool = False
    keys: list[Value] = field(default_factory=list)
    parameters_of: Module | None = None


@dataclass(slots=True, eq=False)
class Assignment:
    site: Site
    """The statement, or the call that registers the value."""
    value: Value
    initialised: bool
    """`Module.__init__` has run."""
    late: bool
    """It stands in a method that `__init__` does not call."""
    order: int


@dataclass(slots=True, eq=False)
class Attribute:
    name: str
    value: Value
    owner: Class | None = None
    assignments: list[Assignment] = field(default_factory=list)
    assigned_on: Coverage = field(default_factory=Coverage)
    registered_on: Coverage = field(default_factory=Coverage)
    registered: bool = False
    """It is a buffer or a Parameter, whatever its value looks like."""


@dataclass(slots=True, eq=False)
class Module(Value):
    """An `nn.Module`: one of the project's (`cls`), torch's (`layer`) or a third party's."""

    site: Site | None
    cls: Class | None = None
    layer: str = ""
    weight: str | None = None
    has_state: bool = True
    certain: bool = True
    children: Items | None = None
    attributes: dict[str, Attribute] | None = None
    """Set on the instance that a constructor run fills. Others share that one's."""
    arguments: list[tuple[ast.expr, Value]] = field(default_factory=list)
    within: Module | None = None
    """The module that cannot be read and that this one was taken from."""
    registered: bool = False
    placed: list[tuple[Site, Device]] = field(default_factory=list)
    wrapped_parts: list[Wrapper] = field(default_factory=list)
    """What a script has assigned to it, as in `model.features = DataParallel(model.features)`."""
    added_after_move: Site | None = None
    escaped: bool = False
    """Code that cannot be read has had it, and may have moved it."""
    origin: Origin | None = None
    made_by: Run | None = None
    """Only this run may change the marks above, so that results do not depend on order."""


@dataclass(slots=True, eq=False)
class Object(Value):
    """An instance of one of the project's other classes."""

    cls: Class
    site: Site | None
    made_by: Run
    arguments: list[Value] = field(default_factory=list)
    attributes: dict[str, Attribute] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Wrapper(Value):
    """`nn.DataParallel(inner)`."""

    site: Site
    inner: Value
    device_ids: tuple[ast.expr, Value] | None = None
    exposed: bool = False
    """The script has taken it out of another wrapper."""


@dataclass(slots=True, eq=False)
class Stale(Value):
    """Something of the original module's, which a replica reaches through a plain attribute."""

    value: Value
    attribute: Attribute


@dataclass(slots=True, eq=False)
class Routine(Value):
    function: Function
    receiver: Value | None = None
    closure: Frame | None = None


@dataclass(slots=True, eq=False)
class Partial(Value):
    """`functools.partial`, or a function bound with `types.MethodType`."""

    function: Value
    arguments: Arguments


@dataclass(slots=True, eq=False)
class Checkpoint(Value):
    """The result of `owner.state_dict()`."""

    site: Site
    owner: Value


@dataclass(slots=True, eq=False)
class Type(Value):
    cls: Class
    applied: bool = False
    """This is the `apply` of an autograd Function, not the class itself."""


@dataclass(slots=True, eq=False)
class Namespace(Value):
    """A Python module or package of the project."""

    path: Path


@dataclass(slots=True, eq=False)
class External(Value):
    """Something from outside the project, by its dotted name."""

    name: str
    may_be_a_device: bool = False


@dataclass(slots=True, eq=False)
class Choice(Value):
    options: tuple[Value, ...]


@dataclass(slots=True, eq=False)
class Lazy(Value):
    """A value that callers supply. Finding them is costly, and most are never needed."""

    name: str
    compute: Callable[[], Value] | None
    attribute: Attribute | None = None
    result: Value = UNKNOWN


def force(value: Value) -> Value:
    while type(value) is Lazy:
        compute, value.compute = value.compute, None
        if compute:
            value.result = force(compute())
        value = value.result
    return value


def options(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is Choice else (value,)


def leaves(value: Value, depth: int = 4) -> Iterator[Value]:
    """Everything inside nested containers and choices."""
    if isinstance(value, Items | Choice):
        if depth:
            for member in value.members if isinstance(value, Items) else value.options:
                yield from leaves(member, depth - 1)
    else:
        yield value


def forced_leaves(value: Value, depth: int = 4) -> Iterator[Value]:
    for leaf in leaves(value, depth):
        if type(leaf) is not Lazy:
            yield leaf
        elif depth:
            yield from forced_leaves(force(leaf), depth - 1)


def tensors_in(value: Value) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    return [leaf for leaf in leaves(value) if type(leaf) is Tensor]
