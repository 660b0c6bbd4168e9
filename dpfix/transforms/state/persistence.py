"""Makes what forward updates or builds last longer than the replica."""

import ast

from dpfix.analysis.domain.facts import Summary, Write
from dpfix.analysis.domain.values import Module, Site, Tensor
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.uses import is_without_gradients
from dpfix.source.edits import Edit
from dpfix.transforms.devices import buffers
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.target import Target

_MOVES = ("to", "cuda", "type_as")
_REPEATS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.Lambda)


def update_in_place(target: Target, summary: Summary, write: Write) -> Fix | None:
    """Turn `self.mean = 0.9 * self.mean + ...` into `self.mean.copy_(...)`, on a buffer."""
    statement, cls = write.site.node, write.owner.cls
    attribute = target.program.attributes(cls).get(write.name) if cls else None
    if not (attribute and isinstance(statement, ast.Assign) and _is_running_sum(target, statement)):
        return None
    if _is_needed_by_backward(write):
        return None
    steps = [(target.file, _copy_into(target, statement))]
    values = [step.value for step in attribute.assignments]
    if not all(type(v) is Tensor and not v.otherwise and v.tag in ("", "buffer") for v in values):
        return None
    # A placeholder such as `torch.zeros(1)` gets its shape by broadcasting, which `copy_` refuses.
    if any(type(v) is Tensor and (v.rank == 0 or v.rows == 1) for v in values):
        if getattr(write.value, "rank", None) != 0 and not _reduces_fully(statement):
            return None
    if not attribute.registered:
        reads = [origin for origin in summary.facts.origins if origin.attribute is attribute]
        is_simple = all(
            step.initialised
            and not step.late
            and isinstance(step.site.node, ast.Assign)
            and [type(t) for t in step.site.node.targets] == [ast.Attribute]
            for step in attribute.assignments
        )
        if not (reads and is_simple and target.options.supports(1, 6)):
            return None
        steps += [(step.site.file, edits) for step, edits in buffers.edits(reads)]
    note = (
        "Update it in place, as a buffer. Like batch norm's statistics, it then follows the "
        "first GPU's share of each batch. That raises if backward needs its old value."
    )
    return target.fix("unsafe", note, steps) if steps[0][1] else None


def _is_needed_by_backward(write: Write) -> bool:
    """Whether a product such as `h * self.scale` keeps the old value for the gradient."""
    uses = write.site.function.mentions(write.name) if write.site.function else []
    return any(
        isinstance(getattr(use.parent, "op", None), ast.Mult | ast.Div | ast.MatMult)
        and use.statement.lineno < write.site.node.lineno
        and not is_without_gradients(use)
        for use in uses
    )


def update_in_hook(target: Target, store: Site, name: str) -> Fix | None:
    """Update in place a buffer that a hook computes from the weights, as in a power iteration."""
    statement, hook = store.node, store.function
    if not (hook and isinstance(statement, ast.Assign)):
        return None
    registrations = target.program.calls(target.file, "register_buffer")
    is_a_buffer = any(
        syntax.literal(syntax.argument(c, 0, "name")) == name for _, c in registrations
    )
    data = [parameter.arg for parameter in hook.positional[hook.is_method + 1 :]]
    value = statement.value
    made = hook.mentions(value.id) if isinstance(value, ast.Name) else []
    sources = [use for use in made if use.is_store and not use.receiver]
    is_cut = all(map(is_without_gradients, sources or [syntax.mention_of(target.source, value)]))
    if not (is_a_buffer and is_cut) or hook.mentions(*data):
        return None
    edits = _copy_into(target, statement)
    note = "Update the buffer in place. That raises if a pending backward pass needs its old value."
    return Fix("unsafe", note, tuple(edits)) if edits else None


def _reduces_fully(statement: ast.Assign) -> bool:
    reductions = syntax.calls_in(statement, *torch_api.REDUCTIONS, *torch_api.EXTREMES)
    return any(not (call.args or call.keywords) for call in reductions)


def _is_running_sum(target: Target, statement: ast.Assign) -> bool:
    """Whether it assigns a sum of the old value and a new one, through which no gradient flows."""
    value, stored = statement.value, statement.targets[0]
    is_cut = not syntax.identifiers(value).isdisjoint(("detach", "data", "item"))
    function = target.file.enclosing(syntax.parents_of(target.source, statement))
    for name in (node.id for node in ast.walk(value) if isinstance(node, ast.Name)):
        sources = (
            use.statement for use in (function.mentions(name) if function else ()) if use.is_store
        )
        is_cut |= any(not syntax.identifiers(s).isdisjoint(("detach", "data")) for s in sources)
    return (
        isinstance(value, ast.BinOp)
        and isinstance(value.op, ast.Add | ast.Sub)
        and any(syntax.same_code(node, stored) for node in ast.walk(value))
        and (is_cut or is_without_gradients(syntax.mention_of(target.source, value)))
    )


def _copy_into(target: Target, statement: ast.Assign) -> list[Edit]:
    """Turn `a.b = value` into `a.b.copy_(value)`. Other assignments get no edits."""
    source, stored = target.source, statement.targets[0]
    if len(statement.targets) > 1 or not isinstance(stored, ast.Attribute):
        return []
    return rewrite.assignment_to_call(source, statement, f"{source.segment(stored)}.copy_(")


def build_once(target: Target, summary: Summary, layer: Module) -> Fix | None:
    """Move a layer that forward builds into the constructor, if that knows its arguments."""
    site, forward, cls, source = layer.site, summary.entry, summary.cls, target.source
    assert site and isinstance(site.node, ast.Call)
    constructor = cls.methods.get("__init__")
    if site.function is not forward or forward.owner is not cls or constructor is None:
        return None
    use = syntax.mention_of(source, site.node)
    if any(isinstance(parent, _REPEATS) for parent in use.parents):
        return None
    if not (members.ends_plainly(constructor) and _is_known_early(target, summary, site)):
        return None
    while syntax.last_name(use.parent) in _MOVES and use.outward().call:
        use = use.outward().outward()
    match use.parent:
        case ast.Call(called) if called is use.node:
            # Two layers of one class, each with no name of its own, would get the same attribute.
            wanted, reads, edits = syntax.last_name(site.node.func), [use.node], []
            is_unique = len(forward.calls(wanted)) == 1
        case ast.Assign([ast.Name(wanted)]) if rewrite.stands_alone(source, use.statement):
            reads = [m.node for m in forward.mentions(wanted) if not (m.is_store or m.receiver)]
            edits = members.replace_statements(forward, {use.statement: []})
            is_unique = sum(m.is_store for m in forward.mentions(wanted)) == 1
        case _:
            return None
    name = members.free_name(target.program, cls, wanted.lower(), f"{wanted.lower()}_layer")
    if not (is_unique and name):
        return None
    for node in reads:
        edits += rewrite.replace(source, node, f"self.{name}")
    edits += members.add_at_end(constructor, f"self.{name} = {source.segment(site.node)}")
    note = f"Build it once, so that it is trained. Checkpoints gain the keys `{name}.*`."
    return Fix("unsafe", note, tuple(edits))


def _is_known_early(target: Target, summary: Summary, site: Site) -> bool:
    """Whether an expression uses only globals, and attributes that the constructor sets."""
    assert site.function
    attributes = target.program.attributes(summary.cls)
    written = {write.name for write in summary.facts.writes}
    for node in ast.walk(site.node):
        if isinstance(node, ast.Name) and node.id in site.function.local_names - {"self"}:
            return False
        if isinstance(node, ast.Attribute) and syntax.is_self(node.value):
            known = attributes.get(node.attr)
            if known is None or node.attr in written or not known.assigned_on.covers(()):
                return False
    return True
