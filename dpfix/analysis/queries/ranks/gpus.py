"""Which GPU each rank of a job puts its model and its batches on."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Distributed, Module, Site, constant_of, options
from dpfix.analysis.graph.control import loops_around
from dpfix.analysis.libraries.distributed.processes import SPAWN
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob, once_per_job
from dpfix.analysis.queries.ranks.local_rank import is_for_torchrun
from dpfix.analysis.queries.ranks.loops import distributed_training
from dpfix.analysis.queries.ranks.per_rank import per_rank

_SELECT_GPU = ("torch.cuda.set_device", "torch.accelerator.set_device_index")
_SELECTING = ("set_device", "set_device_index", "set_device_idx", "set_default_device")


@dataclass(frozen=True, slots=True)
class SharedGpu:
    """Code that names the same GPU on every rank."""

    site: Site
    device: ast.expr | None
    """The expression that names it. None for the current GPU, which no rank has changed."""
    wrap: Distributed


@once_per_job
def shared_by_models(job: DdpJob) -> list[SharedGpu]:
    """Where the ranks put a wrapped model on one GPU, which NCCL refuses."""
    if not (_shares_a_machine(job) and _may_use_nccl(job)):
        return []
    found = []
    for wrap in job.wraps:
        moves = [_on_shared_gpu(job, move, wrap) for move in _moves_of(job, wrap)]
        named = [shared for shared in moves if shared] if all(moves) else []
        if (
            moves
            and not named
            and not any(_names_a_device(job, move) for move in _moves_of(job, wrap))
        ):
            named = _fixed_choices(job, wrap)
        if named and (own := own_gpu(wrap)) and is_one_gpu(job, own):
            named.append(SharedGpu(own, own.node if isinstance(own.node, ast.expr) else None, wrap))
        found += named
    return found


def _names_a_device(job: DdpJob, move: Event) -> bool:
    device = syntax.argument(move.node, 0, "device")
    return device is not None and per_rank(job, move.site.at(device)) != ("cuda", "cuda")


def _fixed_choices(job: DdpJob, wrap: Distributed) -> list[SharedGpu]:
    """Find each `set_device(0)`, if there is no other choice of a GPU."""
    choices = job.facts.of(*_SELECT_GPU)
    seen = {choice.node for choice in choices}
    if any(use.call not in seen for _, use in job.mentions(*_SELECTING)):
        return []
    if all(c.node.args and is_one_gpu(job, c.site.at(c.node.args[0])) for c in choices):
        return [SharedGpu(choice.site, choice.node.args[0], wrap) for choice in choices]
    return []


@once_per_job
def shared_by_batches(job: DdpJob) -> Iterator[tuple[SharedGpu, bool]]:
    """Where training sends data to one GPU, and whether it then meets the model's output."""
    if not _shares_a_machine(job):
        return
    for call in distributed_training(job):
        wrap, loops = call.receiver, loops_around(call.site)
        assert type(wrap) is Distributed
        own = own_gpu(wrap)
        if not (loops and own and may_differ(job, own)):
            continue
        for move in job.facts.of(".to", ".cuda"):
            if any(loop.node is loops[0].node for loop in loops_around(move.site)[:2]):
                if exclude_each_other(move.site.branch, wrap.site.branch):
                    continue
                shared = _on_shared_gpu(job, move, wrap)
                if shared and not may_skip_ranks(job, move.site):
                    yield shared, _meet(job, move.site, call.site)


@once_per_job
def without_own_gpu(job: DdpJob) -> list[Distributed]:
    """The first wrap, if it names the rank's GPU and nothing ever makes that the current one."""
    if not (job.inits and _may_use_nccl(job)) or hides_gpus(job) or not _stays_current(job, None):
        return []
    if any(init.operand("device_id") for init in job.inits):
        return []
    return [wrap for wrap in job.wraps if (own := own_gpu(wrap)) and may_differ(job, own)][:1]


def own_gpu(wrap: Distributed) -> Site | None:
    """Return the `rank` in `device_ids=[rank]`."""
    given = wrap.built.operand("device_ids")
    members: list[ast.expr] = getattr(given[0], "elts", []) if given else []
    is_one = len(members) == 1 and not isinstance(members[0], ast.Starred)
    return wrap.site.at(members[0]) if is_one else None


def uses_gpus(job: DdpJob) -> bool:
    return any(map(own_gpu, job.wraps)) or job.facts.has(".cuda", *_SELECT_GPU)


def _may_use_nccl(job: DdpJob) -> bool:
    """Whether the job starts its own group, with a backend that may be NCCL."""
    backends = (
        init.operand("backend") or next(iter(init.arguments.positional), None) for init in job.inits
    )
    return any(not given or constant_of(given[1]) not in ("gloo", "mpi") for given in backends)


def _shares_a_machine(job: DdpJob) -> bool:
    """Whether several ranks see the same GPUs. Otherwise GPU 0 is every rank's own."""
    has_local_ranks = (
        job.facts.has(*SPAWN) or any(job.strings("LOCAL_RANK")) or any(job.mentions("local_rank"))
    )
    return bool(job.inits) and (has_local_ranks or is_for_torchrun(job)) and not hides_gpus(job)


def hides_gpus(job: DdpJob) -> bool:
    for site, use in job.strings("CUDA_VISIBLE_DEVICES"):
        value = getattr(use.statement, "value", None)
        if value and may_differ(job, site.at(value), through_calls=True):
            return True
    return False


def _moves_of(job: DdpJob, wrap: Distributed) -> Iterator[Event]:
    given = wrap.built.operand("module")
    models = {wrap, *(option for option in options(wrap.inner) if type(option) is Module)}
    for move in job.facts.of(".to", ".cuda"):
        receiver = getattr(move.node.func, "value", move.node)
        is_alike = given and (move.node is given[0] or syntax.same_code(receiver, given[0]))
        is_beside = move.site.caller is wrap.site.caller and move.site.file is wrap.site.file
        if (is_alike and is_beside) or not models.isdisjoint(options(move.receiver)):
            if not exclude_each_other(move.site.branch, wrap.site.branch):
                yield move


def _on_shared_gpu(job: DdpJob, move: Event, wrap: Distributed) -> SharedGpu | None:
    device = syntax.argument(move.node, 0, "device")
    if device and is_one_gpu(job, move.site.at(device)):
        return SharedGpu(move.site, device, wrap)
    is_bare = move.name == ".cuda" and not device and not move.arguments.open_ended
    if is_bare or (device and per_rank(job, move.site.at(device)) == ("cuda", "cuda")):
        return SharedGpu(move.site, None, wrap) if _stays_current(job, move.site) else None
    return None


def is_one_gpu(job: DdpJob, device: Site) -> bool:
    first, second = per_rank(job, device)
    is_a_gpu = type(first) is int or re.fullmatch(r"cuda:\d+", str(first)) is not None
    return is_a_gpu and first == second and not may_differ(job, device)


def _stays_current(job: DdpJob, until: Site | None) -> bool:
    """Whether the ranks still have the same current GPU at a site, or else to the end."""
    choices = job.facts.of(*_SELECT_GPU)
    seen = {choice.node for choice in choices}
    if any(use.call not in seen for _, use in job.mentions(*_SELECTING)):
        return False
    if choices and (until is None or loops_around(until)):
        return False
    if until and any(choice.site.order < until.order for choice in choices):
        return False
    blocks = (use for _, use in job.mentions("device") if use.call and use.receiver)
    return not any(syntax.last_name(use.receiver) == "cuda" for use in blocks)


def _meet(job: DdpJob, move: Site, call: Site) -> bool:
    """Whether a function or a loss of torch's gets a moved tensor and the wrapper's output."""
    for name, events in job.facts.events.items():
        for event in events:
            if name.startswith("torch.") or getattr(event.receiver, "layer", "").endswith("Loss"):
                if len(event.node.args) > 1 and call.order < event.site.order:
                    given = [graph_of(job).origins(event.site.at(node)) for node in event.node.args]
                    nodes = [{maker.node for maker in makers} for makers in given]
                    if {move.node} in nodes and {call.node} in nodes:
                        return True
    return False
