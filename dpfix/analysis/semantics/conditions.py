"""What a test says about the branches that it guards."""

import ast
import re
from collections.abc import Iterator

from dpfix.analysis import naming
from dpfix.analysis.evidence import Branch
from dpfix.analysis.frame import Frame
from dpfix.analysis.joins import join_all
from dpfix.analysis.syntax import last_name, lines_text
from dpfix.analysis.values import Choice, Plain, Tensor, Value, Wrapper, options

Atom = tuple[str, bool]
_NEGATED: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.NotEq: ast.Eq,
    ast.IsNot: ast.Is,
    ast.NotIn: ast.In,
    ast.LtE: ast.Gt,
    ast.Lt: ast.GtE,
}


def outcome(
    frame: Frame,
    test: ast.expr,
    when_true: list[ast.stmt] | ast.expr,
    when_false: list[ast.stmt] | ast.expr,
) -> bool | None:
    """Evaluates a test, and gives its result on a machine with GPUs where that is known."""
    value = frame.eval(test)
    if (
        type(value) is Plain
        and value.constant is not ...
        and (frame.run.in_replica or _tests_none(test) or _tests_a_given_flag(frame, test))
    ):
        return bool(value.constant)
    if frame.run.in_replica:
        return _cuda_outcome(frame, test, when_true, when_false)
    return None


def _tests_a_given_flag(frame: Frame, test: ast.expr) -> bool:
    """In a script, `build(parallel=False)` decides the branches of that one call."""
    flag = test.operand if isinstance(test, ast.UnaryOp) else test
    parameters = frame.function.parameters if frame.function and frame.caller else ()
    return frame.run.is_script and any(p.arg == getattr(flag, "id", "") for p in parameters)


def _tests_none(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.IsNot)


def _cuda_outcome(
    frame: Frame, test: ast.expr, *branches: list[ast.stmt] | ast.expr
) -> bool | None:
    """The side of a CUDA test that does not move anything is meant for the CPU."""
    source = frame.file.source
    line = lines_text(source, test).lower()
    if not ("cuda" in line or "gpu" in line or "device" in line) or not naming.CUDA_SWITCH.search(
        source.segment(test)
    ):
        return None
    texts = [
        source.segment(side)
        if isinstance(side, ast.expr)
        else "".join(lines_text(source, s) for s in side)
        for side in branches
    ]
    moves = [
        ".cuda(" in text or ".cuda." in text or ".to(" in text or "device=" in text
        for text in texts
    ]
    return moves[0] if moves[0] != moves[1] else None


def enter(frame: Frame, outer: Branch, test: ast.expr, result: bool) -> None:
    """Continues on one side of a test."""
    frame.branch = (*outer, (test, result))
    if frame.run.facts.wraps:
        _narrow_wrappers(frame)
    elif isinstance(test, ast.Call) and result and test.args and isinstance(test.args[0], ast.Name):
        asked = last_name(test.args[-1] if last_name(test.func) == "isinstance" else test.func)
        value = frame.names.get(test.args[0].id)
        if asked in ("Tensor", "is_tensor") and type(value) is Tensor and value.subject:
            value.subject.tensor_on.add(frame.branch)


def _narrow_wrappers(frame: Frame) -> None:
    for name, value in frame.names.items():
        if isinstance(value, Wrapper | Choice):
            frame.names[name] = narrowed(value, name, frame.branch)


def narrowed(value: Value, spelling: str, branch: Branch) -> Value:
    """The value without the wrappers that cannot be there on this branch."""
    if not any(type(option) is Wrapper for option in options(value)):
        return value
    known = atoms(branch)
    is_bare = (f"wrapped({spelling.rpartition('.')[2]})", False) in known
    kept = [
        option.inner
        if type(option) is Wrapper and (is_bare or contradict(known, atoms(option.site.branch)))
        else option
        for option in options(value)
    ]
    return join_all(kept)


def atoms(branch: Branch) -> set[Atom]:
    return {
        atom
        for test, result in branch
        if isinstance(test, ast.expr)
        for atom in _atoms(test, result)
    }


def contradict(first: set[Atom], second: set[Atom]) -> bool:
    if any((text, not result) in second for text, result in first):
        return True
    equal = [
        dict(text.split(" Eq ", 1) for text, r in side if r and " Eq " in text)
        for side in (first, second)
    ]
    return any(
        set(values.split("|")).isdisjoint(equal[1].get(name, values).split("|"))
        for name, values in equal[0].items()
    )


def _atoms(test: ast.expr, result: bool) -> Iterator[Atom]:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _atoms(test.operand, not result)
    elif isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == result:
        for value in test.values:
            yield from _atoms(value, result)
        yield _spelling(test), result
    elif isinstance(test, ast.Compare) and len(test.ops) == 1:
        operator = type(test.ops[0])
        left, right = _spelling(test.left), _spelling(test.comparators[0])
        if operator is ast.In and (choices := getattr(test.comparators[0], "elts", None)):
            operator, right = ast.Eq, "|".join(map(_spelling, choices))
        yield (
            f"{left} {_NEGATED.get(operator, operator).__name__} {right}",
            result != (operator in _NEGATED),
        )
    elif isinstance(test, ast.Call) and len(test.args) == 2 and _asks_if_wrapped(test):
        yield f"wrapped({_spelling(test.args[0])})", result
    else:
        yield _spelling(test), result


def _asks_if_wrapped(call: ast.Call) -> bool:
    asked = ast.unparse(call.args[1])
    function = last_name(call.func)
    return (function == "isinstance" and bool(re.search(r"(?i:parallel)|\bD?DP\b", asked))) or (
        function == "hasattr" and asked == "'module'"
    )


def _spelling(node: ast.expr) -> str:
    """`opt.fp16` and `self.opt.fp16` are taken to be one setting."""
    return last_name(node) or ast.unparse(node)
