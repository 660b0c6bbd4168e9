"""Returns what forward leaves on `self` for its caller, so that it is gathered."""

import ast
from dataclasses import dataclass

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.strays import Write
from dpfix.analysis.domain.values import Module, Site, Tensor, options
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, File
from dpfix.analysis.project.syntax import Located
from dpfix.analysis.queries.batches.computation import TermScope
from dpfix.analysis.queries.batches.reductions import reduction_of
from dpfix.analysis.queries.modules.forward_calls import forward_calls
from dpfix.analysis.queries.modules.uses import attribute_uses, is_reflected, subclasses
from dpfix.analysis.runs.starts import Summary
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite
from dpfix.transforms.target import Target


@dataclass(frozen=True, slots=True)
class _Result:
    write: Write
    path: str
    """From the wrapped module to the value, such as `attention.weights`."""
    reduction: str
    """What makes one number of the replicas' numbers."""
    readers: list[tuple[syntax.Mention, ast.Call]]
    """Each read outside forward, with the call whose result it wants."""


def fixes(target: Target, outer: Summary) -> dict[ast.AST, Fix]:
    """One fix for all that a wrapped module's callers read, by the assignments that it mends."""
    program = target.program
    paths = [outer, *filter(None, map(program.forward, dict.fromkeys(outer.children)))]
    writes = [write for path in paths for write in path.facts.writes if write.is_state]
    calls = _all_calls(target, outer) if writes else []
    found = [r for write in writes if calls and (r := _result(target, outer, write, writes, calls))]
    if not found:
        return {}
    returned = [site.node for site, _ in outer.facts.returns]
    statements = [syntax.parents_of(call.file.source, call.node)[-1] for call in calls]
    unpacked = [s.targets[0] if isinstance(s, ast.Assign) else None for s in statements]
    lengths = {len(n.elts) if isinstance(n, ast.Tuple) else 0 for n in (*returned, *unpacked)}
    is_flat = len(lengths) == 1 and min(lengths) > 1
    steps = [(outer.entry.file, _returns(target, outer, found, is_flat))]
    for call in calls:
        edits = _receive(call, found, is_flat)
        if edits is None:
            return {}
        steps.append((call.file, edits))
    listed = ", ".join(f"`{result.path}`" for result in found)
    note = f"Return {listed} from forward. Callers that dpfix cannot see get a longer result."
    if any(result.reduction == ".mean()" for result in found):
        note += " The mean of the replicas' means is exact only if their shares are equal."
    if not all(result.reduction or getattr(result.write.value, "axis", None) for result in found):
        note += " Gathering takes dim 0 to be the batch."
    return dict.fromkeys((r.write.site.node for r in found), target.fix("unsafe", note, steps))


def _all_calls(target: Target, outer: Summary) -> list[Site]:
    """Empty unless they are all known, and each calls this module and no other."""
    program, cls = target.program, outer.cls
    found = forward_calls(program, cls)
    if not found.is_complete or outer.entry.owner is not cls or subclasses(program, cls):
        return []
    if not _always_returns(outer) or any(use.is_own for use in cls.mentions("forward")):
        return []
    if any(getattr(call.receiver, "registered", False) for call in found.calls):
        return []  # A container, such as a Sequential, calls it too.
    for file, use in program.references(cls.file, cls.name):
        function = file.enclosing(use.parents)
        if use.call and function and function.owner and program.lineage(function.owner).is_module:
            return []
    return [call.site for call in found.calls]


def _always_returns(outer: Summary) -> bool:
    def ends(block: list[ast.stmt]) -> bool:
        last = block[-1] if block else None
        if isinstance(last, ast.If):
            return ends(last.body) and ends(last.orelse)
        return (
            ends(last.body)
            if isinstance(last, ast.With)
            else isinstance(last, ast.Return | ast.Raise)
        )

    written = [s for s in syntax.statements(outer.entry.node) if isinstance(s, ast.Return)]
    followed = {site.node for site, _ in outer.facts.returns}
    body = outer.entry.node.body
    return isinstance(body, list) and ends(body) and {s.value for s in written} == followed


def _result(
    target: Target, outer: Summary, write: Write, writes: list[Write], calls: list[Site]
) -> _Result | None:
    program, owner, value = target.program, write.owner.cls, write.value
    if owner is None or type(value) is not Tensor or value.otherwise or write.site.branch:
        return None
    attribute = program.attributes(owner).get(write.name)
    same = [other for other in writes if (other.owner.cls, other.name) == (owner, write.name)]
    if len(same) > 1 or (attribute and attribute.registered):
        return None
    path, reduction = _path_to(target, outer, owner, write.name), _reduction(target, write, value)
    if not path or reduction is None or is_reflected(program, owner, write.name, "get"):
        return None
    running = {f.node for summary in target.replicated_paths for f in summary.facts.entered}
    readers = []
    for file, use in attribute_uses(program, owner, write.name):
        if use.function in running:
            # A value that forward reads first is carried from call to call, and is no result.
            if not use.is_store and use.function is getattr(write.site.function, "node", None):
                if use.node.lineno <= (write.site.node.end_lineno or 0):
                    return None
        elif not use.is_store:
            call = _call_before(file, use, calls)
            if call is None or not f".{ast.unparse(use.node)}".endswith(f".{path}"):
                return None
            readers.append((use, call))
    return _Result(write, path, reduction, readers) if readers else None


def _path_to(target: Target, outer: Summary, owner: Class, name: str) -> str:
    if owner is outer.cls:
        return name
    children = [
        attribute
        for attribute in target.program.attributes(outer.cls).values()
        if any(getattr(value, "cls", None) is owner for value in options(attribute.value))
    ]
    calls = outer.facts.receivers(Module, Happening.MODULE_CALL)
    always_runs = any(not site.branch and module.cls is owner for site, module in calls)
    is_named = len(children) == 1 and children[0].name.isidentifier()
    return f"{children[0].name}.{name}" if is_named and always_runs else ""


def _reduction(target: Target, write: Write, value: Tensor) -> str | None:
    """Empty for a value with a row for each sample. None if the parts cannot be put together."""
    if value.rank != 0:
        reductions = syntax.calls_in(write.site.node, *torch_api.REDUCTIONS)
        dims = (node for call in reductions for node in (*call.args, syntax.keyword(call, "dim")))
        is_reduced = any(syntax.literal(node) == 0 for node in dims)
        return None if is_reduced or (value.axis and value.axis.dim != 0) else ""
    path = target.program.forward(write.owner.cls) if write.owner.cls else None
    kind = path and reduction_of(TermScope(target.program, path.facts).term(value)).kind
    return f".{kind}()" if kind in ("sum", "mean") else None


def _call_before(file: File, read: syntax.Mention, calls: list[Site]) -> ast.Call | None:
    """The last call ahead of a read in the same function, if it always runs first."""
    scope = file.enclosing(read.parents)
    earlier = [
        call.node
        for call in calls
        if call.file is file and call.function is scope and call.node.lineno < read.statement.lineno
    ]
    last = max(earlier, key=lambda node: node.lineno, default=None)
    if not isinstance(last, ast.Call) or any(isinstance(p, ast.Lambda) for p in read.parents):
        return None
    call = syntax.mention_of(file.source, last)
    blocks = [p for p in call.parents[:-1] if not isinstance(p, ast.With)]
    branches = (block for block in blocks if isinstance(block, ast.If))
    is_same_side = all(
        any(s in read.parents for s in b.body) == any(s in call.parents for s in b.body)
        for b in branches
    )
    return last if is_same_side and all(block in read.parents for block in blocks) else None


def _returns(target: Target, outer: Summary, results: list[_Result], is_flat: bool) -> list[Edit]:
    source, edits, extra = outer.entry.file.source, [], ""
    for result in results:
        uses = _only_in_forward(target, outer, result)
        edits += [e for use in uses for e in rewrite.replace(source, use.node, result.path)]
        extra += f", {result.path}" if uses else f", self.{result.path}"
    for site, _ in outer.facts.returns:
        edits += _extend(outer.entry.file, site.node, extra, is_flat)
    return edits


def _only_in_forward(target: Target, outer: Summary, result: _Result) -> list[syntax.Mention]:
    """An attribute's uses, if a local variable can take its place."""
    entry, name = outer.entry, result.path
    if not name.isidentifier() or any(not use.receiver for use in entry.mentions(name)):
        return []
    read = {use.node for use, _ in result.readers}
    uses = [u for _, u in attribute_uses(target.program, outer.cls, name) if u.node not in read]
    is_local = all(use.function is entry.node and use.is_own for use in uses)
    return uses if is_local and name not in entry.local_names else []


def _extend(file: File, node: Located, extra: str, is_flat: bool) -> list[Edit]:
    """Adds members to a tuple, or makes a tuple of a value and them."""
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
    """Whether a tuple has its own parentheses."""
    listed = ast.parse(f"[{file.source.segment(node)}]", mode="eval").body
    return isinstance(listed, ast.List) and [type(e) for e in listed.elts] == [ast.Tuple]


def _receive(call: Site, results: list[_Result], is_flat: bool) -> list[Edit] | None:
    """Unpacks the longer result at one call, and has the reads after it use the variables."""
    assert isinstance(call.node, ast.Call)
    source, edits, names = call.file.source, [], []
    for result in results:
        reads = [use for use, wanted in result.readers if wanted is call.node]
        name = _variable_for(call, result, reads) if reads else "_"
        if name is None:
            return None
        names.append(name)
        for read in reads:
            reduction = "" if syntax.last_name(read.parent) in ("mean", "sum") else result.reduction
            if (
                not reduction
                and syntax.lines_text(source, read.statement).strip()
                == f"{name} = {source.segment(read.node)}"
            ):
                edits += rewrite.remove_statement(source, read.statement)
            else:
                edits += rewrite.replace(source, read.node, name + reduction)
    statement = syntax.parents_of(source, call.node)[-1]
    extra = "".join(f", {name}" for name in names)
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and (edits or is_flat):
        return edits + _extend(call.file, statement.targets[0], extra, is_flat)
    if isinstance(statement, ast.Expr):
        return edits + rewrite.surround(source, statement, f"_{extra} = " if edits else "", "")
    return None if edits else rewrite.append(source, call.node, "[0]")


def _variable_for(call: Site, result: _Result, reads: list[syntax.Mention]) -> str | None:
    """The variable that the caller has for it, or else a new one."""
    first = reads[0].parent
    scope = call.function.node if call.function else None
    stem = result.write.name.lstrip("_") or "result"
    own = [t.id for t in getattr(first, "targets", ()) if isinstance(t, ast.Name)]
    for name in (*own, stem, f"batch_{stem}"):
        uses = [use for use in call.file.mentions(name, scope) if not use.receiver]
        if name in own:
            block = syntax.parents_of(call.file.source, call.node)[-2]
            is_free = len(reads) == 1 and reads[0].parents[-2] is block
            if is_free and not any(
                call.node.lineno <= u.node.lineno < reads[0].node.lineno for u in uses
            ):
                return name
        elif not uses and not (call.function and name in call.function.local_names):
            return name
    return None
