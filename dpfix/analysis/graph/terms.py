"""How a value was computed: the steps that led to it, also through the modules that were called."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Choice,
    Gathered,
    Items,
    Module,
    Place,
    Plain,
    Returned,
    Site,
    Tensor,
    Value,
)
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.program import Program

MAX_STEPS = 100
"""How far back a question follows one chain of steps."""
EITHER = "either"
"""The function of a value that differs between paths, or that is another with its shape kept."""
DERIVED = "derived"
"""The function of a step of which only the operand is known, such as `x.T`."""
MEMBERS = "members"
"""The function of a list, tuple or dict."""
COMBINING = {"add", "sub", "mul", "div", "other", "pow", "lerp"}
"""The functions that combine their operands item by item."""

TermInput = tuple[ast.expr | None, "Term"]


@dataclass(eq=False)
class TermScope:
    """A run, and for a forward, the call that led to it."""

    program: Program
    facts: Facts
    caller: TermScope | None = None
    given: dict[str, TermInput] = field(default_factory=dict)
    """By parameter name."""
    called_at: Site | None = None
    is_script: bool = False
    _terms: dict[Value, Term] = field(default_factory=dict)
    _callees: dict[Event, TermScope | None] = field(default_factory=dict)

    @property
    def is_outermost(self) -> bool:
        """Whether this forward's arguments are those that are split."""
        return self.caller is None or self.caller.is_script

    def term(self, value: Value) -> Term:
        if value not in self._terms:
            self._terms[value] = Term(self, value)
        return self._terms[value]

    def callee(self, call: Event) -> TermScope | None:
        if call not in self._callees:
            cls = getattr(call.receiver, "cls", None)
            summary = self.program.forward(cls) if cls else None
            given = named_arguments(call, summary.entry) if summary else ()
            inputs: dict[str, TermInput] = {name: (node, self.term(v)) for name, node, v in given}
            self._callees[call] = (
                TermScope(self.program, summary.facts, self, inputs, call.site) if summary else None
            )
        return self._callees[call]

    def call_that_gave(self, value: Value) -> Event | None:
        """Find the event of the layer, move or factory that gave a value. They do not mark it."""

        def index() -> dict[Value, Event]:
            found: dict[Value, Event] = {}
            for event in (event for events in self.facts.events.values() for event in events):
                is_new = (
                    type(event.result) is Tensor or getattr(event.result, "site", 0) is event.site
                )
                given = (value for _, value in event.arguments.all())
                if is_new and "." in event.name and event.result not in given:
                    found.setdefault(event.result, event)
            return found

        return self.program.remember(("results", self.facts), index).get(value)


@dataclass(eq=False)
class Term:
    scope: TermScope
    value: Value

    @cached_property
    def call(self) -> Event | None:
        step = getattr(self.value, "step", None)
        if type(step) is Event:
            return step
        is_marked = isinstance(step, Returned | Gathered)
        is_a_result = isinstance(self.value, Tensor | Plain) and not is_marked
        return self.scope.call_that_gave(self.value) if is_a_result else None

    @property
    def gathered(self) -> Gathered | None:
        step = getattr(self.value, "step", self.value)
        return step if type(step) is Gathered else None

    @property
    def site(self) -> Site | None:
        return self.call.site if self.call else None

    @property
    def layer(self) -> Module | None:
        receiver = self.call.receiver if self.call else None
        return receiver if type(receiver) is Module else None

    @cached_property
    def function(self) -> str:
        """`sum` for `x.sum()`, `add` for `a + b`, `Linear` for that layer. Empty if unknown."""
        if self.layer:
            return self.layer.layer
        if self.call:
            name = self.call.function.rstrip("_")
            return f"python {name}" if self.call.name.startswith("builtins.") else name
        if type(getattr(self.value, "step", None)) is Tensor:
            return DERIVED
        return MEMBERS if type(self.value) is Items else EITHER if self.inputs else ""

    @property
    def argument(self) -> str:
        """The parameter of forward that this is."""
        value = self.value
        if type(value) is not Tensor or value.step or value.subject is None or self.call:
            return ""
        name = value.subject.name
        return name if self.scope.facts.arguments.get(name) is value.subject else ""

    @cached_property
    def inputs(self) -> list[TermInput]:
        scope, value, step = self.scope, self.value, getattr(self.value, "step", None)
        if call := self.call:
            operands: list[TermInput] = [(n, scope.term(v)) for n, v in call.arguments.all()]
            if call.name.startswith("torch.Tensor."):
                return [
                    (getattr(call.node.func, "value", None), scope.term(call.receiver)),
                    *operands,
                ]
            return operands
        if type(step) is Returned:
            callee = scope.callee(step.call)
            return [(None, callee.term(step.value))] if callee else []
        if self.argument in scope.given and not scope.is_outermost:
            return [(None, scope.given[self.argument][1])]
        if type(step) is Tensor:
            return [(None, scope.term(step))]
        if isinstance(value, Items | Choice):
            step = tuple(value.members) if isinstance(value, Items) else value.options
        return [(None, scope.term(part)) for part in step] if type(step) is tuple else []

    @property
    def operands(self) -> list[Term]:
        return [term for _, term in self.inputs]

    @property
    def rank(self) -> int | None:
        return getattr(self.value, "rank", None)

    def history(self) -> Iterator[Term]:
        """This term and all that went into it, nearest first."""
        queue, seen = [self], {self}
        for term in queue:
            yield term
            for operand in term.operands:
                if operand not in seen:
                    seen.add(operand)
                    queue.append(operand)

    def is_from_weights(self) -> bool:
        """Whether it is certain that no input went into it."""
        for term in self.history():
            is_hidden = term.argument and not all(
                type(t.value) in (Tensor, Plain) for t in term.operands
            )
            if term.layer or is_hidden or getattr(term.value, "role", "") == "rows":
                return False
            for node, operand in term.inputs:
                value = operand.value
                if type(value) is Tensor and not operand.function and not _is_stored(node, value):
                    return False
        return bool(self.function) or (type(self.value) is Tensor and _is_stored(None, self.value))


def _is_stored(node: ast.expr | None, tensor: Tensor) -> bool:
    """Whether a tensor is a weight or an attribute, and no result of an unread module."""
    if tensor.subject or tensor.axis or tensor.place is Place.INPUT:
        return False
    return tensor.rank is not None or bool(tensor.tag) or isinstance(node, ast.Attribute)
