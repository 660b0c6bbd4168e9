"""The parameters of a DistributedDataParallel that a training step gives no gradient."""

import ast

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import (
    Attribute,
    Distributed,
    Module,
    Site,
    Tensor,
    Value,
    options,
)
from dpfix.analysis.graph.control import guards_at, local_parents, loops_around
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class, Function
from dpfix.analysis.queries.modules.uses import is_without_gradients
from dpfix.analysis.queries.ranks.dead_ends import is_a_dead_end
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.loops import distributed_training

_REFLECTION = ("getattr", "children", "named_children", "modules", "named_modules", "_modules")
_ALWAYS_WEIGHTED = (
    "Linear",
    "Bilinear",
    "Conv",
    "LSTM",
    "GRU",
    "RNN",
    "MultiheadAttention",
    "Transformer",
)
_NORMS = ("BatchNorm", "LayerNorm", "GroupNorm")


def unused_weights(job: DdpJob, wrap: Distributed) -> list[tuple[str, Site]]:
    """The layers and Parameters of a wrapped model that some step's loss does not come from."""
    calls = [call for call in distributed_training(job) if call.receiver is wrap]
    if not calls or any(job.mentions("_set_static_graph", "_ddp_params_and_buffers_to_ignore")):
        return []
    outermost = [model.cls for model in options(wrap.inner) if type(model) is Module and model.cls]
    queue, found = outermost[:], []
    for cls in queue:
        if not _shows_every_use(job, cls):
            continue
        attributes = job.program.attributes(cls)
        frozen = _frozen_parts(job, [*outermost, cls])
        for name, attribute in attributes.items() if frozen is not None else ():
            value, made = attribute.value, _only_assignment(attribute)
            if made is None or _is_replaced(job, name) or name in (frozen or ()):
                continue
            if type(value) is Module and value.cls and value.cls not in queue:
                queue.append(value.cls)
            if _has_weights(job, value, made) and (reads := _reads(job, cls, name)) is not None:
                forward = job.program.entry(cls) if cls in outermost else None
                if all(is_a_dead_end(read, forward, calls) for read in reads) or (
                    forward and _is_one_of_several(job, reads, forward, calls)
                ):
                    found.append((name, made))
    return found


def _frozen_parts(job: DdpJob, classes: list[Class]) -> set[str] | None:
    """The attributes that code may freeze. None if it freezes something without naming it."""
    names = {name for cls in classes for name in job.program.attributes(cls)}
    frozen: set[str] = set()
    for _, use in job.mentions("requires_grad", "requires_grad_"):
        if not (use.receiver and (use.is_store or use.call)):
            continue
        flag = syntax.argument(use.call, 0, "requires_grad") if use.call else None
        if (
            syntax.literal(flag if use.call else getattr(use.statement, "value", use.node), True)
            is True
        ):
            continue
        variables = syntax.identifiers(use.receiver)
        loops = (p for p in use.parents if isinstance(p, ast.For))
        sources = [p.iter for p in loops if variables & syntax.identifiers(p.target)]
        named = names & variables.union(*map(syntax.identifiers, sources))
        if not named:
            return None
        frozen |= named
    return frozen


def _shows_every_use(job: DdpJob, cls: Class) -> bool:
    """Whether a class names each layer that it uses, unlike a walk over its children."""
    lineage, path = job.program.lineage(cls), job.program.forward(cls)
    if path is None or not set(lineage.external) <= {"torch.nn.Module", "builtins.object"}:
        return False
    own = (
        f for ancestor in lineage.classes for f in ancestor.methods.values() if f.name != "__init__"
    )
    walks = (*_REFLECTION, "__getattr__", "__dict__", "eval", "parameters", "named_parameters")
    return not any(f.mentions(*walks) for f in own if f in path.facts.entered) and not any(
        ancestor.mentions("getattr") for ancestor in lineage.classes
    )


def _only_assignment(attribute: Attribute) -> Site | None:
    """Find the one `self.name = Layer(...)`, which leaves the layer no other name."""
    if len(attribute.assignments) != 1 or attribute.assignments[0].late:
        return None
    site = attribute.assignments[0].site
    statement = site.node
    if site.branch or not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return None
    is_own = isinstance(statement.value, ast.Call) and _is_made_in(attribute.value, site)
    return site if is_own else None


def _is_made_in(value: Value, statement: Site) -> bool:
    made = getattr(value, "site", None) or getattr(value, "made", None)
    return made is not None and made.node in set(ast.walk(statement.node))


def _has_weights(job: DdpJob, value: Value, made: Site, depth: int = 4) -> bool:
    """Whether a value has weights of its own.

    A member that was made elsewhere may be used through another name.
    """
    if type(value) is Tensor:
        return value.tag == "parameter" and not _is_fixed(value)
    if type(value) is not Module or not value.certain or not depth:
        return False
    if value.cls:
        is_freezing = any(
            c.mentions("requires_grad", "requires_grad_")
            for c in job.program.lineage(value.cls).classes
        )
        parts = [(a.value, _only_assignment(a)) for a in job.program.attributes(value.cls).values()]
        return not is_freezing and any(
            at and _has_weights(job, part, at, depth - 1) for part, at in parts
        )
    if value.children:
        members = (member for member in value.children.members if _is_made_in(member, made))
        return any(_has_weights(job, member, made, depth - 1) for member in members)
    if value.layer.startswith(_NORMS) and value.built:
        call = value.built.node
        switches = (syntax.keyword(call, name) for name in ("affine", "elementwise_affine"))
        return len(call.args) < 3 and all(syntax.literal(s, True) is True for s in switches)
    return value.layer.startswith(_ALWAYS_WEIGHTED) or value.layer == "Embedding"


def _is_fixed(parameter: Tensor) -> bool:
    made = parameter.made
    statement = made and syntax.statement_among(syntax.parents_of(made.file.source, made.node))
    calls = syntax.calls_in(statement, "Parameter") if statement else []
    return (
        not calls or syntax.literal(syntax.argument(calls[0], 1, "requires_grad"), True) is not True
    )


def _is_replaced(job: DdpJob, name: str) -> bool:
    """Whether an attribute is assigned anew, deleted, or given another layer's weight."""
    return any(
        use.receiver
        and (
            (use.is_store and (not use.is_own or isinstance(use.statement, ast.Delete)))
            or (isinstance(use.parent, ast.Attribute) and use.outward().is_store)
        )
        for _, use in job.mentions(name)
    )


def _reads(job: DdpJob, cls: Class, name: str) -> list[Site] | None:
    """Where training may read an attribute. None if it may also be reached by its name."""
    words = (use for _, use in job.strings(name) if use.node not in getattr(use.parent, "keys", ()))
    if any(syntax.literal(use.node) == name for use in words):
        return None
    classes, found = job.program.lineage(cls).classes, []
    for site, use in job.mentions(name):
        owner = site.function.owner if site.function and use.is_own else None
        if use.receiver and not use.is_store and (owner is None or owner in classes):
            if not (_initialises(site, use) or (owner and _is_idle(job, site.function))):
                found.append(site)
    return found


def _initialises(site: Site, use: syntax.Mention) -> bool:
    """Whether a use is like `nn.init.zeros_(self.head.bias)` or `self.head.bias.data.zero_()`."""
    call = use.statement.value if isinstance(use.statement, ast.Expr) else None
    if not isinstance(call, ast.Call):
        return False
    is_in_place = syntax.last_name(call.func).endswith("_") and "data" in syntax.identifiers(
        call.func
    )
    return is_in_place or site.file.dotted(call.func).startswith("torch.nn.init.")


def _is_idle(job: DdpJob, method: Function | None) -> bool:
    """Whether nothing names a method, other than to call it without gradients."""
    if method is None or method.name == "forward" or method.name.startswith("__"):
        return False
    uses = (use for _, use in job.mentions(method.name) if use.receiver)
    return not any(job.strings(method.name)) and all(map(is_without_gradients, uses))


def _is_one_of_several(
    job: DdpJob, reads: list[Site], forward: Function, calls: list[Event]
) -> bool:
    """Whether an argument of forward picks this head, and each call has its backward."""
    if not all(read.function is forward and not loops_around(read) for read in reads):
        return False
    if any(job.mentions("no_sync")) or not all(_has_its_own_backward(c, calls) for c in calls):
        return False
    parameters = set(forward.parameter_names[1:])
    parents = [local_parents(read)[-2] for read in reads]
    if len(reads) == 1 and isinstance(parents[0], ast.Subscript):
        is_repeated = any(hasattr(node, "generators") for node in local_parents(reads[0]))
        return getattr(parents[0].slice, "id", "") in parameters and not is_repeated
    sides = set.intersection(*({(t.node, way) for t, way in guards_at(read)} for read in reads))
    return any(_excludes_a_layer(job, forward, test, way) for test, way in sides)


def _has_its_own_backward(call: Event, calls: list[Event]) -> bool:
    loops = loops_around(call.site)[:1]
    if not loops or any(hasattr(node, "generators") for node in local_parents(call.site)):
        return False
    others = (c for c in calls if c.node is not call.node or c.site.order != call.site.order)
    if any(loop.node is loops[0].node for c in others for loop in loops_around(c.site)):
        return False
    scope = (
        call.site.function.node
        if call.site.function is not loops[0].function and call.site.function
        else loops[0].node
    )
    return bool(syntax.calls_in(scope, "backward"))


def _excludes_a_layer(job: DdpJob, forward: Function, test: ast.AST, way: bool) -> bool:
    """Whether the other side of a test has a layer to itself too. One of the two is always idle."""
    assert forward.owner
    for name, attribute in job.program.attributes(forward.owner).items():
        made = _only_assignment(attribute)
        if made and _has_weights(job, attribute.value, made) and not _is_replaced(job, name):
            reads = _reads(job, forward.owner, name) or []
            sides = ({(t.node, side) for t, side in guards_at(read)} for read in reads)
            if reads and all((test, not way) in side for side in sides):
                return True
    return False
