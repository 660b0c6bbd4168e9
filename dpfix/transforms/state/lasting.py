"""Makes what forward updates or builds last longer than the replica."""

import ast

from dpfix.analysis.domain.strays import Write
from dpfix.analysis.domain.values import Module, Site, Tensor
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.modules.uses import attribute_uses, is_without_gradients
from dpfix.analysis.runs.starts import Summary
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Fix
from dpfix.transforms.edits import members, rewrite
from dpfix.transforms.state import buffers
from dpfix.transforms.target import Target

_MOVES = ("to", "cuda", "type_as")


def update_in_place(target: Target, summary: Summary, write: Write) -> Fix | None:
    """`self.mean = 0.9 * self.mean + ...` becomes `self.mean.copy_(...)`, on a buffer."""
    statement, cls = write.site.node, write.owner.cls
    attribute = target.program.attributes(cls).get(write.name) if cls else None
    if not (attribute and isinstance(statement, ast.Assign) and _is_a_blend(target, statement)):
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
    """`h * self.scale`, ahead of the update, keeps the old value for the gradient."""
    uses = write.site.function.mentions(write.name) if write.site.function else []
    return any(
        isinstance(getattr(use.parent, "op", None), ast.Mult | ast.Div | ast.MatMult)
        and use.statement.lineno < write.site.node.lineno
        and not is_without_gradients(use)
        for use in uses
    )


def update_in_hook(target: Target, store: Site, name: str) -> Fix | None:
    """For a buffer that a hook computes from the weights alone, as in a power iteration."""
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


def _is_a_blend(target: Target, statement: ast.Assign) -> bool:
    """A sum of the old value and a new one, through which no gradient flows."""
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
    source, stored = target.source, statement.targets[0]
    if len(statement.targets) > 1 or not isinstance(stored, ast.Attribute):
        return []
    start, end = source.span(stored)[1], source.span(statement)[1]
    opening = source.text[start : source.span(statement.value)[0]]
    if opening.strip(" =") == "":
        return [Edit(start, start + len(opening), ".copy_("), Edit(end, end, ")")]
    is_enclosed = opening.strip(" =\n") == "(" and source.span(statement.value)[1] < end
    return [Edit(start, start + opening.index("("), ".copy_")] if is_enclosed else []


def build_once(target: Target, summary: Summary, layer: Module) -> Fix | None:
    """Moves a layer whose arguments the constructor knows into the constructor."""
    site, program = layer.site, target.program
    assert site and site.function and isinstance(site.node, ast.Call)
    cls = site.function.owner
    constructor = cls.methods.get("__init__") if cls else None
    if not (cls and constructor and members.ends_plainly(constructor) and cls is summary.cls):
        return None
    use = syntax.mention_of(target.source, site.node)
    repeats = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.Lambda)
    if (
        any(isinstance(parent, repeats) for parent in use.parents)
        or site.function is not summary.entry
    ):
        return None
    if not _is_known_early(target, summary, site):
        return None
    while syntax.last_name(use.parent) in _MOVES and use.outward().call:
        use = use.outward().outward()
    stored = list(syntax.stores(use.parent))
    if not (use.call or [type(node) for node in stored] in ([ast.Name], [ast.Attribute])):
        return None
    wanted = syntax.last_name(stored[0] if stored else site.node.func).lower()
    is_own = bool(stored) and isinstance(stored[0], ast.Attribute)
    # Two layers of one class, each with no name of its own, would get the same attribute.
    if not wanted or (
        not stored and len(site.function.calls(syntax.last_name(site.node.func))) > 1
    ):
        return None
    if stored and sum(u.is_store for u in site.function.mentions(syntax.last_name(stored[0]))) > 1:
        return None
    if is_own:
        name = syntax.last_name(stored[0])
        if sum(u.is_store for _, u in attribute_uses(program, cls, name)) > 1:
            return None
        if not rewrite.stands_alone(target.source, use.statement):
            return None
        edits = members.replace_statements(site.function, {use.statement: []})
    elif name := members.free_name(program, cls, wanted, f"{wanted}_layer") or "":
        reads = [
            m.node
            for m in site.function.mentions(*map(syntax.last_name, stored))
            if not (m.is_store or m.receiver)
        ]
        if stored and not rewrite.stands_alone(target.source, use.statement):
            return None
        edits = members.replace_statements(site.function, {use.statement: []}) if stored else []
        for node in reads if stored else [use.node]:
            edits += rewrite.replace(target.source, node, f"self.{name}")
    else:
        return None
    edits += members.add_at_end(constructor, f"self.{name} = {target.source.segment(site.node)}")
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
