"""Takes a size from a replica's own input, in place of one that is wrong for its share."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Site, Tensor, Value
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.queries.batches.batch_trace import Entry, Trace
from dpfix.analysis.queries.batches.layouts import trace_of
from dpfix.analysis.queries.batches.size_sources import defaulted_parameter, size_sources
from dpfix.analysis.queries.devices.anchors import is_sure_tensor
from dpfix.analysis.queries.modules.uses import has_unseen_callers
from dpfix.analysis.queries.wrappers.wrapping import called_paths
from dpfix.source.edits import Edit
from dpfix.transforms.edits import rewrite, signatures
from dpfix.transforms.edits.attempts import NoFixError, Step
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

Measure = tuple[str, int]
"""A parameter, and one of its dims."""


@dataclass(frozen=True, slots=True)
class _Need:
    """An expression that the size replaces, or a call that gets it as a further argument."""

    node: ast.expr
    keyword: str | None = None
    """For a call, what goes before the argument: `name=` or nothing."""

    def edits(self, file: File, size: str) -> list[Edit]:
        if self.keyword is None:
            return rewrite.replace(file.source, self.node, size)
        assert isinstance(self.node, ast.Call)
        return rewrite.add_argument(file.source, self.node, self.keyword + size)


def traces_through(target: Target, summary: Summary) -> Iterator[Trace]:
    """Find the traces that start at a wrapper and reach a module's forward."""
    wrapper = target.wrapper_of(summary)
    for root in called_paths(target.program, wrapper) if wrapper else [summary]:
        trace = trace_of(target.program, root)
        if summary.entry in trace.facts.entered:
            yield trace


def _trace(target: Target, summary: Summary) -> Trace:
    if trace := next(traces_through(target, summary), None):
        return trace
    raise NoFixError("the batch could not be followed to here")


def rows_for_stored(target: Target, summary: Summary, read: Site) -> list[Step]:
    """Replace a stored batch size, wherever the forward path reads it."""
    trace, needs = _trace(target, summary), defaultdict(list)
    is_own = "self" in syntax.identifiers(read.node)
    classes = target.program.lineage(summary.cls).classes
    for function in summary.facts.entered:
        is_in_scope = function.owner in classes if is_own else function.file is read.file
        if function.outer or not is_in_scope:
            continue
        for use in function.mentions(syntax.last_name(read.node)):
            if syntax.same_code(use.node, read.node) and not _divides(use):
                if use.is_store or isinstance(use.parent, ast.Compare):
                    raise NoFixError(f"line {use.node.lineno} also sets or tests the size")
                needs[function].append(_Need(use.node))
    if not needs:
        raise NoFixError("the size is read out of reach")
    code = read.file.source.segment(read.node)
    return list(_supply(target, trace, needs, partial(_rows, trace), "batch_size", code))


def _divides(use: syntax.Mention) -> bool:
    """Return whether the size is a divisor. A sum over the whole batch's size is right as it is."""
    is_a_division = isinstance(getattr(use.parent, "op", None), ast.Div)
    return is_a_division and use.node is not getattr(use.parent, "left", None)


def rows_for_passed(target: Target, summary: Summary, name: str) -> list[Step]:
    """Make forward measure its input, and no longer take the size as a parameter."""
    trace, forward = _trace(target, summary), summary.entry
    measures = _rows(trace, trace.entries[0])
    if not measures:
        raise NoFixError("forward has no tensor to take the size from")
    steps = [
        signatures.remove_parameter(forward, name),
        signatures.start_with(forward, f"{name} = {_spelled(measures[0])}"),
    ]
    for call in callers.every_call(target.program, summary, may_fail_silently=True):
        node, file = callers.passed_at(call.site, summary, name), call.site.file
        # A constant may be meant for something else, such as how many samples to draw.
        if node is None or syntax.literal(node) is not ...:
            raise NoFixError("other callers may pass another size")
        given = arguments_in(call.node)
        if node not in given[1:]:
            raise NoFixError("a call passes the size in a way that cannot be edited")
        before = given[given.index(node) - 1]
        steps.append((file, signatures.remove_from_list(file.source, before, node)))
    return steps


def width_for_longest(target: Target, summary: Summary, source: Site, lengths: Event) -> list[Step]:
    """Replace `lengths.max()` with the padded input's width."""
    function, file = source.function, source.file
    assert function and isinstance(source.node, ast.expr)
    if isinstance(syntax.parents_of(file.source, source.node)[-1], ast.Slice):
        raise NoFixError("the slice would have to go, with whatever relies on it")
    counted, value = lengths.arguments.positional[0]
    if padded := _counted_in(counted):
        return [(file, rewrite.replace(file.source, source.node, _spelled(padded)))]
    trace, subject = _trace(target, summary), value.subject if type(value) is Tensor else None
    if isinstance(counted, ast.GeneratorExp | ast.ListComp):
        widths = partial(_width_of_whole_rows, size_sources(source.at(counted.generators[0].iter)))
    elif subject and subject.position is not None:
        widths = partial(_widths, trace, subject.name)
    else:
        raise NoFixError("the lengths are computed, and may not be those of an input")
    needs = {function: [_Need(source.node)]}
    if source.caller and (parameter := defaulted_parameter(source)):
        needs = defaultdict(list)
        _pass_to(function, parameter, trace, needs)
    return list(_supply(target, trace, needs, widths, "max_len", file.source.segment(source.node)))


def _counted_in(lengths: ast.expr) -> Measure | None:
    """Return the tensor and the dim that `mask.sum(1)` or `(ids != 0).sum(1)` counts along."""
    if not isinstance(lengths, ast.Call) or syntax.last_name(lengths.func) != "sum":
        return None
    dim = syntax.literal(syntax.argument(lengths, 0, "dim"))
    node: ast.AST = lengths.func
    while isinstance(node, ast.Attribute | ast.Call | ast.Compare):
        if isinstance(node, ast.Call) and node.args and syntax.last_name(node.func) != "ne":
            return None
        node = next(ast.iter_child_nodes(node))
    return (node.id, dim) if isinstance(node, ast.Name) and type(dim) is int else None


def _supply(
    target: Target,
    trace: Trace,
    needs: dict[Function, list[_Need]],
    measure: Callable[[Entry], list[Measure]],
    name: str,
    old: str,
) -> Iterator[Step]:
    """Give each function the size: from one of its arguments, or else from its callers.

    `name` is for a new variable, and `old` is the code that unseen callers fall back on.
    """
    needs = defaultdict(list, needs)

    def depth(function: Function) -> int:
        sites = (e.caller for e in trace.entries if e.function is function and e.caller)
        return max((1 + len(list(caller.callers())) for caller in sites), default=0)

    while needs:
        function = max(needs, key=depth)
        places, local = needs.pop(function), signatures.free_name(function, name)
        first, *others = [measure(e) for e in trace.entries if e.function is function] or [[]]
        found = next((m for m in first if all(m in other for other in others)), None)
        if found and len(places) == 1 and not _is_rebound_before(function, found[0], places[0]):
            local = _spelled(found)
        elif found:
            yield signatures.start_with(function, f"{local} = {_spelled(found)}")
        elif not depth(function) or function.name in ("forward", "<lambda>"):
            raise NoFixError(f"no argument of `{function.name}` is known to have that size")
        else:
            seen = _pass_to(function, local, trace, needs)
            if function.defaults or has_unseen_callers(target.program, function, seen):
                yield signatures.add_parameter(function, f"{local}=None")
                yield signatures.start_with(function, f"{local} = {local} or {old}")
            else:
                yield signatures.add_parameter(function, local)
        yield (
            function.file,
            [edit for place in places for edit in place.edits(function.file, local)],
        )


def _pass_to(
    function: Function, parameter: str, trace: Trace, needs: dict[Function, list[_Need]]
) -> set[ast.AST]:
    """Add each call to a helper to the places that need the size, and return those calls."""
    sites = {e.caller.node: e.caller for e in trace.entries if e.function is function and e.caller}
    for call, site in sites.items():
        if not (isinstance(call, ast.Call) and site.function):
            raise NoFixError(f"`{function.name}` is not called directly")
        is_full = len(call.args) >= len(function.positional) - function.is_method
        if not (syntax.keyword(call, parameter) or (is_full and parameter in function.defaults)):
            keyword = f"{parameter}=" if call.keywords or function.defaults else ""
            needs[site.function].append(_Need(call, keyword))
    return set(sites)


def _is_rebound_before(function: Function, name: str, need: _Need) -> bool:
    parents = syntax.parents_of(function.file.source, need.node)
    in_a_loop = any(isinstance(parent, ast.For | ast.While) for parent in parents)
    line = syntax.statement_among(parents).lineno
    stores = (use for use in function.mentions(name) if use.is_store and not use.receiver)
    return any(in_a_loop or use.node.lineno < line for use in stores)


def _spelled(measure: Measure) -> str:
    return f"{measure[0]}.size({measure[1]})"


def _rows(trace: Trace, entry: Entry) -> list[Measure]:
    """Find the arguments of one call that are tensors with the batch in a known dim."""
    start = Site(entry.function.file, entry.function.node)
    site, inputs = entry.caller or start, trace.facts.arguments.values()
    return [
        (name, value.axis.dim)
        for name, value in entry.names.items()
        if type(value) is Tensor and value.axis and value.axis.argument in inputs
        if is_sure_tensor(value, site) or _is_an_array(value, name, entry.function)
    ]


def _is_an_array(tensor: Tensor, name: str, function: Function) -> bool:
    subject = tensor.subject
    is_always_given = not (tensor.otherwise or tensor.tag or name in function.defaults)
    return bool(subject and subject.array_like and not subject.fields and is_always_given)


def _source_name(tensor: Value) -> str:
    """Name the argument of the outermost forward that a tensor has its batch from."""
    axis = tensor.axis if type(tensor) is Tensor else None
    return axis.argument.name if axis and axis.argument else ""


def _widths(trace: Trace, lengths: str, entry: Entry) -> list[Measure]:
    """Find the time dim of the one argument that the lengths can be about."""
    # A convolution has its channels before its steps.
    convolved = [
        call.arguments.first
        for name, calls in trace.facts.events.items()
        for call in (calls if "conv" in name.lower() else ())
    ]
    padded = [
        (name, 1 - dim)
        for name, dim in _rows(trace, entry)
        if dim < 2 and name != lengths and _source_name(entry.names[name]) != lengths
    ]
    if len(padded) > 1:
        padded = [(name, dim) for name, dim in padded if not hints.looks_like_lengths(name)]
    if len(padded) > 1:  # `source` for `source_lengths`
        padded = [(n, dim) for n, dim in padded if n.split("_")[0] == lengths.split("_")[0]][:1]
    return [(name, dim) for name, dim in padded if entry.names[name] not in convolved]


def _width_of_whole_rows(rows: list[Site], entry: Entry) -> list[Measure]:
    """Find the width of `tokens` for `[row[keep] for row in tokens]`, as no row is longer."""
    node = rows[0].node if len(rows) == 1 and rows[0].function is entry.function else None
    if not (isinstance(node, ast.ListComp) and isinstance(node.elt, ast.Subscript)):
        return []
    row, whole = node.generators[0].target, node.generators[0].iter
    if isinstance(whole, ast.Call) and syntax.last_name(whole.func) == "zip":
        row, whole = getattr(row, "elts", [row])[0], whole.args[0]
    is_a_part = syntax.same_code(node.elt.value, row) and isinstance(whole, ast.Name)
    name = syntax.last_name(whole)
    return [(name, 1)] if is_a_part and type(entry.names.get(name)) is Tensor else []
