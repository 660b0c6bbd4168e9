"""Runs outside any replica: constructors, scripts, and the functions that those call."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType

from dpfix.analysis.domain.events import Arguments, Happening
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Lazy,
    Loader,
    Object,
    Plain,
    Routine,
    Tensor,
    Type,
    Value,
    constant_of,
    leaves,
    shared,
    wrappers_in,
)
from dpfix.analysis.interpreter.frame import Frame, Names, Run, Side
from dpfix.analysis.libraries.distributed.parallel import WRAP
from dpfix.analysis.libraries.modules.subclasses import call_torchs_method, construct_subclass
from dpfix.analysis.libraries.python.observed import as_seen
from dpfix.analysis.libraries.tensors.mixing import note_escapes
from dpfix.analysis.project.scopes import Class, Function


@dataclass(slots=True, eq=False)
class SetupRun(Run):
    uneventful: dict[Function, int] = field(default_factory=dict)
    """The functions that took and gave only plain data, with how many wraps there had been."""

    def as_seen(self, frame: Frame, node: ast.expr | ast.arg, value: Value) -> Value:
        return as_seen(frame, node, value)

    def call_unknown(self, frame: Frame, arguments: Arguments) -> Value:
        note_escapes(frame, arguments)
        return UNKNOWN

    def construct(self, frame: Frame, cls: Class, arguments: Arguments) -> Value | None:
        return construct_subclass(frame, cls, arguments)

    def call_inherited(self, frame: Frame, owner: Value, name: str, arguments: Arguments) -> Value:
        return call_torchs_method(frame, owner, name, arguments)

    def follows(self, frame: Frame, routine: Routine, arguments: Arguments) -> bool:
        """Skip a call that only handles plain data, as most that a script repeats do."""
        home, given = routine.function.file, [value for _, value in arguments.all()]
        if self.uneventful.get(routine.function) == self._wraps:
            return not all(map(_holds_only_data, [routine.receiver or UNKNOWN, *given]))
        is_a_chore = (
            home is not frame.file
            and type(routine.receiver) in (NoneType, Type)
            and self.program.imports.is_plumbing(home.path)
        )
        return not (is_a_chore and all(map(_holds_only_data, given)))

    def enter(
        self, frame: Frame, callee: Frame, arguments: Arguments, run: Callable[[], Value]
    ) -> Value:
        if callee.function is None or callee.function not in self.last_calls:
            return run()
        given, wraps = list(callee.names.values()), self._wraps
        result = run()
        if wraps == self._wraps and _holds_only_data(result, lazy=False):
            if all(map(_holds_only_data, given)):
                self.uneventful[callee.function] = wraps
        return result

    @property
    def _wraps(self) -> int:
        return len(self.facts.events.get(WRAP, ()))

    def summarise(self, frame: Frame, bound: Names, earlier: tuple[Names, Value]) -> Value | None:
        arguments, result = earlier
        same = (
            value is arguments.get(name)
            or all(_is_dull(leaf) or type(leaf) is Tensor for leaf in leaves(value))
            for name, value in bound.items()
        )
        return shared(result) if all(same) and not any(map(wrappers_in, leaves(result))) else None

    def side_taken(self, frame: Frame, test: ast.expr, sides: tuple[Side, Side]) -> bool | None:
        constant = constant_of(self.facts.tests[test])
        if constant is ...:
            return None
        asks_none = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot)
        return bool(constant) if asks_none or self._tests_a_given_flag(frame, test) else None

    def assigned(self, frame: Frame, node: ast.Assign, value: Value) -> None:
        if self.has_choices and getattr(node.value, "attr", "") == "module":
            for target in node.targets:
                previous = frame.names.get(target.id) if type(target) is ast.Name else None
                for wrapper in wrappers_in(previous or UNKNOWN)[:1]:
                    frame.note(Happening.UNWRAP, node, wrapper)

    def loop(self, frame: Frame, run_body: Callable[[], None]) -> None:
        """Run the body, and again if it wrapped a model, as the next round would wrap it twice."""
        wraps = self._wraps
        run_body()
        if self._wraps > wraps:
            run_body()

    def _tests_a_given_flag(self, frame: Frame, test: ast.expr) -> bool:
        """Tell whether a script's call decides a test, as `build(parallel=False)` does."""
        flag = test.operand if isinstance(test, ast.UnaryOp) else test
        parameters = frame.function.parameters if frame.function and frame.caller else ()
        return self.is_script and any(p.arg == getattr(flag, "id", "") for p in parameters)


def _is_dull(value: Value) -> bool:
    return value is UNKNOWN or isinstance(value, Plain | Lazy)


def _holds_only_data(value: Value, depth: int = 2, *, lazy: bool = True) -> bool:
    """Tell whether a value holds no model, tensor, device or function, as far as can be seen."""
    for leaf in leaves(value):
        if type(leaf) is Object and depth:
            if not all(_holds_only_data(a.value, depth - 1) for a in leaf.attributes.values()):
                return False
        elif type(leaf) is Plain:
            if _is_a_gpu(leaf.constant):
                return False
        elif not (leaf is UNKNOWN or type(leaf) is Loader or (lazy and type(leaf) is Lazy)):
            return False
    return True


def _is_a_gpu(constant: object) -> bool:
    return isinstance(constant, str) and constant.startswith("cuda")
