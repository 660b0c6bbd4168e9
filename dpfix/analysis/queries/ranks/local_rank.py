"""How a place in a job can name its rank's own GPU, and where a job names a fixed one."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.control import statements_before
from dpfix.analysis.libraries.distributed.processes import PROCESSES, SPAWN
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.per_rank import RANKS, per_rank
from dpfix.analysis.queries.ranks.sources import computed_from


def is_for_torchrun(job: DdpJob) -> bool:
    """Whether the ranks learn who they are from an environment that a launcher has set."""
    if job.facts.has(*SPAWN, *PROCESSES) or any(job.strings("SLURM_PROCID")):
        return False
    if any(job.strings("OMPI_COMM_WORLD_RANK")):
        return False
    return bool(job.inits) and all(
        syntax.literal(syntax.argument(init.node, 1, "init_method"), "env://") == "env://"
        and not init.arguments.open_ended
        and not syntax.keyword(init.node, "store")
        and (not init.operand("rank") or any(job.strings("RANK")))
        for init in job.inits
    )


def local_rank_at(job: DdpJob, place: Site) -> str:
    """A variable that holds the number of the rank's GPU at a place. Empty if there is none."""
    candidates = [
        (target, statement.value)
        for statement in statements_before(place)
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if is_bound_at(place.at(target), place)
    ]
    for name in place.function.parameter_names if place.function else ():
        parameter = ast.copy_location(ast.Name(name, ast.Load()), place.node)
        candidates.append((parameter, parameter))
    for variable, value in candidates:
        is_named = syntax.last_name(variable) == "local_rank" and may_differ(job, place.at(value))
        if is_named or _is_local(job, place.at(value)):
            return ast.unparse(variable)
    return ""


def _is_local(job: DdpJob, site: Site) -> bool:
    """Whether a value is the rank on its machine, and not the rank in the whole job."""
    return per_rank(job, site) == RANKS and any(
        syntax.literal(getattr(source.node, "slice", None)) == "LOCAL_RANK"
        or [syntax.literal(a) for a in getattr(source.node, "args", ())][:1] == ["LOCAL_RANK"]
        or graph_of(job).sources(source).is_launched
        for source in computed_from(job, site)
    )


def is_bound_at(value: Site, place: Site) -> bool:
    """Whether an expression means at another place in its function what it does at its own."""
    node = value.node
    if value.function is not place.function or value.file is not place.file:
        return False
    if not (isinstance(node, ast.expr) and syntax.is_pure(node)):
        return False
    scope = value.function.node if value.function else None
    uses = (use for name in syntax.identifiers(node) for use in value.file.mentions(name, scope))
    stores = [
        use for use in uses if use.is_store and value.file.enclosing(use.parents) is value.function
    ]
    if isinstance(node, ast.Name):
        stores = [use for use in stores if not use.receiver]
    return all(use.node.lineno < place.node.lineno for use in stores) and all(
        use.node.lineno < node.lineno or use.node is node for use in stores
    )


def fixed_gpus_in(job: DdpJob, device: Site, hops: int = 5) -> list[Site]:
    """The `"cuda:0"` or the `0` that a device comes from, where that is written."""
    node = device.node
    if isinstance(node, ast.Constant):
        return [device] * (type(node.value) is int or str(node.value).startswith("cuda:"))
    if isinstance(node, ast.IfExp):
        parts = [device.at(node.body), device.at(node.orelse)]
    elif (
        isinstance(node, ast.Call)
        and graph_of(job).library_name(device, node.func) == "torch.device"
    ):
        parts = [device.at(part) for part in node.args]
    else:
        parts = graph_of(job).sources(device).all
    return [gpu for part in parts if hops for gpu in fixed_gpus_in(job, part, hops - 1)]
