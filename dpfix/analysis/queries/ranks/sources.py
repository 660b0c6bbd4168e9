"""What a value is computed from, and so whether the ranks agree on it."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.definitions import definitions_of, library_name
from dpfix.analysis.queries.ranks.dependence import may_differ
from dpfix.analysis.queries.ranks.guards import (
    guards_at,
    guards_on_the_way,
    local_parents,
    statements_before,
)
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.per_rank import per_rank

_MOST_SOURCES = 600
_AGREEING = ("builtins.", "math.", "argparse.", "os.environ", "os.getenv", "torch.distributed.is_")


def reaching(job: Job, site: Site) -> list[Site]:
    """The definitions of a value, without those that a later assignment has replaced."""
    found = definitions_of(job, site)
    sites = [*found.values, *found.inputs]
    if not (isinstance(site.node, ast.Name) and (last := _last_assignment(site, site.node.id))):
        return sites
    loops = [p for p in local_parents(site) if isinstance(p, ast.For | ast.While)]
    ends = (loop.end_lineno or 0 for loop in loops if loop.lineno > last.lineno)
    end = max(ends, default=site.node.lineno - 1)
    is_local = (s for s in sites if s.function is site.function and s.file is site.file)
    return [s for s in is_local if last.lineno <= s.node.lineno <= end]


def _last_assignment(site: Site, name: str) -> ast.stmt | None:
    for earlier in statements_before(site):
        names = (getattr(target, "id", "") for target in syntax.stores(earlier))
        if isinstance(earlier, ast.Assign) and name in names:
            return earlier
    return None


def makers_of(job: Job, site: Site, hops: int = 6) -> list[Site]:
    """The expressions whose very result a variable or a parameter holds."""
    is_a_variable = isinstance(site.node, ast.Name | ast.Attribute) and hops
    earlier = reaching(job, site) if is_a_variable else []
    return [maker for value in earlier for maker in makers_of(job, value, hops - 1)] or [site]


def computed_from(job: Job, site: Site) -> list[Site]:
    """An expression and all that goes into it, with the tests that choose among its values."""
    queue, seen = [site], {site.node}
    for item in queue:
        for source in _operands(job, item) if len(queue) < _MOST_SOURCES else ():
            if source.node not in seen and not _is_a_count(source.node):
                seen.add(source.node)
                queue.append(source)
    return queue


def _is_a_count(node: ast.AST) -> bool:
    is_a_size = isinstance(node, ast.expr) and syntax.size_query(node)[0] is not None
    return is_a_size or syntax.last_name(getattr(node, "func", None)) == "enumerate"


def _operands(job: Job, site: Site) -> Iterator[Site]:
    node, earlier = site.node, reaching(job, site)
    for source in earlier:
        yield source
        yield from (test for test, _ in guards_at(source))
    if isinstance(node, ast.Call) and not earlier:
        parts = [*node.args, *(keyword.value for keyword in node.keywords)]
        parts += [node.func.value] if isinstance(node.func, ast.Attribute) else []
        yield from map(site.at, parts)
    elif not isinstance(node, ast.Call | ast.Attribute) or syntax.last_name(node) == "data":
        yield from (site.at(p) for p in ast.iter_child_nodes(node) if isinstance(p, ast.expr))


def all_ranks_agree(job: Job, site: Site) -> bool:
    """Whether only options and counters decide if a site is reached, and no loss or exception."""
    parents = (node for step in (site, *site.callers()) for node in local_parents(step))
    if any(isinstance(node, ast.ExceptHandler) for node in parents):
        return False
    for test, _ in guards_on_the_way(site):
        first, second = per_rank(job, test)
        if first is ... or first != second:
            sources = computed_from(job, test)
            if may_differ(job, test) or len(sources) >= _MOST_SOURCES:
                return False
            if any(_may_be_the_ranks_own(job, source) for source in sources):
                return False
    return True


def _may_be_the_ranks_own(job: Job, site: Site) -> bool:
    node = site.node
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.List) and not node.elts
    is_read = bool(definitions_of(job, site).values)
    return not (is_read or library_name(job, site, node.func).startswith(_AGREEING))
