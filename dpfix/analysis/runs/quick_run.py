"""A run that only has to show what one function's own calls are given."""

from collections.abc import Callable
from functools import partial

from dpfix.analysis.domain.events import Arguments
from dpfix.analysis.domain.joins import join
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Choice,
    Items,
    Lazy,
    Object,
    Partial,
    Routine,
    Type,
    Value,
    force,
    leaves,
)
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.project.scopes import Function
from dpfix.analysis.runs.setup_run import SetupRun


class QuickRun(SetupRun):
    """A run that puts each call off until its result is needed.

    A call that may change or call what it is given cannot wait. The run does not see what the
    others do to a model, so ask a full run about models.
    """

    __slots__ = ()

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        if self._can_wait(callee, arguments):
            return Lazy("", partial(self._resume, run, self.stack.copy()))
        return super().enter(frame, callee, arguments, run)

    def _can_wait(self, callee: Frame, arguments: Arguments) -> bool:
        if callee.closure or (self.top and self.top.file is callee.file):
            return False  # It shares variables with code that is still running.
        given = (leaf for value in callee.names.values() for leaf in leaves(value))
        return not (
            any(isinstance(leaf, Object | Type | Routine | Partial) for leaf in given)
            or any(_is_changeable(value) for _, value in arguments.all())
        )

    def _resume(self, run: Callable[[], Value], stack: list[Function]) -> Value:
        # The calls that it makes are not kept, or they would depend on which results were needed.
        outer = self.stack, self.facts.calls
        self.stack, self.facts.calls = stack, {}
        result = force(run())
        self.stack, self.facts.calls = outer
        # In `config = load(); config.device = "cuda"`, the assignment has been missed.
        return join(result, UNKNOWN) if _is_changeable(result) else result


def _is_changeable(value: Value, depth: int = 2) -> bool:
    """Tell whether a value is, or holds, a list, a dict or an object."""
    if type(value) is Items and value.kind != "tuple":
        return True
    if depth and isinstance(value, Items | Choice):
        inner = value.members if isinstance(value, Items) else value.options
        return any(_is_changeable(member, depth - 1) for member in inner)
    return type(value) is Object
