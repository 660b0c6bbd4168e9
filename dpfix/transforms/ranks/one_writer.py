"""Leaves a checkpoint to rank 0, and has the others wait before they read it."""

import ast
from collections.abc import Iterator
from itertools import takewhile

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.guards import guards_at
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.sources import all_ranks_agree, makers_of
from dpfix.analysis.queries.ranks.waiting import COLLECTIVES
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import Step
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.target import Target

_FILE_HANDLING = ("shutil.", "os.replace", "os.rename", "os.remove", "os.symlink", "os.link")
_SHARDING = ("FullyShardedDataParallel", "fully_shard")
_NOT_READING = ("print", "format", "info", "save", "load")


def on_rank_zero(target: Target, job: Job, save: Event, path: ast.expr) -> Fix | None:
    source, statements = target.source, _writing(job, save, path)
    if not statements or not all(_can_be_guarded(job, save.site.at(s)) for s in statements):
        return None
    # A helper may also write the files that each rank has to itself.
    alike = (other for other in job.facts.of("torch.save") if other.node is save.node)
    if any(may_differ(job, other.site.at(path), through_calls=True) for other in alike):
        return None
    first, last = statements[0], statements[-1]
    waits = _waits(job, save.site.at(last), path)
    if waits is None:
        return None
    dist, imports = spelling.spell(save.site, "torch.distributed")
    test = f"{dist}.get_rank() == 0"
    test = test if job.has_started(save.site) else f"not {dist}.is_initialized() or {test}"
    step = rewrite.indentation_step(source, first)
    start, indent = source.span(first)[0], rewrite.indentation(source, first)
    edits = [Edit(start, start, f"if {test}:\n{indent}{step}")]
    for at in source.line_starts[first.lineno : last.end_lineno]:
        # The step goes after the block's own indentation, which may be of another kind.
        if source.text.startswith(indent, at) and source.text[at] != "\n":
            edits.append(Edit(at + len(indent), at + len(indent), step))
    note = "Save on rank 0 alone. It then decides when to save, and other machines get no copy."
    return target.fix("unsafe", note, [(target.file, [*imports, *edits]), *waits])


def _writing(job: Job, save: Event, path: ast.expr) -> list[ast.stmt]:
    """The save or the `with` that opens its file, and the copies and renamings that follow."""
    source, first = save.site.file.source, rank_code.statement_at(save.site)
    if not isinstance(first, ast.Expr):
        return []
    opened = [m.node for m in makers_of(job, save.site.at(path)) if syntax.calls_in(m.node, "open")]
    if opened:
        block = syntax.parents_of(source, first)[-1]
        if not (isinstance(block, ast.With) and block.body == [first]):
            return []
        if [item.context_expr for item in block.items] != opened:
            return []
        first = block
    rest = rank_code.block_of(source, first)
    following = takewhile(
        lambda s: _only_handles_files(save.site, s), rest[rest.index(first) + 1 :]
    )
    return [first, *following]


def _only_handles_files(site: Site, statement: ast.stmt) -> bool:
    inner = [statement, *syntax.statements(statement)]
    calls = (
        site.file.dotted(s.value.func)
        if isinstance(s, ast.Expr) and isinstance(s.value, ast.Call)
        else ""
        for s in inner
        if not isinstance(s, ast.If)
    )
    return all(name.startswith(_FILE_HANDLING) for name in calls)


def _can_be_guarded(job: Job, statement: Site) -> bool:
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


def _waits(job: Job, written: Site, path: ast.expr) -> list[Step] | None:
    """The barriers that keep other ranks from a file that is not there yet, if any are safe."""
    barriers = [
        call.site
        for call in job.facts.of("torch.distributed.barrier")
        if written.order < call.site.order and not may_skip_ranks(job, call.site)
    ]
    readers = [
        reader
        for reader in _readers(job, written, path)
        if not any(barrier.order < reader.order for barrier in barriers)
    ]
    if not readers:
        return []
    assert isinstance(written.node, ast.stmt)
    if all_ranks_agree(job, written):
        lines, imports = rank_code.with_all_ranks(job, written, "barrier()")
        return [
            (
                written.file,
                [*imports, *rank_code.lines_after(written.file.source, written.node, lines)],
            )
        ]
    # Each rank may decide for itself whether to save, as for a best score.
    reader = min(readers, key=lambda site: site.order)
    statement, source = rank_code.statement_at(reader), reader.file.source
    if not rewrite.stands_alone(source, statement):
        return None
    if not all_ranks_agree(job, reader) or rank_code.is_an_elif(source, statement):
        return None
    if len(readers) > 1 and guards_at(reader):
        return None
    lines, imports = rank_code.with_all_ranks(job, reader.at(statement), "barrier()")
    return [(reader.file, [*imports, *rewrite.insert_before(source, statement, *lines)])]


def _readers(job: Job, written: Site, path: ast.expr) -> Iterator[Site]:
    """Later loads, and later calls that are given the same path."""
    yield from (load.site for load in job.facts.of("torch.load") if written.order < load.site.order)
    scope = written.function.node if written.function else written.file.source.tree
    for call in syntax.calls_in(scope):
        is_later = call.lineno > (written.node.end_lineno or 0)
        if is_later and syntax.last_name(call.func) not in _NOT_READING:
            given = (*call.args, getattr(call.func, "value", call.func))
            if any(syntax.same_code(node, path) for node in given):
                yield written.at(call)
