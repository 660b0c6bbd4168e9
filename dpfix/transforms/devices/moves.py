"""Sends a stray tensor to the replica's device where it enters the forward path."""

import ast
from collections import defaultdict

from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import Meeting, Origin, Site, Tensor, force, tensors_in
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.devices.anchors import Context, context_of, is_sure_tensor
from dpfix.analysis.queries.modules.uses import is_shared_helper, may_be_reassigned
from dpfix.transforms.devices import anchoring, legacy_types
from dpfix.transforms.devices.anchoring import Anchor
from dpfix.transforms.devices.operands import Movable, can_move, move_operands, operand_guard
from dpfix.transforms.devices.plan import Plan
from dpfix.transforms.edits import rewrite

_KEEP_THE_DEVICE = (torch_api.CASTS | torch_api.RESHAPES) - torch_api.SHARED_WITH_NUMPY


def _anchor(
    program: Program, contexts: list[Context], weights_first: bool = False
) -> Anchor | None:
    return anchoring.proved(program, contexts, any_argument=True, weights_first=weights_first)


def at_creation(program: Program, origins: list[Origin], runs: list[Facts]) -> Plan | None:
    """Create the tensor on the right device, or move it at once. `origins` are one node's."""
    first = origins[0]
    function, source = first.site.function, first.site.file.source
    if any(o.host_uses or o.kind == "sent" or o.end is not first.end for o in origins):
        return None
    if first.end is None or function is None:
        return None
    is_shared = is_shared_helper(program, function, (origin.site for origin in origins))
    if is_shared and not function.is_method and any(origin.exits for origin in origins):
        return None
    contexts = [context_of(origin.site, origin.meetings) for origin in origins]
    anchor = _anchor(program, contexts, is_shared)
    if anchor is None:
        anchor = anchoring.presumed(program, contexts)
        if anchor is None or anchor.risk:
            return None
    node, device = first.site.node, anchor.device
    if all(o.kind == "factory" for o in origins) and isinstance(node, ast.Call):
        if syntax.keyword(node, "device") is None:
            edits = rewrite.add_argument(source, node, f"device={device}")
            return Plan(f"Create it on `{device}`.").add(first.site, edits, anchor)
    if retyped := legacy_types.on_device(runs, first.site, device):
        return Plan("Change only its type.").add(first.site, retyped, anchor)
    edits = rewrite.append(source, first.end, f".to({device})")
    return Plan(f"Move it to `{device}`.").add(first.site, edits, anchor)


def at_reads(program: Program, reads: list[Origin]) -> Plan | None:
    """Move an attribute wherever forward reads it for an operation that fails."""
    by_node: dict[ast.AST, list[Origin]] = defaultdict(list)
    for read in reads:
        by_node[read.site.node].append(read)
    needed = [group for group in by_node.values() if any(r.meetings or r.peers for r in group)]
    operands = []
    for group in needed:
        attribute, site = group[0].attribute, group[0].site
        if attribute is None or any(r.writes or r.host_uses or r.end is None for r in group):
            return None
        contexts = [context_of(read.site, read.meetings) for read in group]
        anchor = _anchor(program, contexts) or anchoring.presumed(program, contexts)
        if anchor is None:
            return None
        stored = force(attribute.value)
        guard = operand_guard([(stored, site)], _may_be_replaced(program, group))
        operands.append(Movable(site, [stored], anchor, guard))
    return move_operands("Move it where forward reads it.", operands)


def at_exits(program: Program, origins: list[Origin]) -> Plan | None:
    """Move a helper's result in its caller."""
    calls: dict[ast.AST, list[Context]] = defaultdict(list)
    for origin in origins:
        if not origin.meetings:
            continue
        for site, value in origin.exits:
            context = context_of(site, origin.meetings)
            if is_sure_tensor(value, site) and _anchor(program, [context]):
                assert isinstance(value, Tensor)
                together = all(peer in value.origins for o in value.origins for peer in o.peers)
                if together and not any(o.host_uses for o in value.origins):
                    calls[site.node].append(context)
                    break
        else:
            return None
    plan = Plan("Move the helper's result.")
    for node, contexts in calls.items():
        assert isinstance(node, ast.Call)
        anchor, site = _anchor(program, contexts), contexts[0].site
        if anchor is None:
            return None
        plan.add(site, rewrite.append(site.file.source, node, f".to({anchor.device})"), anchor)
    return plan


def at_uses(program: Program, origins: list[Origin], *, partly: bool = False) -> Plan | None:
    """Move the operand of each failing operation. Where the code worked, that changes nothing.

    With `partly`, an operation that cannot be mended is left for a later finding.
    """
    by_node: dict[ast.AST, list[Meeting]] = defaultdict(list)
    returning = {m.operation.function for o in origins for m in o.meetings if m.kind == "returned"}
    for origin in origins:
        # What a child returns is moved there, for all of its parents.
        has_left = any(
            s.function in returning and s.caller for s in (origin.site, *origin.site.callers())
        )
        for meeting in () if has_left else origin.meetings:
            if place := _place_to_move(program, origin, meeting):
                by_node[place.operand.node].append(place)
            elif not partly:
                return None
    is_doubtful = _may_be_replaced(program, origins)
    found = [_operand(program, meetings, is_doubtful) for meetings in by_node.values()]
    operands = [operand for operand in found if operand]
    if not operands or (len(operands) < len(found) and not partly):
        return None
    may_stay = any(origin.host_uses for origin in origins)
    plan = move_operands("Move it where it is used.", operands, keeps_the_original=may_stay)
    # Baselines know a stray by the call at which it could be moved, if only unsafely.
    entries = (m.entry for o in origins if _may_move_on_entry(o) for m in o.meetings if m.entry)
    for entry in entries:
        if plan and entry.operand.file not in plan.files and _operand(program, [entry]):
            plan.handed_over_at = entry.operand
    return plan


def _may_move_on_entry(origin: Origin) -> bool:
    return not (origin.peers or origin.writes or origin.host_uses)


def _may_be_replaced(program: Program, origins: list[Origin]) -> bool:
    attributes = dict.fromkeys(origin.attribute for origin in origins)
    return any(attribute and may_be_reassigned(program, attribute) for attribute in attributes)


def _place_to_move(program: Program, origin: Origin, meeting: Meeting) -> Meeting | None:
    """Pick the operation itself, or the call that hands its operand to a helper."""
    if meeting.kind == "written":
        return meeting if _can_swap(origin, meeting) else None
    entry = meeting.entry
    if entry and _may_move_on_entry(origin):
        operand = _operand(program, [entry])
        if operand and not operand.anchor.risk:
            return entry
    is_arithmetic = isinstance(meeting.operation.node, ast.BinOp)
    # Another caller may pass a number here.
    return None if entry and is_arithmetic and _is_parameter(meeting.operand) else meeting


def _can_swap(origin: Origin, meeting: Meeting) -> bool:
    """Whether a tensor that is about to be changed in place can be replaced by a moved copy."""
    node, names = meeting.operand.node, meeting.operand.names
    holders = [
        name for name, value in names.items() if any(origin in t.origins for t in tensors_in(value))
    ]
    if origin.kind == "held" or meeting.entry:
        return False
    if isinstance(node, ast.Name):
        return holders == [node.id]
    return any(inner is origin.site.node for inner in ast.walk(node))


def _is_parameter(site: Site) -> bool:
    """Whether an expression is computed from its function's parameters alone."""
    names = {n.id for n in ast.walk(site.node) if isinstance(n, ast.Name)} - {"self", "torch"}
    return bool(site.function and names and names <= site.function.parameter_set)


def _operand(
    program: Program, meetings: list[Meeting], is_doubtful: bool = False
) -> Movable | None:
    """Choose the anchor and the guard for one operand. Return None if it cannot be moved."""
    site, kinds = meetings[0].operand, {meeting.kind for meeting in meetings}
    contexts = [context_of(m.operand, [m]) for m in meetings]
    partner, proved = _partner(meetings), anchoring.proved(program, contexts)
    anchors = (
        proved if proved and not proved.is_a_weight else None,
        partner if partner and partner.device.count(".") == 1 else None,
        _anchor(program, contexts),
        partner,
        anchoring.presumed(program, contexts),
    )
    anchor = min(filter(None, anchors), key=lambda anchor: bool(anchor.risk), default=None)
    if anchor is None:
        return None
    values = [(meeting.value, meeting.operand) for meeting in meetings]
    # A call or a subscript would already have failed on anything but a tensor.
    guard = operand_guard(
        values, is_doubtful and not isinstance(site.node, ast.Call | ast.Subscript)
    )
    if kinds == {"tensor"} or (guard == "none" and "optional" not in kinds):
        guard = ""
    operand = Movable(site, [value for value, _ in values], anchor, guard, "written" in kinds)
    return operand if can_move(operand) else None


def _partner(meetings: list[Meeting]) -> Anchor | None:
    """Anchor on another tensor in the same operation."""
    site, found = meetings[0].operand, []
    takes_only_tensors = all(meeting.kind == "tensor" for meeting in meetings)
    for node, _ in meetings[0].partners:
        partners = [(t, m.operand) for m in meetings for n, t in m.partners if n is node]
        if len(partners) != len(meetings):
            continue
        is_named = isinstance(node, ast.Name) and all(
            at.names.get(node.id) is tensor for tensor, at in partners
        )
        is_operand = _is_one_operand(meetings[0].operation.node, node, takes_only_tensors)
        if not syntax.is_pure(node):
            if receiver := _receiver_on_same_device(node, site):
                found.append(Anchor(f"{receiver}.device"))
        elif is_named or is_operand:
            code = site.file.source.segment(node)
            is_sure = (takes_only_tensors and is_operand) or all(
                is_sure_tensor(tensor, at) for tensor, at in partners
            )
            found.append(Anchor(f"{code}.device") if is_sure else anchoring.unproved(code))
    return min(found, key=lambda anchor: (bool(anchor.risk), len(anchor.device)), default=None)


def _receiver_on_same_device(node: ast.expr, site: Site) -> str | None:
    """Return `lengths` for `lengths.float().unsqueeze(1)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in _KEEP_THE_DEVICE:
            return None
        node = node.func.value
    # A local, so that `torch.unsqueeze(x, 1)` is not taken for a method.
    is_tensor = isinstance(node, ast.Name) and type(site.names.get(node.id)) is Tensor
    return ast.unparse(node) if is_tensor else None


def _is_one_operand(operation: ast.AST, node: ast.expr, takes_only_tensors: bool) -> bool:
    """Whether an expression is the tensor itself, and not a container that holds it."""
    if not isinstance(operation, ast.Call):
        return isinstance(operation, ast.BinOp | ast.Compare)
    first = operation.args[0] if operation.args else None
    is_first = node is first and takes_only_tensors and len(operation.args) > 1
    return is_first or node in (*getattr(first, "elts", ()), getattr(operation.func, "value", None))
