"""Following the sides of a test, and joining them again."""

import ast
from itertools import compress
from operator import is_not

from dpfix.analysis.domain.base import Branch
from dpfix.analysis.domain.conditions import may_be_wrapped, narrowed, simple_tests
from dpfix.analysis.domain.joins import join
from dpfix.analysis.domain.values import Choice, Distributed, Lazy, TypeTest, Value, Wrapper
from dpfix.analysis.interpreter.frame import Frame, Names, Side

_MAY_NARROW = {Choice, Wrapper, Distributed, Lazy}


def evaluate_test(frame: Frame, test: ast.expr) -> Value:
    value = frame.run.facts.tests[test] = frame.eval(test)
    return value


def outcome(frame: Frame, test: ast.expr, when_true: Side, when_false: Side) -> bool | None:
    """Evaluate a test, and return its result if only one side needs to be followed."""
    value = evaluate_test(frame, test)
    if type(value) is TypeTest and value.is_complete and not (value.passing and value.failing):
        return bool(value.passing)
    return frame.run.side_taken(frame, test, (when_true, when_false))


def take_side(frame: Frame, outer: Branch, test: ast.expr, result: bool) -> None:
    """Continue on one side of a test. It may change the frame's names, so copy those first."""
    frame.branch = (*outer, (test, result))
    run = frame.run
    is_compound = type(test) in (ast.BoolOp, ast.UnaryOp)
    for part, passed in simple_tests(frame.branch[-1:]) if is_compound else ((test, result),):
        if passed and type(asked := run.facts.tests.get(part)) is TypeTest and asked.proves:
            asked.proves.tensor_on.add(frame.branch)
    if run.has_choices:
        for name, value in frame.names.items():
            if type(value) in _MAY_NARROW and may_be_wrapped(value):
                frame.names[name] = narrowed(value, frame.branch, run.facts.tests)


def merge(frame: Frame, first: Names, second: Names) -> None:
    merged = frame.names
    merged.update(first)
    # A long function has a hundred names, and few of them differ.
    for name in compress(first, map(is_not, first.values(), map(second.get, first))):
        if name in second:
            merged[name] = join(first[name], second[name])
    frame.run.merged(frame, first, second)
    if len(first) != len(second) or first.keys() != second.keys():
        merged.update((name, second[name]) for name in second if name not in first)
        frame.maybe_unbound |= first.keys() ^ second.keys()


def merge_all(frame: Frame, survivors: list[Names]) -> None:
    if survivors:
        frame.names.update(survivors[0])
    for other in survivors[1:]:
        merge(frame, frame.names.copy(), other)
