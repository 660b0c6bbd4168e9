"""Sends to the rank's own GPU what every rank sends to the same one."""

import ast

from dpfix.analysis import (
    Distributed,
    Job,
    SharedGpu,
    Site,
    local_parents,
    may_differ,
    own_gpu,
    syntax,
)
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.target import Target

GPU_ADVICE = (
    "Call `torch.cuda.set_device(local_rank)` before anything is put on a GPU, and name no "
    "GPU by its number."
)


def to_own_gpu(target: Target, job: Job, shared: SharedGpu) -> Fix | None:
    if shared.device is None:
        return select_own_gpu(target, job, shared.wrap, shared.site)
    own = own_gpu(shared.wrap)
    if not (own and may_differ(job, own) and _is_bound_at(own, shared.site)):
        return None
    source = shared.site.file.source
    edits = rewrite.replace(source, shared.device, source.segment(own.node))
    note = "Use the wrapper's GPU. Other tensors that stay on the fixed GPU may not meet this one."
    return target.fix("unsafe", note, [(shared.site.file, edits)])


def select_own_gpu(target: Target, job: Job, wrap: Distributed, ahead_of: Site) -> Fix | None:
    """Adds `set_device` to the block that wraps, where the device is certainly a GPU."""
    own, source = own_gpu(wrap), wrap.site.file.source
    if not (own and may_differ(job, own)) or any(job.mentions("set_device")):
        return None
    statement = syntax.statement_among(syntax.parents_of(source, wrap.site.node))
    parent = syntax.parents_of(source, statement)[-1]
    block = next(b for _, b in ast.iter_fields(parent) if isinstance(b, list) and statement in b)
    steps = [wrap.site.at(earlier) for earlier in block[: block.index(statement) + 1]]
    first = next((s for s in steps if _moves(job, s) and _is_bound_at(own, s)), steps[-1])
    start = first.node
    assert isinstance(start, ast.stmt)
    moves = [move.site for move in job.facts.of(".cuda") if not move.node.args]
    if not rewrite.stands_alone(source, start) or not _is_bound_at(own, first):
        return None
    # What went to the current GPU earlier would stay on the first one.
    position = [*first.order[:-1], (start.lineno, start.col_offset)]
    if any(site.order < position for site in (ahead_of, *moves)):
        return None
    function, imports = spelling.spell(first, "torch.cuda.set_device")
    line = rewrite.insert_before(source, start, f"{function}({source.segment(own.node)})")
    note = 'Make the rank\'s GPU the current one. What is sent to "cuda" then goes there.'
    return target.fix("unsafe", note, [(first.file, [*imports, *line])])


def _moves(job: Job, statement: Site) -> bool:
    moves = (move.site for move in job.facts.of(".to", ".cuda"))
    return any(m.file is statement.file and statement.node in local_parents(m) for m in moves)


def _is_bound_at(value: Site, place: Site) -> bool:
    """Whether an expression means at another place in its function what it does at its own."""
    node = value.node
    if value.function is not place.function or value.file is not place.file:
        return False
    if not (isinstance(node, ast.expr) and syntax.is_pure(node)):
        return False
    scope = value.function.node if value.function else None
    uses = (use for name in syntax.identifiers(node) for use in value.file.mentions(name, scope))
    line = min(node.lineno, place.node.lineno)
    return all(use.node.lineno < line for use in uses if use.is_store)
