"""DPF609: a collective, or an early stop, on one rank only."""

from collections.abc import Iterable, Iterator

from dpfix.analysis import Job, jobs_using, lone_collectives, lone_stops
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF609"


def check(target: Target) -> Iterable[Diagnostic]:
    jobs = jobs_using(target.program, target.file)
    return once_per_node(report for job in jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for call, test in lone_collectives(job):
        # The fault is beside the test. The collective may be in a helper that others call rightly.
        site = next(s for s in (call.site, *call.site.callers()) if s.function is test.function)
        if target.holds(site):
            yield target.report(
                CODE,
                site,
                f"only some ranks reach `{call.function}`, which waits for all of them",
                related=[(test, "this keeps the others out"), (call.site, "it waits here")],
                advice="Have every rank make this call, outside the test of the rank.",
            )
    for stop, test in lone_stops(job):
        if target.holds(stop):
            yield target.report(
                CODE,
                stop,
                "only some ranks stop training here, and the others wait for them in the next step",
                related=[(test, "this keeps the others out")],
                advice="Send the decision to all ranks with `broadcast`, and have each act on it.",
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
    fix_safety="None: the other ranks may not have the values that the call or the decision needs.",
    before=example(SELECT, WRAP, _SAVE, "    torch.distributed.barrier()\n"),
    after=example(SELECT, WRAP, _SAVE, "torch.distributed.barrier()\n"),
    check=check,
)
