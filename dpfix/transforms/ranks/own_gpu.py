"""Sends to the rank's own GPU what every rank sends to the same one."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.values import Distributed, Site
from dpfix.analysis.graph.control import local_parents
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ
from dpfix.analysis.queries.ranks.gpus import SharedGpu, own_gpu
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.local_rank import (
    fixed_gpus_in,
    is_bound_at,
    is_for_torchrun,
    local_rank_at,
)
from dpfix.analysis.queries.ranks.per_rank import RANKS, per_rank
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, line_of
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.target import Target

GPU_ADVICE = (
    "Call `torch.cuda.set_device(local_rank)` before anything is put on a GPU, and name no "
    "GPU by its number."
)


def to_own_gpu(target: Target, job: DdpJob, shared: SharedGpu) -> Fix:
    """Replace a fixed GPU with the rank's, or make the rank's the current one."""
    if shared.device is None:
        return select_own_gpu(target, job, shared.wrap, shared.site)
    device = shared.site.at(shared.device)
    written = [gpu for gpu in fixed_gpus_in(job, device) if _only_names_a_gpu(gpu)]
    gpu = written[0] if len(written) == 1 else device
    is_inside = gpu.node is not device.node
    if not (own := _own_gpu_at(job, shared.wrap, gpu, is_a_number=is_inside)):
        raise NoFixError(f"nothing on {line_of(gpu)} holds the local rank")
    text, imports = own
    if is_inside and isinstance(getattr(gpu.node, "value", None), str):
        # Before Python 3.12, an f-string cannot hold its own kind of quotes.
        is_plain = text.replace(".", "_").isidentifier()
        template = spelling.string(gpu, f"cuda:{{{text * is_plain}}}")
        text = f"f{template}" if is_plain else f"{template}.format({text})"
    edits = [*imports, *rewrite.replace(gpu.file.source, gpu.node, text)]
    note = "Use the rank's GPU. Other tensors that stay on the fixed GPU may not meet this one."
    return target.fix("unsafe", note, [(gpu.file, edits)])


def _only_names_a_gpu(gpu: Site) -> bool:
    """Return whether a constant can be replaced where it is written.

    A `0` in a variable may mean more than a device, and a default has no rank in scope.
    """
    parents = local_parents(gpu)
    if any(isinstance(parent, ast.arguments) for parent in parents):
        return False
    return isinstance(getattr(gpu.node, "value", None), str) or isinstance(parents[-2], ast.Call)


def _own_gpu_at(
    job: DdpJob, wrap: Distributed, place: Site, *, is_a_number: bool = False
) -> tuple[str, list[Edit]] | None:
    """Return code for the rank's GPU and its imports. Unless `is_a_number`, it may be a device."""
    own = own_gpu(wrap)
    # In a single process, a variable for the rank may be unset, or -1.
    if job.is_only_for_ranks(place):
        if own and may_differ(job, own) and (is_bound_at(own, place) or _is_set_before(own, place)):
            if not is_a_number or per_rank(job, own) == RANKS:
                return own.file.source.segment(own.node), []
        if variable := local_rank_at(job, place):
            return variable, []
    imports = spelling.standard_import(place, "os")
    if imports is None or not is_for_torchrun(job):
        return None
    return f"int(os.environ.get({spelling.string(place, 'LOCAL_RANK')}, 0))", imports


def _is_set_before(own: Site, place: Site) -> bool:
    """Return whether the function at `place` has stored a setting such as `args.gpu` by then."""
    uses = place.function.mentions(syntax.last_name(own.node)) if place.function else []
    stores = [use for use in uses if use.is_store and use.receiver]
    return bool(stores) and all(
        syntax.same_code(use.node, own.node) and use.node.lineno < place.node.lineno
        for use in stores
    )


def select_own_gpu(target: Target, job: DdpJob, wrap: Distributed, ahead_of: Site) -> Fix:
    """Add `set_device` where the device is certainly a GPU, before anything is put on one."""
    if any(job.mentions("set_device")):
        raise NoFixError("other code calls `set_device` already")
    moves = [move.site for move in job.facts.of(".cuda") if not move.node.args]
    for place in _places(job, wrap):
        start, source = place.node, place.file.source
        assert isinstance(start, ast.stmt)
        # What went to the current GPU earlier would stay on the first one.
        position = [*place.order[:-1], (start.lineno, start.col_offset)]
        if any(site.order < position for site in (ahead_of, *moves)):
            continue
        if rewrite.stands_alone(source, start) and (own := _own_gpu_at(job, wrap, place)):
            function, imports = spelling.spell(place, "torch.cuda.set_device")
            line = rewrite.insert_before(source, start, f"{function}({own[0]})")
            note = 'Make the rank\'s GPU the current one. What is sent to "cuda" then goes there.'
            return target.fix("unsafe", note, [(place.file, [*own[1], *imports, *line])])
    raise NoFixError("no line ahead of the first move has the local rank")


def _places(job: DdpJob, wrap: Distributed) -> Iterator[Site]:
    """Find where `set_device` could go: at the moves before the wrap, then at the group's start."""
    statement = rank_code.statement_at(wrap.site)
    block = members.block_of(wrap.site.file.source, statement)
    steps = [wrap.site.at(earlier) for earlier in block[: block.index(statement) + 1]]
    yield from (step for step in steps if _moves(job, step))
    yield steps[-1]
    if len(job.inits) == 1:
        backend = syntax.argument(job.inits[0].node, 0, "backend")
        if syntax.literal(backend) == "nccl" or own_gpu(wrap):
            yield job.inits[0].site.at(rank_code.statement_at(job.inits[0].site))


def _moves(job: DdpJob, statement: Site) -> bool:
    moves = (move.site for move in job.facts.of(".to", ".cuda"))
    return any(m.file is statement.file and statement.node in local_parents(m) for m in moves)
