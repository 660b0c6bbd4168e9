"""A run of one process of a distributed job: it follows spawned workers, and knows samplers."""

import ast
from collections.abc import Callable

from dpfix.analysis.domain.events import Arguments, Event
from dpfix.analysis.domain.values import (
    Distributed,
    Object,
    Optimizer,
    Routine,
    Value,
    leaves,
    options,
)
from dpfix.analysis.interpreter.frame import Frame, Side
from dpfix.analysis.project import syntax
from dpfix.analysis.runs.setup_run import SetupRun

ENTERED = "entered"
"""The event for a call to the project's own code. The receiver is the `Routine`."""
HANDED_ON = "handed on"
"""The event for a wrapper that is given to code that cannot be read."""
PASSED_BY = "passed by"
"""The event for `wrapper.module(x)` or `wrapper.module.method(x)`, on a model of unknown kind."""


class RankRun(SetupRun):
    __slots__ = ()
    is_rank = True
    watched_methods = frozenset(["to", "cuda"])

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        for _, value in arguments.all():
            for wrapper in (leaf for leaf in leaves(value) if type(leaf) is Distributed):
                frame.note(HANDED_ON, arguments.node, wrapper)
        callee = arguments.node.func
        for model in (callee, getattr(callee, "value", None)):
            if (
                isinstance(model, ast.Attribute)
                and model.attr == "module"
                and syntax.is_pure(model)
            ):
                for option in options(frame.eval(model.value)):
                    if type(option) is Distributed:
                        frame.note(PASSED_BY, arguments.node, option)
        return SetupRun.call_unknown(self, frame, arguments)

    def side_taken(self, frame: Frame, test: ast.expr, sides: tuple[Side, Side]) -> bool | None:
        match test:
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
                if isinstance(frame.names.get(name), Object | Optimizer):
                    return isinstance(op, ast.IsNot)
        return SetupRun.side_taken(self, frame, test, sides)

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        if callee.function and callee.caller:
            self.facts.add(Event(ENTERED, callee.caller, Routine(callee.function), arguments))
        return SetupRun.enter(self, frame, callee, arguments, run)
