"""Puts the batch of every argument and result of a wrapped forward on the dim that is split.

That is `dim=1` on the wrapper if they all have it there. Otherwise each one that has it elsewhere
is transposed on one side of the call, and back on the other.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Items, Module, Site, Tensor, Value, Wrapper, forced_leaves
from dpfix.analysis.graph.calls import named_arguments
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.queries.batches.layouts import (
    Layout,
    argument_layouts,
    has_time_major_input,
    result_layout,
    trace_of,
    values_passed,
)
from dpfix.analysis.queries.wrappers.wrapping import called_paths, split_dim
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, signatures
from dpfix.transforms.edits.attempts import NoFixError, Step
from dpfix.transforms.splitting import callers, carried_state, unbatched
from dpfix.transforms.target import Target

Position = int | None
"""A member's index in the tuple that forward returns. None stands for any other result."""

_CONTIGUOUS = ".contiguous()"
"""Follows a transpose, for the sake of recurrent layers and `view`."""


@dataclass(slots=True)
class _Boundary:
    """The dim to split, and the arguments and results that do not have their batch there."""

    summary: Summary
    dim: int
    arguments: dict[str, Layout]
    results: dict[Position, Layout]
    returns: list[tuple[Site, Value]]

    def swap(self, layout: Layout) -> str:
        """Return the call that moves the batch between its own dim and the split one."""
        if layout.form == "nested":
            raise NoFixError("a nested container, or one that may be None, would need a transpose")
        dims = sorted({self.dim, layout.dim or 0})
        return f".transpose({dims[0]}, {dims[1]})" if len(dims) > 1 else ""


def fix_for(target: Target, summary: Summary) -> Fix:
    wrappers = target.wrapping.outermost.get(summary.cls)
    if not wrappers:
        raise NoFixError("the wrapper is not in sight")
    boundary = _boundary_of(target, summary)
    changed = [wrapper for wrapper in wrappers if split_dim(wrapper) != boundary.dim]
    steps = [_split_on(wrapper, boundary.dim) for wrapper in changed]
    notes = [f"Split and gather on dim {boundary.dim}."] if changed else []
    for wrapper in changed:
        _check_other_models(target, wrapper, boundary)
    if boundary.arguments or boundary.results:
        steps += [*_in_forward(boundary), *_in_callers(target, boundary)]
        names = [*(f"`{n}`" for n in boundary.arguments), *["the result"][: len(boundary.results)]]
        notes.append(
            f"Pass {' and '.join(names)} with the batch in dim {boundary.dim}. "
            "Callers outside the project have to change too."
        )
    elif changed:
        notes.append(f"Every tensor in a call has to have its batch in dim {boundary.dim}.")
    else:
        raise NoFixError("the batch could not be followed through forward")
    return target.fix("unsafe", " ".join(notes), steps)


def _check_other_models(target: Target, wrapper: Wrapper, boundary: _Boundary) -> None:
    """Refuse a new dim that does not suit every model which the wrapper may be given."""
    paths = called_paths(target.program, wrapper)
    others = (_boundary_of(target, path) for path in paths if path is not boundary.summary)
    is_foreign = any(type(m) is Module and not m.cls for m in forced_leaves(wrapper.inner))
    if is_foreign or any(o.dim != boundary.dim or o.arguments or o.results for o in others):
        raise NoFixError("the same wrapper also takes another model, with another layout")


def _boundary_of(target: Target, summary: Summary) -> _Boundary:
    """Choose the dim to split, and find what has its batch elsewhere."""
    arguments = argument_layouts(target.program, summary)
    returns = trace_of(target.program, summary).facts.returns
    results: dict[Position, Layout] = {}
    for site, value in returns:
        for position, member in _members(site, value):
            layout = result_layout(member)
            if layout and results.setdefault(position, layout) != layout:
                raise NoFixError("forward's `return` statements differ in their layout")
    if None in results and len(results) > 1:
        raise NoFixError("forward's `return` statements differ in their layout")
    if has_time_major_input(arguments):
        for name, layout in (*arguments.items(), *(("", result) for result in results.values())):
            if layout.dim is None and layout.form != "shared":
                what = f"`{name}`" if name else "the result"
                raise NoFixError(f"nothing shows which dim of {what} is the batch")
    else:  # With batch-first input, a batch that is not seen elsewhere is in dim 0.
        arguments = {n: Layout(0) if a.dim is None else a for n, a in arguments.items()}
        results = {p: Layout(0) if r.dim is None else r for p, r in results.items()}
    dims = {layout.dim for layout in (*arguments.values(), *results.values())}
    dim = int(bool(arguments) and dims - {None} == {1})

    def is_elsewhere(layout: Layout) -> bool:
        return layout.dim != dim or layout.form == "folded"

    return _Boundary(
        summary,
        dim,
        {name: layout for name, layout in arguments.items() if is_elsewhere(layout)},
        {position: layout for position, layout in results.items() if is_elsewhere(layout)},
        returns,
    )


def _members(site: Site, value: Value) -> list[tuple[Position, Value]]:
    """Take a returned tuple apart, unless it is one recurrent state such as `(h, c)`."""
    if type(value) is Items and value.exact and value.kind == "tuple":
        is_one_state = not isinstance(site.node, ast.Tuple) and len(set(value.members)) == 1
        if not is_one_state:
            return list(enumerate(value.members))
    return [(None, value)]


def _split_on(wrapper: Wrapper, dim: int) -> Step:
    file, built = wrapper.site.file, wrapper.built
    if built is None or built.arguments.open_ended or split_dim(wrapper) is ...:
        raise NoFixError("the wrapper's `dim` cannot be set here")
    if given := built.operand("dim"):
        return file, rewrite.replace(file.source, given[0], str(dim))
    return file, rewrite.add_argument(file.source, built.node, f"dim={dim}")


def _changed(code: str, layout: Layout, suffix: str) -> str:
    return f"tuple(s{suffix} for s in {code})" if layout.form == "tuple" else code + suffix


def _change(file: File, node: ast.expr, layout: Layout, suffix: str) -> list[Edit]:
    """Apply `suffix` to a tensor or to each one in a tuple, or cancel an opposite transpose."""
    if isinstance(node, ast.Starred):
        raise NoFixError("the value has no expression of its own")
    if layout.form != "tuple":
        if suffix == ".transpose(0, 1)" and (original := _before_transpose(node)):
            return rewrite.replace(file.source, node, file.source.segment(original))
        return rewrite.append(file.source, node, suffix)
    if isinstance(node, ast.Tuple | ast.List):
        return [edit for part in node.elts for edit in _change(file, part, Layout(1), suffix)]
    before, after = ("(", ")") if isinstance(node, ast.IfExp) else ("", "")
    return rewrite.surround(file.source, node, f"tuple(s{suffix} for s in {before}", f"{after})")


def _before_transpose(node: ast.expr) -> ast.expr | None:
    """Return `x` for `x.t()` or `x.transpose(0, 1)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.keywords:
        spelled = node.func.attr, {syntax.literal(dim) for dim in node.args}
        is_simple = isinstance(node.func.value, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        if is_simple and spelled in (("t", set()), ("transpose", {0, 1})):
            return node.func.value
    return None


def _in_forward(boundary: _Boundary) -> Iterator[Step]:
    forward = boundary.summary.entry
    for name, layout in boundary.arguments.items():
        if layout.form == "shared":
            yield unbatched.take_one_copy(forward, name, boundary.dim)
        else:
            swapped = _changed(name, layout, boundary.swap(layout) + _CONTIGUOUS)
            yield signatures.rebind(forward, name, swapped)
    for site, value in boundary.returns:
        members = _members(site, value)
        if any(result_layout(member) for p, member in members if p in boundary.results):
            yield site.file, _change_return(boundary, site, members)


def _change_return(
    boundary: _Boundary, site: Site, members: list[tuple[Position, Value]]
) -> list[Edit]:
    file, node = site.file, site.node
    assert isinstance(node, ast.expr)
    changes = {}
    for position, member in members:
        if layout := boundary.results.get(position):
            if result_layout(member) is None:
                raise NoFixError("a result that needs a transpose may be None")
            unfold = f".unflatten(0, (-1, {_batch_size(site)}))" if layout.form == "folded" else ""
            changes[position] = layout, unfold + boundary.swap(layout)
    if None in changes or isinstance(node, ast.Tuple):
        parts = node.elts if isinstance(node, ast.Tuple) else []
        return [
            edit
            for p, change in changes.items()
            for edit in _change(file, node if p is None else parts[p], *change)
        ]
    # `return self.rnn(x)`
    statement = syntax.statement_among(syntax.parents_of(file.source, node))
    if len(members) != 2 or not rewrite.stands_alone(file.source, statement):
        raise NoFixError("the result is put together elsewhere")
    names = [signatures.free_name(boundary.summary.entry, name) for name in ("output", "state")]
    returned = (_changed(n, *changes[p]) if p in changes else n for p, n in enumerate(names))
    start, indent = file.source.span(statement)[0], rewrite.indentation(file.source, statement)
    return [
        Edit(start, start + len("return"), f"{', '.join(names)} ="),
        *rewrite.insert_after(file.source, statement, [f"{indent}return {', '.join(returned)}"]),
    ]


def _batch_size(site: Site) -> str:
    for name, value in site.names.items():
        axis = value.axis if type(value) is Tensor and value.tag != "packed" else None
        if axis and axis.argument and axis.argument.name == name:
            return f"{name}.size({axis.dim})"
    raise NoFixError("the batch's size is not at hand where forward returns")


def _in_callers(target: Target, boundary: _Boundary) -> Iterator[Step]:
    calls = callers.every_call(target.program, boundary.summary, may_fail_silently=True)
    unchanged: set[ast.expr] = set()
    for state in carried_state.find(
        target.program, calls, boundary.summary.entry, boundary.arguments, boundary.results
    ):
        unchanged |= state.unchanged
        for node in state.initial:
            yield state.file, _change(state.file, node, state.layout, boundary.swap(state.layout))
    for call in calls:
        for name in boundary.arguments:
            given = callers.passed_at(call.site, boundary.summary, name)
            if given and given not in unchanged and syntax.literal(given) is ...:
                yield _change_argument(target, boundary, call, name, given)
        for position, layout in boundary.results.items():
            for site in callers.where_taken(call.site, () if position is None else (position,)):
                if site.node not in unchanged:
                    yield from _change_back(boundary, site, layout)


def _change_argument(
    target: Target, boundary: _Boundary, call: Event, name: str, node: ast.expr
) -> Step:
    layout, given = boundary.arguments[name], values_passed(call, boundary.summary, name)
    if any(getattr(v, "kind", "") == "none" or getattr(v, "otherwise", "") for v in given):
        raise NoFixError(f"a caller's `{name}` may be None")
    if layout.form != "shared":
        return call.site.file, _change(call.site.file, node, layout, boundary.swap(layout))
    layouts = argument_layouts(target.program, boundary.summary)
    sizes = (
        f"{call.site.file.source.segment(other)}.size(1)"
        for parameter, other, _ in named_arguments(call, boundary.summary.entry)
        if layouts.get(parameter) == Layout(1) and syntax.is_pure(other)
    )
    size = next(sizes, None)
    if size is None or any(getattr(value, "rank", None) not in (None, 2) for value in given):
        raise NoFixError(f"`{name}` has no batch dim, and cannot be given one here")
    return unbatched.pass_copies(call.site, node, size, boundary.dim)


def _change_back(boundary: _Boundary, site: Site, layout: Layout) -> Iterator[Step]:
    suffix = boundary.swap(layout) + (".flatten(0, 1)" if layout.form == "folded" else _CONTIGUOUS)
    if isinstance(site.node, ast.Tuple | ast.List):  # `out, (h, c) = model(x)`
        for part in site.node.elts:
            yield from (
                callers.convert(s, "", suffix) for s in callers.where_taken(site.at(part), ())
            )
    elif layout.form == "tuple":
        yield callers.convert(site, f"tuple(s{suffix} for s in ", ")")
    else:
        yield callers.convert(site, "", suffix)
