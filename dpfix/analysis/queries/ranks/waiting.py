"""Code that only one rank runs, and that leaves it or the others waiting."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.conditions import conditions_on, implies
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries.registry import within
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.definitions import definitions_of
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.guards import (
    Precondition,
    guards_at,
    guards_on_the_way,
    local_parents,
)
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.loops import distributed_training, loops_around
from dpfix.analysis.queries.ranks.per_rank import per_rank, ranks_passing

_COLLECTIVES = within(
    "torch.distributed",
    """barrier monitored_barrier all_reduce reduce broadcast broadcast_object_list all_gather
    all_gather_object all_gather_into_tensor gather gather_object scatter scatter_object_list
    reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single""",
)


def lone_collectives(job: Job) -> Iterator[tuple[Event, Site]]:
    """The collectives that some ranks never join, each with the test that keeps them out."""
    if any(job.mentions("new_group", "new_subgroups")):
        return
    calls = job.facts.of(*_COLLECTIVES)
    for call in (call for call in calls if not call.operand("group")):
        guards = guards_on_the_way(call.site)
        passing, at = ranks_passing(job, guards), _parting(job, guards)
        if at is None or len(passing) != 1 or not job.is_in_ranks(call.site):
            continue
        # A later test that is unknown may be there to keep this one rank out too.
        if not all(
            _holds(job, guard, *passing)
            for guard in guards[at + 1 :]
            if guard[0].function is not guards[at][0].function
        ):
            continue
        others = [other.site for other in calls if other.name == call.name]
        others += _calls_alike(call.site, guards[at][0])
        if not any(_may_stand_in(job, other, passing) for other in others):
            yield call, guards[at][0]


def lone_stops(job: Job) -> Iterator[tuple[Site, Site]]:
    """Where one rank leaves a training loop, each with the test that keeps the others in it."""
    loops = {loop.node: loop for c in distributed_training(job) for loop in loops_around(c.site)}
    for loop in loops.values():
        stops = [loop.at(statement) for statement in _stops(loop.node)]
        for stop in stops:
            guards = _guards_within(stop, loop)
            guards += (guard for flag in guards[:] for guard in _guards_of_flag(job, flag, loop))
            passing, at = ranks_passing(job, guards), _parting(job, guards)
            if at is not None and len(passing) == 1:
                others = [other for other in stops if other is not stop]
                if not any(_may_stop_too(job, other, stop, passing) for other in others):
                    yield stop, guards[at][0]


def _parting(job: Job, guards: list[Precondition]) -> int | None:
    """The position of the first guard that keeps a rank out."""
    counts = (len(ranks_passing(job, [guard])) for guard in guards)
    return next((position for position, count in enumerate(counts) if count == 1), None)


def _holds(job: Job, guard: Precondition, rank: int) -> bool:
    """Whether a test has its outcome for certain, once the model is wrapped."""
    test, outcome = guard
    starts = (start.branch for start in job.starts)
    is_known = per_rank(job, test)[rank] is not ...
    return is_known or any(implies(branch, ((test.node, outcome),)) for branch in starts)


def _calls_alike(site: Site, test: Site) -> list[Site]:
    """Other calls to the same helper in the test's function, which a run need not follow again."""
    step = next(s for s in (site, *site.callers()) if s.function is test.function)
    name = syntax.last_name(getattr(step.node, "func", None))
    uses = step.file.mentions(name, step.function.node if step.function else None)
    return [step.at(use.call) for use in uses if use.call]


def _may_stand_in(job: Job, other: Site, passing: set[int]) -> bool:
    """Whether the ranks that are kept out may do the same in a place of their own."""
    ranks = ranks_passing(job, guards_on_the_way(other))
    return bool(ranks - passing) and may_skip_ranks(job, other)


def _may_stop_too(job: Job, other: Site, stop: Site, passing: set[int]) -> bool:
    reasons = conditions_on(tuple((test.node, outcome) for test, outcome in guards_at(stop)))
    own = conditions_on(tuple((test.node, outcome) for test, outcome in guards_at(other)[-1:]))
    if not ranks_passing(job, guards_at(other)) - passing:
        return False
    return own <= reasons or any(may_differ(job, test) for test, _ in guards_at(other))


def _stops(loop: ast.AST, *, is_inner: bool = False) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(loop):
        if isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not is_inner):
            yield child
        elif isinstance(child, ast.stmt) and not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from _stops(child, is_inner=is_inner or isinstance(child, ast.For | ast.While))


def _guards_within(site: Site, loop: Site) -> list[Precondition]:
    return [guard for guard in guards_at(site) if guard[0].node.lineno > loop.node.lineno]


def _guards_of_flag(job: Job, guard: Precondition, loop: Site) -> list[Precondition]:
    """For `if done: break`, those of the only `done = True`."""
    test, outcome = guard
    if not (outcome and isinstance(test.node, ast.Name)):
        return []
    found = definitions_of(job, test)
    setting = [v for v in found.values if getattr(v.node, "value", ...) is not False]
    if found.is_open or len(setting) != 1 or getattr(setting[0].node, "value", ...) is not True:
        return []
    return _guards_within(setting[0], loop) if loop.node in local_parents(setting[0]) else []
