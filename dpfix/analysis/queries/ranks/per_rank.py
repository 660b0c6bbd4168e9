"""What an expression is on the first rank and on the second, where the code proves it."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.graph.control import Precondition, guards_at
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob

RANKS = (0, 1)
RankValues = tuple[Any, ...]
"""A constant for each of `RANKS`, or `...` where it is unknown."""

_UNKNOWN: RankValues = (..., ...)
_MOST_DEFINITIONS = 12
_VARIABLES: dict[object, RankValues] = {
    **dict.fromkeys(["RANK", "LOCAL_RANK", "SLURM_PROCID", "SLURM_LOCALID"], ("0", "1")),
    **dict.fromkeys(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"], ("0", "1")),
    "WORLD_SIZE": ("2", "2"),
}
_ANSWERS: dict[str, RankValues] = {
    "torch.distributed.get_rank": RANKS,
    "torch.distributed.get_world_size": (2, 2),
    "torch.distributed.is_initialized": (True, True),
    "torch.distributed.is_available": (True, True),
    "torch.cuda.is_available": (True, True),
}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    "builtins.int": int,
    "builtins.str": str,
    "builtins.bool": bool,
    "torch.device": lambda kind, index=None: kind if index is None else f"{kind}:{index}",
}
_OPERATORS: dict[type, Callable[..., object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.Add: operator.add,
}


def per_rank(job: DdpJob, site: Site) -> RankValues:
    key = ("per rank", job, site.node, site.caller)
    return job.program.remember(key, lambda: _evaluate(job, site), _UNKNOWN)


def ranks_passing(job: DdpJob, guards: list[Precondition]) -> set[int]:
    """The ranks that may get past all of these."""
    outcomes = [(per_rank(job, test), wanted) for test, wanted in guards]
    return {r for r in RANKS if all(v[r] is ... or bool(v[r]) == wanted for v, wanted in outcomes)}


def rank_variable(job: DdpJob, site: Site) -> RankValues | None:
    """What `os.environ["RANK"]`, `os.getenv("WORLD_SIZE")` or the like gives."""
    node = site.node
    if (
        isinstance(node, ast.Subscript)
        and graph_of(job).library_name(site, node.value) == "os.environ"
    ):
        return _VARIABLES.get(syntax.literal(node.slice))
    if isinstance(node, ast.Call) and node.args and syntax.literal(node.args[0]) in _VARIABLES:
        if graph_of(job).library_name(site, node.func) in ("os.environ.get", "os.getenv"):
            return _VARIABLES[syntax.literal(node.args[0])]
    return None


def _evaluate(job: DdpJob, site: Site) -> RankValues:
    def of(node: ast.expr) -> RankValues:
        return per_rank(job, site.at(node))

    if variable := rank_variable(job, site):
        return variable
    match site.node:
        case ast.Constant(value):
            return (value, value)
        case ast.Tuple(members) | ast.List(members) | ast.Set(members):
            return _apply(lambda *values: values, *map(of, members))
        case ast.JoinedStr(parts):
            return _apply(lambda *values: "".join(map(str, values)), *map(of, parts))
        case ast.FormattedValue(value, format_spec=None):
            return of(value)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], of(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _apply(_OPERATORS[type(op)], of(left), of(right))
        case ast.BoolOp(op, values):
            columns = zip(*map(of, values), strict=True)
            return tuple(_logic(column, isinstance(op, ast.Or)) for column in columns)
        case ast.IfExp(test, body, orelse):
            passed, sides = of(test), (of(orelse), of(body))
            if ... in passed:
                return _join(list(sides))
            return tuple(sides[bool(passed[rank])][rank] for rank in RANKS)
        case ast.Call(function, arguments, keywords):
            name = graph_of(job).library_name(site, function)
            if name in _FUNCTIONS and not keywords:
                return _apply(_FUNCTIONS[name], *map(of, arguments))
            if name in _ANSWERS and not (arguments or keywords):
                return _ANSWERS[name]
            if (
                syntax.last_name(function) == "format"
                and isinstance(function, ast.Attribute)
                and not keywords
            ):
                return _apply(str.format, of(function.value), *map(of, arguments))
            return _defined(job, site)
        case ast.Name() | ast.Attribute():
            found = _defined(job, site)
            is_hinted = found == _UNKNOWN and hints.looks_like_rank(syntax.last_name(site.node))
            return RANKS if is_hinted else _gpu_option(job, site) or found
    return _UNKNOWN


def _gpu_option(job: DdpJob, site: Site) -> RankValues | None:
    """Return the GPU that `--device` has by default. All ranks get the same options."""
    node, found = site.node, graph_of(job).sources(site)
    if not isinstance(node, ast.Attribute) or found.edges:
        return None
    for at, flag in job.strings(f"--{node.attr}") if "device" in node.attr else ():
        if isinstance(flag.parent, ast.Call) and (
            default := syntax.keyword(flag.parent, "default")
        ):
            value = per_rank(job, at.at(default))
            return value if str(value[0]).startswith("cuda") else None
    return None


def _defined(job: DdpJob, site: Site) -> RankValues:
    found = graph_of(job).sources(site)
    if len(found.same) > _MOST_DEFINITIONS:
        return _UNKNOWN
    values = [RANKS] * found.is_launched + [_UNKNOWN] * found.is_open
    for value in found.same:
        if passing := ranks_passing(job, guards_at(value)):
            values.append(per_rank(job, value) if len(passing) == len(RANKS) else _UNKNOWN)
    return _join(values)


def _join(values: list[RankValues]) -> RankValues:
    """Merge the values of several paths.

    Beside a rank, a constant is for a run with one process. Beside a GPU, so is the CPU.
    """
    kept = [pair for pair in values if ... in pair or pair[0] != pair[1]]
    kept = kept or [pair for pair in values if pair[0] != "cpu"] or values
    return kept[0] if kept and all(pair == kept[0] for pair in kept) else _UNKNOWN


def _logic(values: tuple[object, ...], decides: bool) -> object:
    """Evaluate `or`, which a true operand decides, or `and`, which a false one does."""
    if any(value is not ... and bool(value) == decides for value in values):
        return decides
    return ... if ... in values else not decides


def _apply(function: Callable[..., object], *operands: RankValues) -> RankValues:
    def on(rank: int) -> object:
        given = [operand[rank] for operand in operands]
        try:
            return ... if ... in given else function(*given)
        except (TypeError, ValueError, OverflowError, LookupError, AttributeError):
            return ...

    return tuple(map(on, RANKS))
