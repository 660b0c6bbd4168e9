"""The places where a stray tensor can be sent to the replica's device."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field

from dpfix.analysis import (
    Context,
    Items,
    Meeting,
    Origin,
    Place,
    Program,
    Site,
    Tensor,
    Value,
    anchor_for,
    context_of,
    is_shared_helper,
    is_sure_tensor,
    may_be_reassigned,
    syntax,
    tensors_in,
    torch_api,
)
from dpfix.source.edits import Edit
from dpfix.transforms.fixes import distributions, rewrite, spelling

_KEEP_THE_DEVICE = (torch_api.CASTS | torch_api.RESHAPES) - torch_api.SHARED_WITH_NUMPY


@dataclass(slots=True)
class Plan:
    """Edits, each with the place that it changes, and what to tell the user about them."""

    note: str
    steps: list[tuple[Site, list[Edit]]] = field(default_factory=list)
    is_atomic: bool = False
    """Each step needs the others. Otherwise each file's share is harmless alone."""


def _device(program: Program, contexts: list[Context], weights_first: bool = False) -> str | None:
    anchor = anchor_for(program, contexts, any_argument=True, weights_first=weights_first)
    return f"{anchor}.device" if anchor else None


def _presumed_device(contexts: list[Context]) -> str | None:
    """The device of an argument that may be a tensor. For anything else the move is a no-op."""
    site = contexts[0].site
    for parameter in site.function.parameters if site.function else ():
        if all(_may_guide(context, context.site.names.get(parameter.arg)) for context in contexts):
            return f"getattr({parameter.arg}, {spelling.string(site, 'device')}, None)"
    return None


def _may_guide(context: Context, value: Value | None) -> bool:
    if type(value) is not Tensor or value.subject is None or value.origins:
        return False
    if context.bound_to:
        return value.subject in context.bound_to and not value.subject.iterated
    subject = value.subject
    is_other = subject.has_parts or subject.has_methods or subject.is_number or subject.fields
    is_the_input = subject.position == 0 and not (is_other or context.partners)
    return (subject.array_like or is_the_input) and not subject.stays_behind


def at_creation(program: Program, origins: list[Origin]) -> Plan | None:
    """Creates the tensor on the right device, or moves it at once. `origins` are one node's."""
    first = origins[0]
    function, source = first.site.function, first.site.file.source
    if any(o.host_uses or o.kind == "sent" or o.end is not first.end for o in origins):
        return None
    if first.end is None or function is None:
        return None
    is_shared = is_shared_helper(program, function, (origin.site for origin in origins))
    if is_shared and not function.is_method and any(origin.exits for origin in origins):
        return None
    device = _device(program, [context_of(o.site, o.meetings) for o in origins], is_shared)
    if device is None:
        return None
    node = first.site.node
    if all(o.kind == "factory" for o in origins) and isinstance(node, ast.Call):
        if syntax.keyword(node, "device") is None:
            edits = rewrite.add_argument(source, node, f"device={device}")
            return Plan(f"Create it on `{device}`.", [(first.site, edits)])
    edits = rewrite.append(source, first.end, f".to({device})")
    return Plan(f"Move it to `{device}`.", [(first.site, edits)])


def at_reads(program: Program, reads: list[Origin]) -> Plan | None:
    """Moves an attribute wherever forward reads it for an operation that fails."""
    by_node: dict[ast.AST, list[Origin]] = defaultdict(list)
    for read in reads:
        by_node[read.site.node].append(read)
    plan = Plan("Move it where forward reads it.")
    for group in by_node.values():
        if any(read.meetings or read.peers for read in group):
            attribute = group[0].attribute
            if attribute is None or any(
                read.writes or read.host_uses or read.end is None for read in group
            ):
                return None
            device = _device(program, [context_of(read.site, read.meetings) for read in group])
            edits = device and _move(
                group[0].site,
                [(attribute.value, group[0].site)],
                device,
                required=False,
                doubtful=_is_doubtful(program, group),
            )
            if not edits:
                return None
            plan.steps.append((group[0].site, edits))
    return plan


def at_exits(program: Program, origins: list[Origin]) -> Plan | None:
    """Moves a helper's result in its caller."""
    calls: dict[ast.AST, list[Context]] = defaultdict(list)
    for origin in origins:
        if not origin.meetings:
            continue
        for site, value in origin.exits:
            context = context_of(site, origin.meetings)
            if is_sure_tensor(value, site) and _device(program, [context]):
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
        device, site = _device(program, contexts), contexts[0].site
        if device is None:
            return None
        plan.steps.append((site, rewrite.append(site.file.source, node, f".to({device})")))
    return plan


def at_uses(program: Program, origins: list[Origin], *, partly: bool = False) -> Plan | None:
    """Moves the operand of each failing operation. Where the code worked, that changes nothing.

    With `partly`, an operation that cannot be mended is left for a later finding.
    """
    operands: dict[ast.AST, list[Meeting]] = defaultdict(list)
    returning = {m.operation.function for o in origins for m in o.meetings if m.kind == "returned"}
    for origin in origins:
        # What a child returns is moved there, for all of its parents.
        has_left = any(
            s.function in returning and s.caller for s in (origin.site, *origin.site.callers())
        )
        for meeting in () if has_left else origin.meetings:
            if place := _place_to_move(program, origin, meeting):
                operands[place.operand.node].append(place)
            elif not partly:
                return None
    doubtful = _is_doubtful(program, origins)
    plan = Plan("Move it where it is used.")
    for meetings in operands.values():
        if edits := _plan_use(program, meetings, doubtful):
            plan.steps.append((meetings[0].operand, edits))
        elif not partly:
            return None
    return plan if plan.steps else None


def _is_doubtful(program: Program, origins: list[Origin]) -> bool:
    attributes = dict.fromkeys(origin.attribute for origin in origins)
    return any(attribute and may_be_reassigned(program, attribute) for attribute in attributes)


def _place_to_move(program: Program, origin: Origin, meeting: Meeting) -> Meeting | None:
    """The operation itself, or the call that hands its operand to a helper."""
    if meeting.kind == "written":
        return meeting if _can_swap(origin, meeting) else None
    entry = meeting.entry
    if entry and not (origin.peers or origin.writes or origin.host_uses):
        if _plan_use(program, [entry]):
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


def _rebind_before(site: Site, device: str) -> list[Edit] | None:
    """`total = total.to(device)` on a line of its own, ahead of the statement that changes it."""
    source, name = site.file.source, site.file.source.segment(site.node)
    parents = syntax.parents_of(source, site.node)
    statement = syntax.statement_among(parents)
    inner = parents[parents.index(statement) :]
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign | ast.Return)
    if not is_simple or not rewrite.stands_alone(source, statement):
        return None
    if any(
        isinstance(node, ast.ListComp | ast.GeneratorExp | ast.Lambda | ast.IfExp) for node in inner
    ):
        return None
    return rewrite.insert_before(source, statement, f"{name} = {name}.to({device})")


def _is_parameter(site: Site) -> bool:
    names = {node.id for node in ast.walk(site.node) if isinstance(node, ast.Name)} - {
        "self",
        "torch",
    }
    return bool(site.function and names and names <= {p.arg for p in site.function.parameters})


def _plan_use(
    program: Program, meetings: list[Meeting], doubtful: bool = False
) -> list[Edit] | None:
    site = meetings[0].operand
    contexts = [context_of(m.operand, [m]) for m in meetings]
    device = (
        _partner_device(meetings, sure=True)
        or _device(program, contexts)
        or _partner_device(meetings, sure=False)
        or _presumed_device(contexts)
    )
    if device is None:
        return None
    if isinstance(site.node, ast.Name) and any(meeting.kind == "written" for meeting in meetings):
        sure = all(is_sure_tensor(meeting.value, meeting.operand) for meeting in meetings)
        return _rebind_before(site, device) if sure else None
    if type(first := meetings[0].value) is Tensor and first.tag == "distribution":
        return None if doubtful else distributions.rebuilt(site, first, device)
    required = all(meeting.kind != "optional" for meeting in meetings)
    values = [(meeting.value, meeting.operand) for meeting in meetings]
    # A call or a subscript would already have failed on anything but a tensor.
    doubtful = doubtful and not isinstance(site.node, ast.Call | ast.Subscript)
    return _move(site, values, device, required=required, doubtful=doubtful)


def _partner_device(meetings: list[Meeting], *, sure: bool) -> str | None:
    """The device of a tensor in the same operation. Without `sure`, it may be no tensor."""
    file = meetings[0].operand.file
    for node, _ in meetings[0].partners:
        partners = [(t, m.operand) for m in meetings for n, t in m.partners if n is node]
        if len(partners) != len(meetings):
            continue
        if not syntax.is_pure(node):
            if not sure and (receiver := _receiver_on_same_device(node, meetings[0].operand)):
                return f"{file.source.segment(receiver)}.device"
            continue
        is_named = isinstance(node, ast.Name) and all(
            site.names.get(node.id) is t for t, site in partners
        )
        if sure and is_named and all(is_sure_tensor(t, site) for t, site in partners):
            return f"{file.source.segment(node)}.device"
        if not sure and (is_named or _is_one_operand(meetings[0].operation.node, node)):
            if all(
                is_sure_tensor(t, site) and t.place is not Place.UNKNOWN for t, site in partners
            ):
                return f"{file.source.segment(node)}.device"
            name = spelling.string(meetings[0].operand, "device")
            return f"getattr({file.source.segment(node)}, {name}, None)"
    return None


def _receiver_on_same_device(node: ast.expr, site: Site) -> ast.expr | None:
    """`lengths` in `lengths.float().unsqueeze(1)`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in _KEEP_THE_DEVICE:
            return None
        node = node.func.value
    # A local, so that `torch.unsqueeze(x, 1)` is not taken for a method.
    is_tensor = isinstance(node, ast.Name) and type(site.names.get(node.id)) is Tensor
    return node if is_tensor else None


def _is_one_operand(operation: ast.AST, node: ast.expr) -> bool:
    """Whether an expression is the tensor itself, and not a container that holds it."""
    if isinstance(operation, ast.Call):
        joined = getattr(operation.args[0], "elts", ()) if operation.args else ()
        return node in joined or node is getattr(operation.func, "value", None)
    return isinstance(operation, ast.BinOp | ast.Compare)


def _move(
    site: Site, values: list[tuple[Value, Site]], device: str, *, required: bool, doubtful: bool
) -> list[Edit] | None:
    node, source = site.node, site.file.source
    if not isinstance(node, ast.expr) or isinstance(node, ast.Starred):
        return None
    if all(type(value) is Items for value, _ in values):
        return _move_each(site, node, values, device)
    tensors = [
        (value, at) for value, at in values if type(value) is Tensor and value.tag != "distribution"
    ]
    if len(tensors) < len(values):
        return None
    kinds = {
        t.otherwise if not t.subject or t.subject.is_tensor(at.branch) else "other"
        for t, at in tensors
    }
    kinds.update(["other"] if doubtful else [])
    if kinds <= ({"", "none"} if required else {""}):
        return rewrite.append(source, node, f".to({device})")
    if not syntax.is_pure(node):
        return None
    text = source.segment(node)
    if "other" not in kinds:
        return rewrite.surround(source, node, f"(None if {text} is None else ", f".to({device}))")
    is_tensor, imports = spelling.spell(site, "torch.is_tensor")
    return imports + rewrite.surround(
        source, node, "(", f".to({device}) if {is_tensor}({text}) else {text})"
    )


def _move_each(
    site: Site, node: ast.expr, values: list[tuple[Value, Site]], device: str
) -> list[Edit] | None:
    """A flat tuple or list of tensors, such as an LSTM's state."""
    containers = [(value, at) for value, at in values if type(value) is Items]
    kinds = {items.kind for items, _ in containers}
    sure = all(is_sure_tensor(member, at) for items, at in containers for member in items.members)
    if (
        not sure
        or kinds not in ({"tuple"}, {"list"})
        or not isinstance(node, ast.Name | ast.Attribute | ast.Call)
    ):
        return None
    taken = syntax.identifiers(ast.parse(device))
    name = next(name for name in ("t", "part", "part_") if name not in taken)
    opening, closing = ("tuple(", ")") if kinds == {"tuple"} else ("[", "]")
    return rewrite.surround(
        site.file.source, node, f"{opening}{name}.to({device}) for {name} in ", closing
    )
