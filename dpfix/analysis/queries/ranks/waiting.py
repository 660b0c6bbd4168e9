"""The collectives that only some ranks reach."""

from collections.abc import Iterator

from dpfix.analysis.domain.conditions import implies
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.control import Precondition, guards_on_the_way
from dpfix.analysis.libraries.registry import within
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_skip_ranks
from dpfix.analysis.queries.ranks.jobs import DdpJob, once_per_job
from dpfix.analysis.queries.ranks.per_rank import per_rank, ranks_passing

COLLECTIVES = within(
    "torch.distributed",
    """barrier monitored_barrier all_reduce reduce broadcast broadcast_object_list all_gather
    all_gather_object all_gather_into_tensor gather gather_object scatter scatter_object_list
    reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single""",
)


@once_per_job
def lone_collectives(job: DdpJob) -> Iterator[tuple[Event, Site]]:
    """The collectives that some ranks never join, each with the test that keeps them out."""
    if any(job.mentions("new_group", "new_subgroups")):
        return
    calls = job.facts.of(*COLLECTIVES)
    for call in (call for call in calls if not call.operand("group")):
        guards = guards_on_the_way(call.site)
        passing, at = ranks_passing(job, guards), first_parting(job, guards)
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


def first_parting(job: DdpJob, guards: list[Precondition]) -> int | None:
    """The position of the first guard that keeps a rank out."""
    counts = (len(ranks_passing(job, [guard])) for guard in guards)
    return next((position for position, count in enumerate(counts) if count == 1), None)


def _holds(job: DdpJob, guard: Precondition, rank: int) -> bool:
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


def _may_stand_in(job: DdpJob, other: Site, passing: set[int]) -> bool:
    """Whether the ranks that are kept out may do the same in a place of their own."""
    ranks = ranks_passing(job, guards_on_the_way(other))
    return bool(ranks - passing) and may_skip_ranks(job, other)
