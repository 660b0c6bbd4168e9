"""Gradients that a DistributedDataParallel waits for in vain, or is never told about."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Attribute,
    Distributed,
    Module,
    Optimizer,
    Site,
    Tensor,
    Value,
    options,
)
from dpfix.analysis.libraries.module_methods import METHOD_CALL
from dpfix.analysis.libraries.parallel import DISTRIBUTED_USE
from dpfix.analysis.libraries.rank_run import HANDED_ON
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import Class
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.training import reaches_backward

_REFLECTION = ("getattr", "children", "named_children", "modules", "named_modules", "_modules")


def unused_weights(job: Job, wrap: Distributed) -> list[tuple[str, Site]]:
    """The layers and Parameters of a wrapped model that no code of the job ever reads."""
    if _may_freeze(job) or any(
        job.mentions("_set_static_graph", "_ddp_params_and_buffers_to_ignore")
    ):
        return []
    models = [option for option in options(wrap.inner) if type(option) is Module]
    queue, found = [model.cls for model in models if model.cls], []
    for cls in queue:
        if not _shows_every_use(job, cls):
            continue
        for name, attribute in job.program.attributes(cls).items():
            value, made = attribute.value, _only_assignment(attribute)
            if made is None or _is_replaced(job, name):
                continue
            if type(value) is Module and value.cls and value.cls not in queue:
                queue.append(value.cls)
            if _has_weights(job, value) and not _may_be_read(job, cls, name):
                found.append((name, made))
    return found


def _may_freeze(job: Job) -> bool:
    uses = (use for _, use in job.mentions("requires_grad", "requires_grad_"))
    changes = (u.parent if u.call else u.statement for u in uses if u.is_store or u.call)
    given = (
        c.args[0] if isinstance(c, ast.Call) and c.args else getattr(c, "value", None)
        for c in changes
    )
    return any(syntax.literal(value, True) is not True for value in given)


def _shows_every_use(job: Job, cls: Class) -> bool:
    """A library's forward, or a walk over the children, uses layers without naming them."""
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
    """`self.name = Layer(...)`, on every path, so that the layer has no other name."""
    if len(attribute.assignments) != 1 or attribute.assignments[0].late:
        return None
    site = attribute.assignments[0].site
    statement = site.node
    if site.branch or not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return None
    made = getattr(attribute.value, "site", None) or getattr(attribute.value, "made", None)
    is_own = made is not None and made.node in set(ast.walk(statement.value))
    return site if is_own and isinstance(statement.value, ast.Call) else None


def _has_weights(job: Job, value: Value) -> bool:
    if type(value) is Tensor:
        return value.tag == "parameter" and not _is_fixed(value)
    if type(value) is not Module or not value.certain:
        return False
    # A container's members may be shared with another, and norms may have no weights.
    layers = ("Linear", "Bilinear", "Conv", "LSTM", "GRU", "RNN", "MultiheadAttention")
    return value.layer.startswith(layers) or value.layer == "Embedding"


def _is_fixed(parameter: Tensor) -> bool:
    made = parameter.made
    statement = made and syntax.statement_among(syntax.parents_of(made.file.source, made.node))
    calls = syntax.calls_in(statement, "Parameter") if statement else []
    return (
        not calls or syntax.literal(syntax.argument(calls[0], 1, "requires_grad"), True) is not True
    )


def _is_replaced(job: Job, name: str) -> bool:
    return any(use.is_store and use.receiver and not use.is_own for _, use in job.mentions(name))


def _may_be_read(job: Job, cls: Class, name: str) -> bool:
    classes = job.program.lineage(cls).classes
    for site, use in job.mentions(name):
        owner = site.function.owner if site.function and use.is_own else None
        if use.receiver and (owner is None or owner in classes):
            if not isinstance(getattr(use.node, "ctx", None), ast.Store):
                return True
    return any(syntax.literal(use.node) == name for _, use in job.strings(name))


def unshared_training(job: Job) -> Iterator[tuple[Site, Distributed]]:
    """The training calls on a wrapped model, where training never calls its wrapper."""
    facts = job.facts
    reducing = (call.site.function for call in facts.of("torch.distributed.all_reduce"))
    if any(function is None or function.mentions("grad") for function in reducing):
        return
    through = {call.site.node for call in facts.of(DISTRIBUTED_USE)}
    calls = facts.receivers(Module, Happening.MODULE_CALL) + facts.receivers(Module, METHOD_CALL)
    for wrap in job.wraps:
        if _may_be_trained(job, wrap):
            continue
        for site, model in calls:
            if model in options(wrap.inner) and site.node not in through:
                if wrap.site.order < site.order and not _is_inside(job, site, model):
                    if not exclude_each_other(site.branch, wrap.site.branch):
                        if reaches_backward(facts, site) and _is_optimized(facts, model):
                            yield site, wrap


def _may_be_trained(job: Job, wrap: Distributed) -> bool:
    """Through this wrapper or another of the same model, here or in code that cannot be read."""
    facts = job.facts
    same = {other for other in job.wraps if set(options(other.inner)) & set(options(wrap.inner))}
    if any(
        call.receiver in same and reaches_backward(facts, call.site, if_kept=True)
        for call in facts.of(DISTRIBUTED_USE)
    ):
        return True
    given = (value for call in facts.of(Happening.MODULE_CALL) for _, value in call.arguments.all())
    handed = [*given, *(event.receiver for event in facts.of(HANDED_ON))]
    return any(not same.isdisjoint(options(value)) for value in handed)


def _is_inside(job: Job, site: Site, model: Module) -> bool:
    own = job.program.lineage(model.cls).classes if model.cls else ()
    return any(step.function and step.function.owner in own for step in (site, *site.callers()))


def _is_optimized(facts: Facts, model: Module) -> bool:
    """Gradients pass through a frozen model too. An optimizer of unknown weights may hold it."""
    results = (event.result for events in facts.events.values() for event in events)
    held = [result.models for result in results if type(result) is Optimizer]
    return any(model in models for models in held) or not (held and all(held))
