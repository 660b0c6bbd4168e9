"""Returns what forward leaves on `self` for its caller, so that it is gathered."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Summary, Write
from dpfix.analysis.domain.values import Module, Site, Tensor, options
from dpfix.analysis.graph.control import statements_before
from dpfix.analysis.graph.terms import TermScope
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.modules.forward_calls import forward_calls
from dpfix.analysis.queries.modules.uses import attribute_uses, is_reflected, subclasses
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite
from dpfix.transforms.edits.attempts import NoFixError, line_of
from dpfix.transforms.target import Target


@dataclass(frozen=True, slots=True)
class _Result:
    write: Write
    path: str
    """From the wrapped module to the value, such as `attention.weights`."""
    reduction: str
    """What makes one number of the replicas' numbers."""
    readers: list[tuple[syntax.Mention, ast.AST]]
    """Each read outside forward, with the call whose result it wants."""


def return_to_callers(target: Target, write: Write) -> Fix:
    """Return all that a wrapped module's callers read from it. Its results share this one fix."""
    holders = (
        outer
        for outer, dim in target.outermost_paths
        if dim == 0 and write.owner.cls in (outer.cls, *outer.children)
    )
    outer = next(holders, None)
    if outer is None or not write.is_state:
        raise NoFixError("it is not a tensor of a model that is gathered on dim 0")
    paths = [outer, *filter(None, map(target.program.forward, dict.fromkeys(outer.children)))]
    writes = [other for path in paths for other in path.facts.writes if other.is_state]
    calls = _all_calls(target, outer)
    _result(target, outer, write, writes, calls)  # Only the others may be left out.
    results = []
    for other in writes:
        with suppress(NoFixError):
            results.append(_result(target, outer, other, writes, calls))
    if not any(result.write.site.node is write.site.node for result in results):
        raise NoFixError("the wrapped forward does not assign it")
    is_flat = _is_always_unpacked(outer, calls)
    steps = [(outer.entry.file, _returns(target, outer, results, is_flat))]
    steps += ((call.file, _receive(call, results, is_flat)) for call in calls)
    listed = ", ".join(f"`{result.path}`" for result in results)
    note = f"Return {listed} from forward. Callers that dpfix cannot see get a longer result."
    if any(result.reduction == ".mean()" for result in results):
        note += " The mean of the replicas' means is exact only if their shares are equal."
    if not all(r.reduction or getattr(r.write.value, "axis", None) for r in results):
        note += " Gathering takes dim 0 to be the batch."
    return target.fix("unsafe", note, steps)


def _all_calls(target: Target, outer: Summary) -> list[Site]:
    """Find the calls to forward, which must all be able to take a longer result."""
    program, cls = target.program, outer.cls
    found = forward_calls(program, cls)
    if not found.is_complete or any(use.is_own for use in cls.mentions("forward")):
        raise NoFixError("not every call to forward can be found")
    if outer.entry.owner is not cls or subclasses(program, cls):
        raise NoFixError("another class shares its forward")
    written = {s.value for s in syntax.statements(outer.entry.node) if isinstance(s, ast.Return)}
    body, followed = outer.entry.node.body, {site.node for site, _ in outer.facts.returns}
    if not (isinstance(body, list) and _always_returns(body) and written == followed):
        raise NoFixError("forward may end without a result")
    references = program.references(cls.file, cls.name)
    builders = (file.enclosing(use.parents) for file, use in references if use.call)
    is_a_child = any(f and f.owner and program.lineage(f.owner).is_module for f in builders)
    if is_a_child or any(getattr(call.receiver, "registered", False) for call in found.calls):
        raise NoFixError("another module calls it too")
    return [call.site for call in found.calls]


def _always_returns(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_returns(last.body) and _always_returns(last.orelse)
    if isinstance(last, ast.With):
        return _always_returns(last.body)
    return isinstance(last, ast.Return | ast.Raise)


def _is_always_unpacked(outer: Summary, calls: list[Site]) -> bool:
    """Return whether forward gives a tuple of one length, and each caller unpacks it."""
    returned = [site.node for site, _ in outer.facts.returns]
    statements = [syntax.parents_of(call.file.source, call.node)[-1] for call in calls]
    unpacked = [s.targets[0] if isinstance(s, ast.Assign) else None for s in statements]
    lengths = {len(n.elts) if isinstance(n, ast.Tuple) else 0 for n in (*returned, *unpacked)}
    return len(lengths) == 1 and min(lengths) > 1


def _result(
    target: Target, outer: Summary, write: Write, writes: list[Write], calls: list[Site]
) -> _Result:
    """Describe what one assignment leaves on `self`, and pair each later read with its call."""
    program, owner, value = target.program, write.owner.cls, write.value
    if owner is None or type(value) is not Tensor or value.otherwise or write.site.branch:
        raise NoFixError("it does not get a tensor on every call")
    attribute = program.attributes(owner).get(write.name)
    same = [other for other in writes if (other.owner.cls, other.name) == (owner, write.name)]
    if len(same) > 1 or (attribute and attribute.registered):
        raise NoFixError("it is registered, or assigned more than once")
    path, reduction = _path_to(target, outer, write), _reduction(target, write, value)
    running = {f.node for summary in target.replicated_paths for f in summary.facts.entered}
    writer, readers = getattr(write.site.function, "node", None), []
    for file, use in attribute_uses(program, owner, write.name):
        read = Site(file, use.node, file.enclosing(use.parents))
        if use.is_store:
            continue
        if use.function not in running:
            if not f".{ast.unparse(use.node)}".endswith(f".{path}"):
                raise NoFixError(f"{line_of(read)} reaches it another way")
            readers.append((use, _call_before(read, calls)))
        elif use.function is writer and use.node.lineno <= (write.site.node.end_lineno or 0):
            raise NoFixError("forward reads what the last call left")
    if not readers or is_reflected(program, owner, write.name, "get"):
        raise NoFixError("not all of its readers can be found")
    return _Result(write, path, reduction, readers)


def _path_to(target: Target, outer: Summary, write: Write) -> str:
    """Spell the way from the wrapped module to its own attribute, or to a child's."""
    owner = write.owner.cls
    if owner is outer.cls:
        return write.name
    children = [
        attribute.name
        for attribute in target.program.attributes(outer.cls).values()
        if any(getattr(value, "cls", None) is owner for value in options(attribute.value))
    ]
    calls = outer.facts.receivers(Module, Happening.MODULE_CALL)
    always_runs = any(not site.branch and module.cls is owner for site, module in calls)
    if not (len(children) == 1 and children[0].isidentifier() and always_runs):
        raise NoFixError("it does not belong to one child that always runs")
    return f"{children[0]}.{write.name}"


def _reduction(target: Target, write: Write, value: Tensor) -> str:
    """Return the call that merges the replicas' scalars, or "" if each sample has a row."""
    if value.rank != 0:
        reductions = syntax.calls_in(write.site.node, *torch_api.REDUCTIONS)
        dims = (node for call in reductions for node in (*call.args, syntax.keyword(call, "dim")))
        if any(syntax.literal(node) == 0 for node in dims) or (value.axis and value.axis.dim != 0):
            raise NoFixError("it does not have the batch in dim 0")
        return ""
    path = target.program.forward(write.owner.cls) if write.owner.cls else None
    kind = path and reduction_of(TermScope(target.program, path.facts).term(value)).kind
    if kind not in ("sum", "mean"):
        raise NoFixError("nothing shows how to merge the GPUs' numbers")
    return f".{kind}()"


def _call_before(read: Site, calls: list[Site]) -> ast.AST:
    """Find the last call above a read in the same function. It has to run first on every path."""
    source = read.file.source
    line = syntax.statement_among(syntax.parents_of(source, read.node)).lineno
    nearby = (c.node for c in calls if c.file is read.file and c.function is read.function)
    if last := max((n for n in nearby if n.lineno < line), key=lambda n: n.lineno, default=None):
        *around, statement = syntax.parents_of(source, last)
        blocks = takewhile(lambda parent: isinstance(parent, ast.With), reversed(around))
        if not {statement, *blocks}.isdisjoint(statements_before(read)):
            return last
    raise NoFixError(f"the read on {line_of(read)} does not always follow a call in its function")


def _returns(target: Target, outer: Summary, results: list[_Result], is_flat: bool) -> list[Edit]:
    """Add the results to each `return` of forward."""
    source, edits, extra = outer.entry.file.source, [], ""
    for result in results:
        uses = _only_in_forward(target, outer, result)
        edits += [e for use in uses for e in rewrite.replace(source, use.node, result.path)]
        extra += f", {result.path}" if uses else f", self.{result.path}"
    for site, _ in outer.facts.returns:
        edits += _extend(outer.entry.file, site.node, extra, is_flat)
    return edits


def _only_in_forward(target: Target, outer: Summary, result: _Result) -> list[syntax.Mention]:
    """Find an attribute's uses, if a local variable can take its place."""
    entry, name = outer.entry, result.path
    if not name.isidentifier() or any(not use.receiver for use in entry.mentions(name)):
        return []
    read = {use.node for use, _ in result.readers}
    uses = [u for _, u in attribute_uses(target.program, outer.cls, name) if u.node not in read]
    is_local = all(use.function is entry.node and use.is_own for use in uses)
    return uses if is_local and name not in entry.local_names else []


def _extend(file: File, node: Located, extra: str, is_flat: bool) -> list[Edit]:
    """Add members to a tuple, or make a tuple of a value and them."""
    source = file.source
    if not isinstance(node, ast.Tuple):
        return rewrite.surround(source, node, "", extra)
    end = source.span(node.elts[-1])[1]
    if is_flat and source.text[end : source.span(node)[1]].count(")") <= _is_closed(file, node):
        return [Edit(end, end, extra)]
    if is_flat:
        return rewrite.surround(source, node, "*(", f"){extra}")
    bare = not _is_closed(file, node)
    return rewrite.surround(source, node, "(" * bare, ")" * bare + extra)


def _is_closed(file: File, node: ast.Tuple) -> bool:
    """Return whether a tuple has its own parentheses."""
    listed = ast.parse(f"[{file.source.segment(node)}]", mode="eval").body
    return isinstance(listed, ast.List) and [type(e) for e in listed.elts] == [ast.Tuple]


def _receive(call: Site, results: list[_Result], is_flat: bool) -> list[Edit]:
    """Unpack the longer result at one call, and make the reads after it use the variables."""
    assert isinstance(call.node, ast.Call)
    source, edits, extra = call.file.source, [], ""
    for result in results:
        reads = [use for use, wanted in result.readers if wanted is call.node]
        name = _variable_for(call, result, reads) if reads else "_"
        extra += f", {name}"
        for read in reads:
            reduction = "" if syntax.last_name(read.parent) in ("mean", "sum") else result.reduction
            line = syntax.lines_text(source, read.statement).strip()
            if not reduction and line == f"{name} = {source.segment(read.node)}":
                edits += rewrite.remove_statement(source, read.statement)
            else:
                edits += rewrite.replace(source, read.node, name + reduction)
    statement = syntax.parents_of(source, call.node)[-1]
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and (edits or is_flat):
        return edits + _extend(call.file, statement.targets[0], extra, is_flat)
    if isinstance(statement, ast.Expr):
        return edits + rewrite.surround(source, statement, f"_{extra} = " if edits else "", "")
    if edits or is_flat:
        raise NoFixError(f"{line_of(call)} cannot unpack a longer result")
    return rewrite.append(source, call.node, "[0]")


def _variable_for(call: Site, result: _Result, reads: list[syntax.Mention]) -> str:
    """Choose the variable that the caller already has for a result, or else a new one."""
    scope, first = call.function.node if call.function else None, reads[0]

    def lines_using(name: str) -> list[int]:
        return [use.node.lineno for use in call.file.mentions(name, scope) if not use.receiver]

    block = syntax.parents_of(call.file.source, call.node)[-2]
    if len(reads) == 1 and first.parents[-2] is block:
        for own in (t.id for t in getattr(first.parent, "targets", ()) if isinstance(t, ast.Name)):
            if not any(call.node.lineno <= line < first.node.lineno for line in lines_using(own)):
                return own
    stem = result.write.name.lstrip("_") or "result"
    for name in (stem, f"batch_{stem}"):
        if not lines_using(name) and not (call.function and name in call.function.local_names):
            return name
    raise NoFixError(f"{line_of(call)} has no free name for it")
