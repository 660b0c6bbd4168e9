"""CPU tensors that meet a weight or an argument in code that no forward reaches."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import Meeting, Origin, Place, Site, force, tensors_in
from dpfix.analysis.program import Program
from dpfix.analysis.project.scopes import Class, File, Function
from dpfix.analysis.queries.devices.anchors import is_sure_tensor
from dpfix.analysis.queries.modules.callers import constructing_scripts
from dpfix.analysis.queries.modules.uses import attribute_uses
from dpfix.analysis.queries.wrappers.wrapping import contents, wrapping
from dpfix.analysis.runs.outside import run_outside
from dpfix.analysis.runs.outside_starts import is_data_code, outside_starts
from dpfix.analysis.runs.parameters import MAX_CALLERS, supplied_arguments

Evidence = Literal["gpu", "module", "argument"]
"""What the other tensor is: shown to be on a `gpu`, or else part of a `module`'s computation, or
just an `argument`."""

_CALLER_LEVELS = 3


@dataclass(frozen=True, slots=True)
class OutsideMixing:
    origins: list[Origin]
    """Those of one creation, or of one read of an attribute."""
    runs: list[Facts]
    evidence: Evidence
    shown_at: Site | None = None


def mixings_outside_forward(program: Program, file: File) -> list[OutsideMixing]:
    return program.remember(("mixings", file), lambda: list(_find(program, file)), [])


def _find(program: Program, file: File) -> Iterator[OutsideMixing]:
    by_node: dict[ast.AST, list[tuple[Function, Facts, Origin]]] = defaultdict(list)
    for function in outside_starts(program, file):
        facts = run_outside(program, function)
        for origin in facts.origins:
            if origin.meetings and _is_own_cpu_tensor(program, origin, file):
                program.eventful_functions[file.path].add(function.qualified_name)
                by_node[origin.site.node].append((function, facts, origin))
    paths = program.forward_paths(file, even_uneventful=True) if by_node else []
    on_a_path = {function for path in paths for function in path.facts.entered}
    failing = {o.site.node for path in paths for o in path.facts.origins if o.meetings}
    for node, sightings in by_node.items():
        judged = [
            (verdict, facts, origin)
            for function, facts, origin in sightings
            if node not in failing and function not in on_a_path
            if (verdict := _judge(program, function, origin))
        ]
        if judged:
            verdicts = [verdict for verdict, _, _ in judged]
            strongest = min(verdicts, key=lambda verdict: get_args(Evidence).index(verdict[0]))
            yield OutsideMixing(
                [o for _, _, o in judged], [facts for _, facts, _ in judged], *strongest
            )


def _is_own_cpu_tensor(program: Program, origin: Origin, file: File) -> bool:
    if origin.place is not Place.CPU or origin.site.file is not file:
        return False
    if origin.attribute is None or origin.attribute.owner is None:
        return origin.kind in ("factory", "created")
    # Other code, such as an overridden `to`, may move the attribute.
    seen = {step.site.node for step in origin.attribute.assignments if not step.late}
    uses = attribute_uses(program, origin.attribute.owner, origin.attribute.name)
    return not any(use.is_store and use.statement not in seen for _, use in uses)


def _judge(
    program: Program, function: Function, origin: Origin
) -> tuple[Evidence, Site | None] | None:
    """What shows that a stray of this function's own run is a fault. None for CPU code."""
    cls = function.owner if function.name != "__init__" else None
    if cls and program.lineage(cls).is_module and function.is_method:
        moves = list(_moves_before_calls(program, function, cls))
        meets_weights = any(map(_meets_a_placed_tensor, origin.meetings))
        if meets_weights and moves:
            return ("gpu", move) if (move := next(filter(None, moves), None)) else None
        return ("module", None) if meets_weights or _meets_a_tensor(origin) else None
    if site := _shown_on_a_gpu(program, function, origin.site.node):
        return "gpu", site
    is_quiet = not _meets_a_tensor(origin) or _serves_the_cpu(program, function)
    return None if is_quiet else ("argument", None)


def _meets_a_placed_tensor(meeting: Meeting) -> bool:
    return meeting.with_weights or any(
        tensor.place is Place.MODEL and is_sure_tensor(tensor, meeting.operation)
        for _, tensor in meeting.partners
    )


def _meets_a_tensor(origin: Origin) -> bool:
    return any(
        is_sure_tensor(tensor, meeting.operation)
        and tensor.roots
        and all(root.from_caller and not root.stays_behind for root in tensor.roots)
        for meeting in origin.meetings
        for _, tensor in meeting.partners
    )


def _moves_before_calls(program: Program, method: Function, cls: Class) -> Iterator[Site | None]:
    """For each script that calls a method: where it has sent the module to a GPU by then."""
    for facts in (*wrapping(program, cls.file).scripts, *constructing_scripts(program, cls)):
        if method in facts.entered:
            inside = (
                e.site for es in facts.events.values() for e in es if e.site.function is method
            )
            last = max((site.order for site in inside), default=[])
            moves = [
                move
                for move in facts.of(Happening.MOVE_MODULE)
                if move.site.order < last
                and any(getattr(m, "cls", None) is cls for m in contents(program, move.receiver))
            ]
            is_on_a_gpu = moves and getattr(moves[-1].result, "place", Place.CPU) is not Place.CPU
            yield moves[-1].site if is_on_a_gpu else None


def _shown_on_a_gpu(program: Program, function: Function, made: ast.AST) -> Site | None:
    """Where, in a run of the function or of its callers, the stray meets what was sent to a GPU."""
    runs = program.remember(("caller runs", function), lambda: list(_runs_from(program, function)))
    for facts in runs:
        # A module that the code builds and never moves has its weights on the CPU.
        has_a_gpu = facts.moves or function.name == "__init__"
        origins = (origin for origin in facts.origins if origin.site.node is made and has_a_gpu)
        for meeting in (meeting for origin in origins for meeting in origin.meetings):
            if _meets_a_placed_tensor(meeting):
                return next(meeting.operation.callers(), meeting.operation)
    return None


def _runs_from(program: Program, function: Function) -> Iterator[Facts]:
    """The runs of a function, of its callers, and so on outwards."""
    starts: list[Function | File] = [function]
    on_the_way: frozenset[Function] = frozenset()
    for _ in range(_CALLER_LEVELS + 1):
        yield from (run_outside(program, start, on_the_way) for start in starts)
        functions = [start for start in starts if isinstance(start, Function)]
        on_the_way = on_the_way.union(functions)
        starts = []
        for caller in (c for callee in functions for c in _callers(program, callee)):
            if caller not in on_the_way and caller not in starts:
                starts.append(caller)
            if len(starts) == MAX_CALLERS:
                break


def _callers(program: Program, function: Function) -> Iterator[Function | File]:
    owner = function.owner
    name = owner.name if owner and function.name in ("__init__", "__call__") else function.name
    for file, use in program.references(function.file, name):
        if use.call:
            yield file.enclosing(use.parents) or file


def _serves_the_cpu(program: Program, function: Function) -> bool:
    """Whether it is a transform, or a part of a data pipeline, or is only given CPU tensors."""
    if function.owner and program.lineage(function.owner).declares("__call__"):
        return True
    for file, use in program.references(function.file, function.name):
        user = file.enclosing(use.parents)
        if getattr(use.parent, "arg", "") == "collate_fn" or (user and is_data_code(program, user)):
            return True
    supplied = supplied_arguments(program, function).values()
    given = [tensor for value in supplied for tensor in tensors_in(force(value))]
    return bool(given) and all(tensor.place is Place.CPU for tensor in given)
