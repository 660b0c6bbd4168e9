"""State that forward or a hook keeps for a later call, and that is dropped with the replica."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import simple_tests
from dpfix.analysis.domain.facts import Summary, Write
from dpfix.analysis.domain.values import Site, Tensor, constant_of, tensors_in
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.modules.attributes import UNSET_READ
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File, Function
from dpfix.analysis.queries.modules.uses import attribute_uses

_STATISTICS = ("mean", "std", "var", "max", "min", "median", "amax", "amin", "quantile")


def read_by_next_call(program: Program, summary: Summary, write: Write) -> Site | None:
    """Where forward reads what an earlier call left in an attribute that starts as None."""
    cls = write.owner.cls
    reads = [
        read.site
        for read in summary.facts.of(UNSET_READ)
        if read.receiver is write.owner and constant_of(read.result) == write.name
    ]
    if not (cls and reads and write.is_state):
        return None
    # Code that resets it may do so within the same call, as a parent that loops over time does.
    seen = {other.site.node for other in summary.facts.writes if tensors_in(other.value)}
    stores = (use for _, use in attribute_uses(program, cls, write.name) if use.is_store)
    if any(
        u.statement not in seen and getattr(u.function, "name", "") != "__init__" for u in stores
    ):
        return None
    # A cache is filled under a test of itself. Every replica can fill its own.
    is_a_cache = _is_guarded_by(write.site, {write.name}) or not _is_used_after_the_test(
        reads, write
    )
    statement = write.site.node
    feeds_itself = any(
        isinstance(node, ast.Attribute) and node.attr == write.name and type(node.ctx) is ast.Load
        for node in ast.walk(statement)
    )
    if feeds_itself and not syntax.calls_in(statement, "to", "cuda", "type_as"):
        return reads[0]
    return reads[0] if not is_a_cache or syntax.calls_in(statement, *_STATISTICS) else None


def _is_guarded_by(site: Site, names: set[str]) -> bool:
    return any(not names.isdisjoint(syntax.identifiers(t)) for t, _ in simple_tests(site.branch))


def _is_used_after_the_test(reads: list[Site], write: Write) -> bool:
    """Whether the old value is computed with, and the new one always takes its place."""
    parents = (syntax.parents_of(read.file.source, read.node)[-1] for read in reads)
    is_used = any(not isinstance(parent, ast.Compare | ast.Return) for parent in parents)
    return is_used and all(
        syntax.last_name(t) == "training" for t, _ in simple_tests(write.site.branch)
    )


def initialisations(program: Program, summary: Summary) -> Iterator[Site]:
    """Find weights that forward sets once from its data, under a flag.

    An example is `self.shift.data.copy_(-x.mean(0))`.
    """
    copies = summary.facts.of("torch.Tensor.copy_")
    attributes = program.attributes(summary.cls) if copies else {}
    for call in copies:
        weight = getattr(call.node.func, "value", None)
        weight = getattr(weight, "value", None) if syntax.last_name(weight) == "data" else weight
        attribute = attributes.get(syntax.last_name(weight))
        given = call.arguments.first
        if attribute and getattr(attribute.value, "tag", "") == "parameter":
            if type(given) is Tensor and given.roots and _is_guarded_by(call.site, set(attributes)):
                yield call.site


def stores_on_the_layer(program: Program, hook: Function) -> Iterator[tuple[Site, str, Site]]:
    """What a hook assigns on its layer for later: the statement, the name, and a later read."""
    if len(hook.positional) <= hook.is_method:
        return
    file, layer = hook.file, hook.positional[hook.is_method].arg
    for use in hook.mentions(layer):
        stored = use.parent
        if not (isinstance(stored, ast.Attribute) and type(stored.ctx) is ast.Store):
            continue
        if stored.attr in torch_api.MODULE_ATTRIBUTES | {"weight", "bias"}:
            continue
        for other, read in program.references(file, stored.attr):
            if read.receiver and not (read.is_store or read.call):
                if _comes_after_the_call(program, hook, use.statement, other, read):
                    site = Site(file, use.statement, hook)
                    yield site, stored.attr, Site(other, read.node)
                    break


def _comes_after_the_call(
    program: Program, hook: Function, store: ast.stmt, file: File, read: syntax.Mention
) -> bool:
    """Whether a read needs what an earlier call of the hook has stored.

    It does in the hook ahead of the store, and in code that is no part of a module or of another
    hook.
    """
    if read.function is hook.node:
        is_guarded = any(
            isinstance(parent, ast.If)
            and syntax.last_name(read.node) in syntax.identifiers(parent.test)
            for parent in syntax.parents_of(file.source, store)
        )
        return read.statement.lineno <= store.lineno and not is_guarded
    function = file.enclosing(read.parents)
    if function and (function.owner or len(function.positional) in (2, 3)):
        return False
    return not hints.looks_like_settings(syntax.last_name(read.receiver))
