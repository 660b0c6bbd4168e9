"""DPF604: every rank writes the same checkpoint."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import Event, Job, jobs_using, may_differ, may_skip_ranks, syntax
from dpfix.source.edits import Edit
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain, once_per_node

CODE = "DPF604"


def check(target: Target) -> Iterable[Diagnostic]:
    jobs = jobs_using(target.program, target.file)
    return once_per_node(report for job in jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for save in job.facts.of("torch.save"):
        path = save.operand("f")
        if not (path and target.holds(save.site) and job.is_in_ranks(save.site)):
            continue
        if may_skip_ranks(job, save.site) or may_differ(
            job, save.site.at(path[0]), through_calls=True
        ):
            continue
        fix = None if _may_be_read_back(job, save, path[0]) else _fix(target, save)
        yield target.report(
            CODE,
            save.site,
            "every rank writes this file, and writes that overlap can leave it corrupt",
            related=call_chain(save.site),
            fix=fix,
            advice="" if fix else _ADVICE,
        )


_ADVICE = "Save on rank 0 alone, and have all ranks pass a `barrier()` before any reads the file."


def _may_be_read_back(job: Job, save: Event, path: ast.expr) -> bool:
    """A rank that no longer writes the file could get to it before it is there."""
    site = save.site
    if any(site.order < load.site.order for load in job.facts.of("torch.load")):
        return True
    scope = site.function.node if site.function else site.file.source.tree
    later = (c for c in syntax.calls_in(scope) if c.lineno > (site.node.end_lineno or 0))
    return any(
        syntax.same_code(given, path)
        for call in later
        if syntax.last_name(call.func) not in ("print", "format", "info", "save")
        for given in (*call.args, getattr(call.func, "value", call.func))
    )


def _fix(target: Target, save: Event) -> Fix | None:
    source = target.source
    statement = syntax.parents_of(source, save.node)[-1]
    if not (isinstance(statement, ast.Expr) and rewrite.stands_alone(source, statement)):
        return None
    # Indenting a string that spans lines would change it.
    texts = (n for n in ast.walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
    if any(text.lineno != text.end_lineno for text in texts):
        return None
    dist, imports = spelling.spell(save.site, "torch.distributed")
    step = rewrite.indentation_step(source, statement)
    start, indent = source.span(statement)[0], rewrite.indentation(source, statement)
    test = f"if not {dist}.is_initialized() or {dist}.get_rank() == 0:"
    starts = source.line_starts[statement.lineno : statement.end_lineno]
    edits = [Edit(start, start, f"{test}\n{indent}{step}")]
    edits += (Edit(at, at, step) for at in starts if source.text[at] != "\n")
    note = "Save on rank 0 alone. Another machine then has no copy, and rank 0's tests decide."
    return Fix("unsafe", note, (*imports, *edits))


_SAVE = 'torch.save(model.module.state_dict(), "net.pt")\n'
_GUARD = "if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:\n    "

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
        "Unsafe: machines that share no disk lose their copies. There is no fix where the file "
        "may be read again, as that needs a barrier which all ranks reach."
    ),
    before=example(SELECT, WRAP, _SAVE),
    after=example(SELECT, WRAP, _GUARD, _SAVE),
    check=check,
)
