"""Whether something may differ from rank to rank. In doubt it may, which keeps a rule quiet."""

import ast
from collections.abc import Iterator

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.graph.control import guards_at, nested_exits_before
from dpfix.analysis.graph.value_graph import operands
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.per_rank import per_rank, rank_variable

_MOST_STEPS = 1500
_PER_PROCESS = frozenset(["torch.cuda.current_device", "os.getpid", "socket.gethostname"])
_MAKE_NAMES = ("uuid.", "tempfile.", "io.", "wandb.")
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "no_grad", "inference_mode"}


def may_differ(job: DdpJob, site: Site, *, through_calls: bool = False) -> bool:
    """Whether a value comes from the rank, or is set under a test of it.

    With `through_calls`, a call's result differs if an argument does. That suits a file's name. It
    does not suit a loss, which comes from a batch on the rank's own device.
    """
    queue, seen = [(site, through_calls)], set[object]()
    for steps, (item, is_wide) in enumerate(queue):
        if (item.node, is_wide) in seen:
            continue
        seen.add((item.node, is_wide))
        if steps > _MOST_STEPS or _is_per_rank(job, item):
            return True
        queue += _inputs(job, item, is_wide)
    return False


def may_skip_ranks(job: DdpJob, site: Site) -> bool:
    """Whether a test or a decorator on the way to a site may keep some ranks from it."""
    shared = {step.function for w in job.wraps for step in (w.site, *w.site.callers())}
    for step in (site, *site.callers()):
        function = step.function
        if function and function not in shared and function.decorators - _PLAIN_DECORATORS:
            return True
        tests = [*(test for test, _ in guards_at(step)), *nested_exits_before(step)]
        if any(_may_part_ranks(job, test) for test in tests):
            return True
    return False


def _may_part_ranks(job: DdpJob, test: Site) -> bool:
    """Whether the ranks may answer a test differently, unlike `local_rank != -1`."""
    if not _may_decide(job, test):
        return False
    match test.node:
        case ast.BoolOp(values=parts):
            return any(_may_part_ranks(job, test.at(part)) for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return _may_part_ranks(job, test.at(operand))
    return may_differ(job, test)


def _is_per_rank(job: DdpJob, site: Site) -> bool:
    node = site.node
    if variable := rank_variable(job, site):
        return bool(variable[0] != variable[1])
    if not isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return False
    named = node.func if isinstance(node, ast.Call) else node
    library = graph_of(job).library_name(site, named) if isinstance(node, ast.Call) else ""
    if library in _PER_PROCESS or library.startswith(_MAKE_NAMES):
        return True
    found = graph_of(job).sources(site)
    words = [syntax.last_name(named)]
    if isinstance(node, ast.Call):  # `config.get("rank")`
        words += (word for given in node.args if isinstance(word := syntax.literal(given), str))
    is_hinted = any(word.isidentifier() and hints.looks_like_per_rank(word) for word in words)
    return found.is_launched or (found.is_open and is_hinted and words != ["__name__"])


def _inputs(job: DdpJob, site: Site, is_wide: bool) -> Iterator[tuple[Site, bool]]:
    node = site.node
    found = graph_of(job).sources(site)
    for source in found.all:
        yield source, is_wide
        yield from ((test, False) for test, _ in guards_at(source) if _may_decide(job, test))
    if isinstance(node, ast.Call):
        if is_wide or graph_of(job).library_name(site, node.func).startswith(
            ("builtins.", "torch.device")
        ):
            given = arguments_in(node)
            # What is loaded onto the rank's own device is still the same on all of them.
            if found.same or graph_of(job).library_name(site, node.func) == "torch.load":
                given = [part for part in given if "cuda" not in str(per_rank(job, site.at(part)))]
            given += [node.func.value] if isinstance(node.func, ast.Attribute) else []
            yield from ((site.at(part), is_wide) for part in given)
    elif not isinstance(node, ast.Attribute):
        yield from ((part, is_wide) for part in operands(site))
    elif node.attr == "index" or (is_wide and node.attr in ("name", "parent")):
        yield site.at(node.value), is_wide


def _may_decide(job: DdpJob, test: Site) -> bool:
    first, second = per_rank(job, test)
    return first is ... or first != second
