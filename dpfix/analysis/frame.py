"""The interpreter's state: one `Run` for each entry point, one `Frame` for each call."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from dpfix.analysis.evidence import Branch
from dpfix.analysis.facts import Facts, Meeting, Operand, Origin
from dpfix.analysis.scopes import File, Function
from dpfix.analysis.syntax import Located
from dpfix.analysis.values import UNKNOWN, Module, Site, Value

if TYPE_CHECKING:
    from dpfix.analysis.program import Program

Handler = TypeVar("Handler", bound=Callable[..., Any])

EXPRESSIONS: dict[type[ast.AST], Callable[[Frame, Any], Value]] = {}
STATEMENTS: dict[type[ast.AST], Callable[[Frame, Any], bool | None]] = {}


def handles(*node_types: type[ast.AST]) -> Callable[[Handler], Handler]:
    """Registers the meaning of a node. A statement's handler returns True if control leaves."""

    def register(handler: Handler) -> Handler:
        for node_type in node_types:
            (STATEMENTS if issubclass(node_type, ast.stmt) else EXPRESSIONS)[node_type] = handler
        return handler

    return register


@dataclass(slots=True, eq=False)
class Run:
    program: Program
    in_replica: bool
    """Whether this is a forward path. Constructors and scripts are not."""
    is_script: bool = False
    """Whether to look into the modules that it builds. A run that only supplies arguments must
    not, or it would come to depend on the very constructor that is waiting for them."""
    root: Module | None = None
    facts: Facts = field(default_factory=Facts)
    stack: list[Function] = field(default_factory=list)
    calls_left: int = 400
    assignments: int = 0
    initialised: bool = False
    late: bool = False
    creates_on_device: bool = False
    """Inside `with torch.device(x.device)`."""
    written: dict[tuple[Value, str], tuple[Branch, Value]] = field(default_factory=dict)
    """What the forward path has assigned to attributes. It dies with the replica."""
    weight_uses: int = 0
    top: Frame | None = None
    """The script's top level, when the run started there."""
    snapshots: list[tuple[Frame, Site]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Arguments:
    node: ast.Call
    positional: list[Operand]
    named: dict[str, Operand]
    open_ended: bool = False
    """A `*` or `**` argument hides how many there are."""
    spread: Sequence[Operand] = ()
    """The `*` arguments, and what follows them."""

    def get(self, position: int, name: str) -> Operand | None:
        return (
            self.positional[position] if position < len(self.positional) else self.named.get(name)
        )

    def value(self, position: int = 0, name: str = "") -> Value:
        operand = self.get(position, name)
        return operand[1] if operand else UNKNOWN

    def all(self) -> list[Operand]:
        return [*self.positional, *self.named.values()] if self.named else self.positional

    def after(self, first: Operand) -> Arguments:
        return Arguments(
            self.node, [first, *self.positional], self.named, self.open_ended, self.spread
        )

    def rest(self) -> Arguments:
        return Arguments(self.node, self.positional[1:], self.named, self.open_ended, self.spread)


@dataclass(slots=True, eq=False)
class Frame:
    run: Run
    file: File
    function: Function | None = None
    names: dict[str, Value] = field(default_factory=dict)
    branch: Branch = ()
    caller: Site | None = None
    closure: Frame | None = None
    returns: list[tuple[Site, Value]] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)
    global_names: list[str] = field(default_factory=list)
    maybe_unbound: frozenset[str] = frozenset()
    received: dict[Origin, Meeting] = field(default_factory=dict)
    """The strays among this call's arguments, as the outermost caller passed them."""

    def eval(self, node: ast.expr) -> Value:
        # Four nodes in ten are local names.
        if type(node) is ast.Name and (value := self.names.get(node.id)):
            return value
        handler = EXPRESSIONS.get(type(node))
        return handler(self, node) if handler else UNKNOWN

    def execute(self, body: list[ast.stmt]) -> bool:
        """Runs statements, and tells whether control always leaves them early."""
        for statement in body:
            handler = STATEMENTS.get(type(statement))
            if handler and handler(self, statement):
                return True
        return False

    def site(self, node: Located) -> Site:
        return Site(self.file, node, self.function, self.branch, self.caller)

    def snapshot(self, node: Located) -> Site:
        """A site that also knows the names in scope, so that a fix there can find an anchor."""
        names = self.names.copy()
        for name in self.maybe_unbound:
            names.pop(name, None)
        site = Site(self.file, node, self.function, self.branch, self.caller, names)
        if self.run.in_replica:
            self.run.snapshots.append((self, site))
        return site
