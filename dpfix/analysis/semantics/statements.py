"""Control flow."""

import ast

from dpfix.analysis.evidence import Branch
from dpfix.analysis.frame import Frame, handles
from dpfix.analysis.joins import join
from dpfix.analysis.semantics import conditions, containers, names
from dpfix.analysis.semantics.batch_dims import note_batch_dim
from dpfix.analysis.semantics.expressions import arithmetic
from dpfix.analysis.semantics.layers import register
from dpfix.analysis.semantics.targets import assign
from dpfix.analysis.values import (
    NONE,
    UNKNOWN,
    Device,
    Items,
    Module,
    Place,
    Plain,
    Routine,
    Tensor,
    Type,
    Value,
    Wrapper,
    options,
)

Names = dict[str, Value]


@handles(ast.Expr)
def _expression(frame: Frame, node: ast.Expr) -> None:
    if type(node.value) is not ast.Constant:
        frame.eval(node.value)


@handles(ast.Assign)
def _assign(frame: Frame, node: ast.Assign) -> None:
    value = frame.eval(node.value)
    if type(value) is Plain and frame.run.in_replica:
        note_batch_dim(frame, node)
    for target in node.targets:
        if type(target) is ast.Name:
            if frame.run.facts.wraps and getattr(node.value, "attr", "") == "module":
                _note_unwrap(frame, node, frame.names.get(target.id))
            frame.names[target.id] = value
        else:
            assign(frame, target, value, node)


def _note_unwrap(frame: Frame, node: ast.Assign, previous: Value | None) -> None:
    wrappers = [option for option in options(previous or UNKNOWN) if type(option) is Wrapper]
    frame.run.facts.unwraps += [(frame.site(node), wrapper) for wrapper in wrappers[:1]]


@handles(ast.AnnAssign)
def _annotated_assign(frame: Frame, node: ast.AnnAssign) -> None:
    if node.value:
        assign(frame, node.target, frame.eval(node.value), node)


@handles(ast.AugAssign)
def _augmented_assign(frame: Frame, node: ast.AugAssign) -> None:
    current, value = frame.eval(node.target), frame.eval(node.value)
    if type(current) is Items and current.kind == "list" and isinstance(node.op, ast.Add):
        containers.extend(frame, node.value, current, value)
        return
    if type(current) is Module:
        if current.children is not None and current.made_by is frame.run:
            containers.extend(frame, node.value, current.children, value)
            register(frame, containers.element(frame, node.value, value), direct=False)
        return
    if type(current) is Tensor:
        for origin in current.origins:
            origin.writes.append(frame.site(node))
    result = arithmetic(
        frame, node, node.op, (node.target, current), (node.value, value), in_place=True
    )
    # The first replica shares its buffers with the original, so a counter in one is right.
    counts = type(value) is Plain and getattr(current, "tag", "") == "buffer"
    if not (counts or (isinstance(node.target, ast.Subscript) and type(current) is Tensor)):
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
    return True


@handles(ast.Assert)
def _assert(frame: Frame, node: ast.Assert) -> None:
    frame.eval(node.test)


@handles(ast.Delete)
def _delete(frame: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            frame.names[target.id] = UNKNOWN


@handles(ast.If)
def _if(frame: Frame, node: ast.If) -> bool:
    known = conditions.outcome(frame, node.test, node.body, node.orelse)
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
        conditions.enter(frame, outer, node.test, result)
        if only_raises:
            frame.branch = outer
        if not frame.execute(body):
            survivors.append((frame.names, frame.branch))
    frame.names, frame.branch = before, outer
    if len(survivors) == 1:
        before.update(survivors[0][0])
        frame.branch = survivors[0][1]
    elif survivors:
        _merge(frame, survivors[0][0], survivors[1][0])
        if len(frame.returns) > returns:
            frame.branch = (*outer, (node, True))
    return not survivors


def _follow_one_side(frame: Frame, node: ast.If, known: bool) -> bool:
    """Other callers, or a machine with no GPU, take the other side and bind other names."""
    outer, bound = frame.branch, set(frame.names)
    frame.branch = (*outer, (node.test, known))
    left = frame.execute(node.body if known else node.orelse)
    frame.branch = outer
    frame.maybe_unbound |= frame.names.keys() - bound
    return left


def _merge(frame: Frame, first: Names, second: Names) -> None:
    merged = frame.names
    leaders: list[tuple[Names, Tensor | None]] = []
    for name, value in first.items():
        other = second.get(name)
        merged[name] = value if other is None or other is value else join(value, other)
        if type(value) is Device and other is NONE:
            leaders.append((first, value.of))
        elif type(other) is Device and value is NONE:
            leaders.append((second, other.of))
    # `device = bands.device` on one side, and `bands` made with `device=None` on the other.
    for side, tensor in leaders:
        merged.update((name, value) for name, value in side.items() if value is tensor)
    if len(first) != len(second) or first.keys() != second.keys():
        merged.update((name, second[name]) for name in second if name not in first)
        frame.maybe_unbound |= first.keys() ^ second.keys()


@handles(ast.For, ast.AsyncFor, ast.While)
def _loop(frame: Frame, node: ast.For | ast.AsyncFor | ast.While) -> None:
    """A loop is taken to run at least once, and is run again only for a new stray or wrapper."""
    run, outer, before = frame.run, frame.branch, frame.names.copy()
    first_snapshot, first_origin = len(run.snapshots), len(run.facts.origins)
    wraps = len(run.facts.wraps)
    source = frame.eval(node.test if isinstance(node, ast.While) else node.iter)
    for again in (False, True):
        if (
            again
            and not _carries_a_stray(frame, before, first_origin)
            and len(run.facts.wraps) == wraps
        ):
            break
        if not isinstance(node, ast.While):
            assign(frame, node.target, containers.loop_over(frame, node.iter, source))
        frame.execute(node.body)
        frame.branch = outer
    frame.maybe_unbound |= frame.names.keys() - before.keys()
    if len(run.snapshots) > first_snapshot:
        _forget_rebound(frame, before, first_snapshot)
    frame.execute(node.orelse)


def _carries_a_stray(frame: Frame, before: Names, first_origin: int) -> bool:
    fresh = [origin for origin in frame.run.facts.origins[first_origin:] if not origin.meetings]
    return bool(fresh) and any(
        type(value) is Tensor
        and name in before
        and any(origin in fresh for origin in value.origins)
        for name, value in frame.names.items()
    )


def _forget_rebound(frame: Frame, before: Names, first_snapshot: int) -> None:
    """A name that the body rebinds to something else is no anchor on the next round."""
    for name, value in before.items():
        after = frame.names.get(name)
        if after is not value and not (
            type(after) is Tensor and not (after.subject or after.origins or after.otherwise)
        ):
            for owner, site in frame.run.snapshots[first_snapshot:]:
                if owner is frame and site.names.get(name) is value:
                    del site.names[name]


@handles(ast.With, ast.AsyncWith)
def _with(frame: Frame, node: ast.With | ast.AsyncWith) -> bool:
    run, outer = frame.run, frame.run.creates_on_device
    for item in node.items:
        context = frame.eval(item.context_expr)
        if type(context) is Device and context.place not in (Place.CPU, Place.FIXED):
            run.creates_on_device = run.in_replica
        if item.optional_vars:
            assign(frame, item.optional_vars, UNKNOWN)
    left = frame.execute(node.body)
    run.creates_on_device = outer
    return left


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
    _merge_all(frame, survivors)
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
    _merge_all(frame, survivors)


def _merge_all(frame: Frame, survivors: list[Names]) -> None:
    if survivors:
        frame.names.update(survivors[0])
    for other in survivors[1:]:
        _merge(frame, frame.names.copy(), other)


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
            frame.names[name] = names.imported(frame.run, frame.file, node, alias)
