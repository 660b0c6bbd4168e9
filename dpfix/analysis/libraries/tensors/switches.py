"""Tests that choose between code for a GPU and code for the CPU."""

import ast
import re
from collections.abc import Sequence

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    UNKNOWN,
    Plain,
    Site,
    Value,
    force,
    options,
    stored_constant,
)
from dpfix.analysis.interpreter.frame import Frame, Side
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.project.syntax import Located

_MAY_MOVE = re.compile(r"cuda|device|to\b")


def asks_for_cuda(facts: Facts, test: ast.expr) -> bool:
    """Tell whether a test that has been evaluated asks if there is a GPU, or what is on it."""
    if isinstance(test, ast.UnaryOp):
        return asks_for_cuda(facts, test.operand)
    if isinstance(test, ast.BoolOp):
        return any(asks_for_cuda(facts, part) for part in test.values)
    value = facts.tests.get(test, UNKNOWN)
    if _is_cuda_test(value):
        return True
    names = syntax.identifiers(test)
    hinted = any(hints.looks_like_cuda_switch(n) or hints.looks_like_cpu_switch(n) for n in names)
    return hinted and stored_constant(value) is ...


def known_outcome(facts: Facts, test: ast.expr) -> bool | None:
    """Return a flag's outcome, if all the code that sets it agrees."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        known = known_outcome(facts, test.operand)
        return None if known is None else not known
    constant = stored_constant(facts.tests.get(test, UNKNOWN))
    return None if constant is ... else bool(constant)


def is_switched_off(facts: Facts, site: Site) -> bool:
    """Tell whether the flags, as the project sets them, never lead to a site."""
    return any(
        known_outcome(facts, test) is (not result) for test, result in simple_tests(site.branch)
    )


def side_for_gpus(frame: Frame, test: ast.expr, sides: tuple[Side, Side]) -> bool | None:
    """Pick the side of a CUDA test that runs on GPUs: the only one that moves anything."""
    file, facts = frame.file, frame.run.facts
    first, second = frame.run.program.remember(
        ("sides", test), lambda: [_moves_something(file, side) for side in sides]
    )
    if first == second:
        return True if not first and _fetches_from_a_gpu(facts, test, sides[0]) else None
    return first if asks_for_cuda(facts, test) or known_outcome(facts, test) == first else None


def _fetches_from_a_gpu(facts: Facts, test: ast.expr, side: Side) -> bool:
    """Recognise `if x.is_cuda: x = x.cpu()`, which leaves `x` on the CPU either way."""
    # A comparison or a stored flag may mean either outcome.
    asks = syntax.last_name(getattr(test, "func", test)) in ("is_cuda", "is_available")
    is_on_a_gpu = asks and _is_cuda_test(facts.tests.get(test, UNKNOWN))
    return is_on_a_gpu and any(syntax.calls_in(part, "cpu") for part in _parts_of(side))


def _parts_of(side: Side) -> Sequence[Located]:
    return [side] if isinstance(side, ast.expr) else side


def _is_cuda_test(value: Value) -> bool:
    return any(
        option.role == "cuda test" or (option.source is not None and _is_cuda_test(option.source))
        for option in map(force, options(force(value)))
        if type(option) is Plain
    )


def _moves_something(file: File, side: Side) -> bool:
    parts = _parts_of(side)
    if not parts:
        return False
    starts = file.source.line_starts
    start, end = starts[parts[0].lineno - 1], starts[parts[-1].end_lineno or 0]
    return bool(_MAY_MOVE.search(file.source.text, start, end)) and any(
        (isinstance(node, ast.Attribute) and node.attr in ("cuda", "to"))
        or (isinstance(node, ast.keyword) and node.arg == "device")
        for part in parts
        for node in syntax.walk(part)
    )
