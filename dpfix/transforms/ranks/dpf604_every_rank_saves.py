"""DPF604: every rank writes the same checkpoint."""

import ast
from collections.abc import Iterator
from functools import partial
from itertools import takewhile

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.control import guards_at
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.sources import all_ranks_agree
from dpfix.analysis.queries.ranks.waiting import COLLECTIVES
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import members, rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, Step, attempt, line_of
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, call_chain

CODE = "DPF604"
_ADVICE = "Save on rank 0 alone, and have all ranks pass a `barrier()` before any reads the file."
_FILE_HANDLING = ("shutil.", "os.replace", "os.rename", "os.remove", "os.symlink", "os.link")
_SHARDING = ("FullyShardedDataParallel", "fully_shard")
_NOT_READING = ("print", "format", "info", "save", "load")


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    for save in job.facts.of("torch.save"):
        site, path = save.site, save.operand("f")
        if not (path and target.holds(site) and job.is_in_ranks(site)):
            continue
        if not (may_skip_ranks(job, site) or may_differ(job, site.at(path[0]), through_calls=True)):
            fix, advice = attempt(partial(_on_rank_zero, target, job, save, path[0]), _ADVICE)
            message = "every rank writes this file, and writes that overlap can leave it corrupt"
            yield target.report(
                CODE, site, message, related=call_chain(site), fix=fix, advice=advice
            )


def _on_rank_zero(target: Target, job: DdpJob, save: Event, path: ast.expr) -> Fix:
    """Leave the save to rank 0, and have the others wait before they read the file."""
    source, statements = target.source, _writing(job, save, path)
    if not statements or not all(_can_be_guarded(job, save.site.at(s)) for s in statements):
        raise NoFixError("the save cannot be put under a test of the rank as it stands")
    alike = (other for other in job.facts.of("torch.save") if other.node is save.node)
    if any(may_differ(job, other.site.at(path), through_calls=True) for other in alike):
        raise NoFixError("the same line also writes files that each rank has to itself")
    first, last = statements[0], statements[-1]
    barrier = _barrier(job, save.site.at(last), path)
    dist, imports = spelling.spell(save.site, "torch.distributed")
    test = f"{dist}.get_rank() == 0"
    test = test if job.has_started(save.site) else f"not {dist}.is_initialized() or {test}"
    step = rewrite.indentation_step(source, first)
    indent = rewrite.indentation(source, first)
    edits = rewrite.surround(source, first, f"if {test}:\n{indent}{step}", "")
    for at in source.line_starts[first.lineno : last.end_lineno]:
        # The step goes after the block's own indentation, which may be of another kind.
        if source.text.startswith(indent, at) and source.text[at] != "\n":
            edits.append(Edit(at + len(indent), at + len(indent), step))
    note = "Save on rank 0 alone. It then decides when to save, and other machines get no copy."
    return target.fix("unsafe", note, [(target.file, [*imports, *edits]), barrier])


def _writing(job: DdpJob, save: Event, path: ast.expr) -> list[ast.stmt]:
    """Find the save or the `with` that opens its file, and the copies and renamings after it."""
    source, first = save.site.file.source, rank_code.statement_at(save.site)
    if not isinstance(first, ast.Expr):
        return []
    opened = [
        m.node for m in graph_of(job).origins(save.site.at(path)) if syntax.calls_in(m.node, "open")
    ]
    if opened:
        block = syntax.parents_of(source, first)[-1]
        if not (isinstance(block, ast.With) and block.body == [first]):
            return []
        if [item.context_expr for item in block.items] != opened:
            return []
        first = block
    siblings = members.block_of(source, first)
    following = siblings[siblings.index(first) + 1 :]
    return [first, *takewhile(partial(_only_handles_files, save.site), following)]


def _only_handles_files(site: Site, statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(_only_handles_files(site, s) for s in (*statement.body, *statement.orelse))
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and site.file.dotted(call.func).startswith(_FILE_HANDLING)


def _can_be_guarded(job: DdpJob, statement: Site) -> bool:
    assert isinstance(statement.node, ast.stmt)
    nodes = set(ast.walk(statement.node))
    # Indenting a string that spans lines would change it.
    texts = (node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr))
    if any(text.lineno != text.end_lineno for text in texts):
        return False
    # A sharded model's `state_dict` is a collective too.
    steps = (s for call in job.facts.of(*COLLECTIVES) for s in (call.site, *call.site.callers()))
    if any(step.node in nodes for step in steps) or any(job.mentions(*_SHARDING)):
        return False
    return rewrite.stands_alone(statement.file.source, statement.node)


def _barrier(job: DdpJob, written: Site, path: ast.expr) -> Step:
    """Add a barrier that all ranks reach, if one could read the file before it is written."""
    barriers = [
        call.site
        for call in job.facts.of("torch.distributed.barrier")
        if written.order < call.site.order and not may_skip_ranks(job, call.site)
    ]
    readers = [
        r for r in _readers(job, written, path) if not any(b.order < r.order for b in barriers)
    ]
    if not readers:
        return written.file, []
    assert isinstance(written.node, ast.stmt)
    if all_ranks_agree(job, written):
        lines, imports = rank_code.with_all_ranks(job, written, "barrier()")
        return written.file, imports + rank_code.lines_after(
            written.file.source, written.node, lines
        )
    # Each rank may decide for itself whether to save, as for a best score.
    reader = min(readers, key=lambda site: site.order)
    statement, source = rank_code.statement_at(reader), reader.file.source
    has_room = rewrite.stands_alone(source, statement) and not rank_code.is_an_elif(
        source, statement
    )
    if not (has_room and all_ranks_agree(job, reader)) or (len(readers) > 1 and guards_at(reader)):
        raise NoFixError(f"some ranks might not reach a barrier before {line_of(reader)}")
    lines, imports = rank_code.with_all_ranks(job, reader.at(statement), "barrier()")
    return reader.file, imports + rewrite.insert_before(source, statement, *lines)


def _readers(job: DdpJob, written: Site, path: ast.expr) -> Iterator[Site]:
    """Find the later loads, and the later calls that are given the same path."""
    yield from (load.site for load in job.facts.of("torch.load") if written.order < load.site.order)
    scope = written.function.node if written.function else written.file.source.tree
    for call in syntax.calls_in(scope):
        is_later = call.lineno > (written.node.end_lineno or 0)
        if is_later and syntax.last_name(call.func) not in _NOT_READING:
            given = (*call.args, getattr(call.func, "value", call.func))
            if any(syntax.same_code(node, path) for node in given):
                yield written.at(call)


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
    check=for_each_job(check),
)
