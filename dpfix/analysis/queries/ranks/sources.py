"""What a value is computed from, and so whether the ranks agree on it."""

import ast
from collections.abc import Iterator
from itertools import islice

from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.control import (
    guards_at,
    guards_on_the_way,
    local_parents,
)
from dpfix.analysis.graph.value_graph import history, operands
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.per_rank import per_rank

_MOST_SOURCES = 600
_AGREEING = ("builtins.", "math.", "argparse.", "os.environ", "os.getenv", "torch.distributed.is_")


def computed_from(job: DdpJob, site: Site) -> list[Site]:
    """Return an expression and all that goes into it, with the tests that choose its value."""

    def inputs(step: Site) -> Iterator[Site]:
        node, earlier = step.node, graph_of(job).sources(step).all
        found = [*earlier, *(test for source in earlier for test, _ in guards_at(source))]
        is_a_field = isinstance(node, ast.Attribute) and node.attr != "data"
        found += [] if is_a_field or (earlier and isinstance(node, ast.Call)) else operands(step)
        return (source for source in found if not _is_a_count(source.node))

    return list(islice(history(site, inputs), _MOST_SOURCES))


def _is_a_count(node: ast.AST) -> bool:
    is_a_size = isinstance(node, ast.expr) and syntax.size_query(node)[0] is not None
    return is_a_size or syntax.last_name(getattr(node, "func", None)) == "enumerate"


def all_ranks_agree(job: DdpJob, site: Site) -> bool:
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


def _may_be_the_ranks_own(job: DdpJob, site: Site) -> bool:
    node = site.node
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.List) and not node.elts
    is_read = bool(graph_of(job).sources(site).same)
    return not (is_read or graph_of(job).library_name(site, node.func).startswith(_AGREEING))
