"""Control flow."""

import ast

from dpfix.analysis.domain.base import Branch
from dpfix.analysis.domain.values import NONE, UNKNOWN, Routine, Type
from dpfix.analysis.interpreter.assignment import assign
from dpfix.analysis.interpreter.behaviours import IN_PLACE
from dpfix.analysis.interpreter.branching import evaluate_test, merge, merge_all, outcome, take_side
from dpfix.analysis.interpreter.containers import loop_over
from dpfix.analysis.interpreter.expressions import arithmetic
from dpfix.analysis.interpreter.frame import Frame, Names, handles
from dpfix.analysis.interpreter.names import imported


@handles(ast.Expr)
def _expression(frame: Frame, node: ast.Expr) -> None:
    if type(node.value) is not ast.Constant:
        frame.eval(node.value)


@handles(ast.Assign)
def _assign(frame: Frame, node: ast.Assign) -> None:
    value = frame.eval(node.value)
    frame.run.assigned(frame, node, value)
    for target in node.targets:
        if type(target) is ast.Name:
            frame.names[target.id] = value
        else:
            assign(frame, target, value, node)


@handles(ast.AnnAssign)
def _annotated_assign(frame: Frame, node: ast.AnnAssign) -> None:
    if node.value:
        assign(frame, node.target, frame.eval(node.value), node)


@handles(ast.AugAssign)
def _augmented_assign(frame: Frame, node: ast.AugAssign) -> None:
    current, value = frame.eval(node.target), frame.eval(node.value)
    if not IN_PLACE[type(current)](frame, node, current, value):
        result = arithmetic(frame, node, node.op, (node.target, current), (node.value, value))
        assign(frame, node.target, result, node)


@handles(ast.Return)
def _return(frame: Frame, node: ast.Return) -> bool:
    value = frame.eval(node.value) if node.value else NONE
    at_the_root = frame.caller is None and frame.run.in_replica
    frame.returns.append(
        ((frame.snapshot if at_the_root else frame.site)(node.value or node), value)
    )
    return True


@handles(ast.Global)
def _global(frame: Frame, node: ast.Global) -> None:
    top = frame.run.top
    if top and top.file is frame.file:
        frame.global_names += node.names
        frame.names.update((name, top.names[name]) for name in node.names if name in top.names)


@handles(ast.Raise)
def _raise(frame: Frame, node: ast.Raise) -> bool:
    for message in getattr(node.exc, "args", ()):
        if isinstance(message, ast.JoinedStr) and not frame.run.in_replica:
            frame.eval(message)
    return True


@handles(ast.Assert)
def _assert(frame: Frame, node: ast.Assert) -> None:
    evaluate_test(frame, node.test)
    if node.msg and not frame.run.in_replica:
        _evaluate_aside(frame, node.test, node.msg)


def _evaluate_aside(frame: Frame, test: ast.expr, message: ast.expr) -> None:
    """Evaluate an assertion's message on its own branch, as no code runs after it."""
    names, outer = frame.names, frame.branch
    frame.names = names.copy()
    take_side(frame, outer, test, False)
    frame.eval(message)
    frame.names, frame.branch = names, outer


@handles(ast.Delete)
def _delete(frame: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            frame.names[target.id] = UNKNOWN


@handles(ast.If)
def _if(frame: Frame, node: ast.If) -> bool:
    known = outcome(frame, node.test, node.body, node.orelse)
    outer, before = frame.branch, frame.names
    if known is not None:
        return _follow_one_side(frame, node, known)
    survivors: list[tuple[Names, Branch]] = []
    returns = len(frame.returns)
    for result, body in ((True, node.body), (False, node.orelse)):
        frame.names = before.copy()
        # A side that only raises takes nothing away from what the other side proves.
        other = node.orelse if result else node.body
        only_raises = bool(other) and isinstance(other[-1], ast.Raise)
        take_side(frame, outer, node.test, result)
        if only_raises:
            frame.branch = outer
        if not frame.execute(body):
            survivors.append((frame.names, frame.branch))
    frame.names, frame.branch = before, outer
    if len(survivors) == 1:
        before.update(survivors[0][0])
        frame.branch = survivors[0][1]
    elif survivors:
        merge(frame, survivors[0][0], survivors[1][0])
        if len(frame.returns) > returns:
            frame.branch = (*outer, (node, True))
    return not survivors


def _follow_one_side(frame: Frame, node: ast.If, known: bool) -> bool:
    """Run one side. Its new names may be unbound, as other callers take the other side."""
    outer, bound = frame.branch, set(frame.names)
    frame.branch = (*outer, (node.test, known))
    left = frame.execute(node.body if known else node.orelse)
    frame.branch = outer
    frame.maybe_unbound |= frame.names.keys() - bound
    return left


@handles(ast.For, ast.AsyncFor, ast.While)
def _loop(frame: Frame, node: ast.For | ast.AsyncFor | ast.While) -> None:
    outer, bound = frame.branch, set(frame.names)
    source = frame.eval(node.test if isinstance(node, ast.While) else node.iter)

    def run_once() -> None:
        if not isinstance(node, ast.While):
            assign(frame, node.target, loop_over(frame, node.iter, source))
        frame.execute(node.body)
        frame.branch = outer

    frame.run.loop(frame, run_once)
    frame.maybe_unbound |= frame.names.keys() - bound
    frame.execute(node.orelse)


@handles(ast.With, ast.AsyncWith)
def _with(frame: Frame, node: ast.With | ast.AsyncWith) -> bool:
    contexts = frame.run.contexts
    depth = len(contexts)
    for item in node.items:
        contexts.append(frame.eval(item.context_expr))
        if item.optional_vars:
            assign(frame, item.optional_vars, UNKNOWN)
    leaves_early = frame.execute(node.body)
    del contexts[depth:]
    return leaves_early


@handles(ast.Try, ast.TryStar)
def _try(frame: Frame, node: ast.Try | ast.TryStar) -> bool:
    outer, before = frame.branch, frame.names
    frame.names, frame.branch = before.copy(), (*outer, (node, True)) if node.handlers else outer
    survivors = [] if frame.execute(node.body) or frame.execute(node.orelse) else [frame.names]
    for handler in node.handlers:
        frame.names, frame.branch = before.copy(), (*outer, (node, False))
        if not frame.execute(handler.body):
            survivors.append(frame.names)
    frame.names, frame.branch = before, outer
    merge_all(frame, survivors)
    return frame.execute(node.finalbody) or not survivors


@handles(ast.Match)
def _match(frame: Frame, node: ast.Match) -> None:
    frame.eval(node.subject)
    outer, before = frame.branch, frame.names
    survivors = [before.copy()]
    for case in node.cases:
        frame.names, frame.branch = before.copy(), (*outer, (case, True))
        captured = (getattr(pattern, "name", None) for pattern in ast.walk(case.pattern))
        frame.names.update((name, UNKNOWN) for name in captured if name)
        if not frame.execute(case.body):
            survivors.append(frame.names)
    frame.names, frame.branch = before, outer
    merge_all(frame, survivors)


@handles(ast.FunctionDef, ast.AsyncFunctionDef)
def _define_function(frame: Frame, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    function = frame.file.function_at(node, None, frame.function)
    frame.names[node.name] = Routine(function, closure=frame if frame.function else None)


@handles(ast.ClassDef)
def _define_class(frame: Frame, node: ast.ClassDef) -> None:
    frame.names[node.name] = Type(frame.file.class_at(node, frame.function))


@handles(ast.Import, ast.ImportFrom)
def _import(frame: Frame, node: ast.Import | ast.ImportFrom) -> None:
    # Top-level imports are resolved when they are first used.
    if frame.function:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            frame.names[name] = imported(frame.run, frame.file, node, alias)
