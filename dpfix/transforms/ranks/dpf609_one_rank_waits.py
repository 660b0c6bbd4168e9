"""DPF609: a collective, or an early stop, on one rank only."""

from collections.abc import Iterable, Iterator

from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.stops import lone_stops
from dpfix.analysis.queries.ranks.waiting import lone_collectives
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.ranks import lone_ranks
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF609"
_STOP_ADVICE = "Send the decision to all ranks with `broadcast`, and have each act on it."


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(report for job in target.jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for call, test in lone_collectives(job):
        # The fault is beside the test. The collective may be in a helper that others call rightly.
        site = next(s for s in (call.site, *call.site.callers()) if s.function is test.function)
        if target.holds(site):
            fix = lone_ranks.out_of_the_test(target, job, site, test)
            yield target.report(
                CODE,
                site,
                f"only some ranks reach `{call.function}`, which waits for all of them",
                related=[(test, "this keeps the others out"), (call.site, "it waits here")],
                fix=fix,
                advice=""
                if fix
                else "Have every rank make this call, outside the test of the rank.",
            )
    for stop in lone_stops(job):
        if target.holds(stop.site):
            fix = lone_ranks.shared_decision(target, job, stop)
            why = "this keeps the others out" if stop.deciding else "each rank has its own result"
            yield target.report(
                CODE,
                stop.site,
                "only some ranks stop training here, and the others wait for them in the next step",
                related=[(stop.cause, why)],
                fix=fix,
                advice="" if fix else _STOP_ADVICE,
            )


_SAVE = 'if rank == 0:\n    torch.save(model.module.state_dict(), "net.pt")\n'

RULE = Rule(
    code=CODE,
    name="one-rank-waits",
    summary="A collective, or an early stop, happens on some ranks only.",
    why=(
        "A collective returns once every rank has called it, and each training step ends in one. "
        "The job hangs until its timeout, or pairs the call with another and gets wrong data."
    ),
    fix_safety=(
        "Unsafe: the other ranks then run code that they did not. A collective moves out of the "
        "test of the rank, and rank 0 broadcasts its decision to stop. There is no fix for a "
        "collective in a helper, or one that needs what only one rank has computed."
    ),
    before=example(SELECT, WRAP, _SAVE, "    torch.distributed.barrier()\n"),
    after=example(SELECT, WRAP, _SAVE, "torch.distributed.barrier()\n"),
    check=check,
)
