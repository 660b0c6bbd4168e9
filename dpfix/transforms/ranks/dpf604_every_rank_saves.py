"""DPF604: every rank writes the same checkpoint."""

from collections.abc import Iterable, Iterator

from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.transforms.diagnostic import Diagnostic
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.ranks.one_writer import on_rank_zero
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain, once_per_node

CODE = "DPF604"
_ADVICE = "Save on rank 0 alone, and have all ranks pass a `barrier()` before any reads the file."


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(report for job in target.jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for save in job.facts.of("torch.save"):
        path = save.operand("f")
        if not (path and target.holds(save.site) and job.is_in_ranks(save.site)):
            continue
        if may_skip_ranks(job, save.site) or may_differ(
            job, save.site.at(path[0]), through_calls=True
        ):
            continue
        fix = on_rank_zero(target, job, save, path[0])
        yield target.report(
            CODE,
            save.site,
            "every rank writes this file, and writes that overlap can leave it corrupt",
            related=call_chain(save.site),
            fix=fix,
            advice="" if fix else _ADVICE,
        )


_SAVE = 'torch.save(model.module.state_dict(), "net.pt")\n'
_GUARD = "if torch.distributed.get_rank() == 0:\n    "

RULE = Rule(
    code=CODE,
    name="every-rank-saves",
    severity="portability",
    summary="Every rank writes the same checkpoint.",
    why=(
        "The ranks get to `torch.save` at about the same time, and each truncates the file that "
        "another is writing or has begun to read."
    ),
    fix_safety=(
        "Unsafe: machines that share no disk lose their copies. Where the file may be read "
        "again it adds a barrier, and there is no fix if some ranks might not reach that."
    ),
    before=example(SELECT, WRAP, _SAVE),
    after=example(SELECT, WRAP, _GUARD, _SAVE),
    check=check,
)
