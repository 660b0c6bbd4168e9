"""Where some ranks leave a training loop, and the others go on."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.conditions import conditions_on
from dpfix.analysis.domain.events import Event, Happening
from dpfix.analysis.domain.values import Site, options
from dpfix.analysis.graph.control import (
    Precondition,
    guards_at,
    guards_on_the_way,
    is_an_exit,
    local_parents,
    loops_around,
)
from dpfix.analysis.libraries.distributed.parallel import DISTRIBUTED_USE
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob, once_per_job
from dpfix.analysis.queries.ranks.loops import distributed_training, draws_around, is_shared_out
from dpfix.analysis.queries.ranks.per_rank import ranks_passing
from dpfix.analysis.queries.ranks.sources import computed_from
from dpfix.analysis.queries.ranks.waiting import COLLECTIVES, first_parting
from dpfix.analysis.runs.rank_run import ENTERED

_COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@dataclass(frozen=True, slots=True)
class LoneStop:
    site: Site
    loop: Site
    test: Site
    """The test on the way to the stop that the ranks answer differently."""
    cause: Site
    """The test of the rank that makes them, or else the call on a rank's own share."""
    deciding: set[int]
    """The ranks that stop. Empty if it may be any."""


@once_per_job
def lone_stops(job: DdpJob) -> Iterator[LoneStop]:
    loops = {loop.node: loop for c in distributed_training(job) for loop in loops_around(c.site)}
    for loop in loops.values():
        stops = [loop.at(statement) for statement in _stops(loop.node)]
        for stop in stops:
            found = _on_one_rank(job, stop, loop) or _on_own_numbers(job, stop, loop)
            others = (other for other in stops if other is not stop)
            if found and not any(_may_stop_too(job, other, found) for other in others):
                yield found


def _stops(loop: ast.AST, *, is_inner: bool = False) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(loop):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not is_inner):
            yield child
        elif isinstance(child, ast.Expr) and is_an_exit(child):
            # If a rank fails, the launcher ends the others.
            if not any(map(syntax.literal, getattr(child.value, "args", ()))):
                yield child
        elif isinstance(child, ast.stmt) and not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from _stops(child, is_inner=is_inner or isinstance(child, ast.For | ast.While))


def guards_within(site: Site, loop: Site) -> list[Precondition]:
    return [guard for guard in guards_at(site) if guard[0].node.lineno > loop.node.lineno]


def _on_one_rank(job: DdpJob, stop: Site, loop: Site) -> LoneStop | None:
    guards = guards_within(stop, loop)
    if not ranks_passing(job, guards):
        return None
    if (at := first_parting(job, guards)) is not None:
        return LoneStop(stop, loop, guards[at][0], guards[at][0], ranks_passing(job, guards))
    for test, _ in guards:
        for node in ast.walk(test.node):
            if isinstance(node, ast.Name | ast.Attribute):
                if guard := _changed_only_under(job, test.at(node), loop):
                    return LoneStop(stop, loop, test, guard[0], ranks_passing(job, [guard]))
    return None


def _changed_only_under(job: DdpJob, variable: Site, loop: Site) -> Precondition | None:
    """The test of the rank without which a flag or a counter keeps its first, constant value."""
    found = graph_of(job).sources(variable)
    guards: list[Precondition] = []
    for value in found.all:
        ways = _ways_in(job, value, loop)
        parting = [way[at] for way in ways if (at := first_parting(job, way)) is not None]
        guards += parting
        is_first = not ways or not getattr(value.node, "value", True)
        if (not ways or len(parting) < len(ways)) and not (
            is_first and isinstance(value.node, ast.Constant)
        ):
            return None
    ranks = set().union(*(ranks_passing(job, [guard]) for guard in guards))
    return guards[0] if len(ranks) == 1 else None


def _ways_in(job: DdpJob, site: Site, loop: Site) -> list[list[Precondition]]:
    """The tests on each way from a loop to a site, which may be in a function that it calls."""
    if loop.node in local_parents(site):
        return [guards_within(site, loop)]
    calls = (
        c.site
        for c in job.facts.of(ENTERED)
        if getattr(c.receiver, "function", None) is site.function
    )
    inside = (call for call in calls if any(o.node is loop.node for o in loops_around(call)))
    return [guards_on_the_way(call) for call in inside]


def _on_own_numbers(job: DdpJob, stop: Site, loop: Site) -> LoneStop | None:
    """Find a stop on a loss that each rank has from its own share, and never exchanges."""
    guards = guards_within(stop, loop)
    if not guards or _exchanges(job):
        return None
    calls = job.facts.of(DISTRIBUTED_USE, Happening.MODULE_CALL)
    for test, _ in guards:
        sources = {source.node for source in computed_from(job, test)}
        relations = (op for node in sources for op in getattr(node, "ops", ()))
        used = [call for call in calls if call.node in sources and _is_a_model(job, call)]
        if used and any(isinstance(op, _COMPARISONS) for op in relations):
            if all(_is_on_a_share(job, call.site) for call in used):
                return LoneStop(stop, loop, test, used[0].site, set())
    return None


def _exchanges(job: DdpJob) -> bool:
    names = (name.rpartition(".")[2] for name in COLLECTIVES if not name.endswith("barrier"))
    return any(job.mentions(*names, "Join")) or bool(job.files_with("torchmetrics"))


def _is_a_model(job: DdpJob, call: Event) -> bool:
    return any(call.receiver in (wrap, *options(wrap.inner)) for wrap in job.wraps)


def _is_on_a_share(job: DdpJob, call: Site) -> bool:
    loaders = next((loaders for _, _, loaders in draws_around(job, call)), [])
    is_repeated = any(hasattr(node, "generators") for node in local_parents(call))
    return bool(loaders) and all(map(is_shared_out, loaders)) and not is_repeated


def _may_stop_too(job: DdpJob, other: Site, stop: LoneStop) -> bool:
    """Whether the ranks that are kept from one stop may have another of their own."""
    reasons = conditions_on(tuple((test.node, outcome) for test, outcome in guards_at(stop.site)))
    own = conditions_on(tuple((test.node, outcome) for test, outcome in guards_at(other)[-1:]))
    if not (stop.deciding and ranks_passing(job, guards_at(other)) - stop.deciding):
        return False
    return own <= reasons or any(may_differ(job, test) for test, _ in guards_at(other))
