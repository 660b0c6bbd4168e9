"""Gradients that a DistributedDataParallel is never told about."""

import ast
from collections.abc import Iterator

from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Happening
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Distributed,
    Module,
    Optimizer,
    Site,
    options,
)
from dpfix.analysis.graph.control import loops_around
from dpfix.analysis.libraries.distributed.parallel import DISTRIBUTED_USE
from dpfix.analysis.libraries.modules.methods import METHOD_CALL
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.jobs import DdpJob, once_per_job
from dpfix.analysis.queries.training.training_calls import is_inside, reaches_backward
from dpfix.analysis.queries.wrappers.wrapping import contents
from dpfix.analysis.runs.rank_run import HANDED_ON, PASSED_BY


@once_per_job
def unshared_training(job: DdpJob) -> Iterator[tuple[Site, Distributed, bool]]:
    """The training calls that pass no wrapper, each with whether it is to the whole model."""
    facts = job.facts
    if any(_may_average_a_model(call.site) for call in facts.of("torch.distributed.all_reduce")):
        return
    through = {call.site.node for call in facts.of(DISTRIBUTED_USE)}
    calls = facts.receivers(Module, Happening.MODULE_CALL) + facts.receivers(Module, METHOD_CALL)
    for wrap in job.wraps:
        if _may_be_trained(job, wrap):
            continue
        models = [model for model in options(wrap.inner) if type(model) is Module]
        if models and not any(_is_optimized(facts, model) for model in models):
            continue
        for site, passed in facts.receivers(Distributed, PASSED_BY):
            if passed is wrap and reaches_backward(facts, site):
                yield site, wrap, True
        parts = {
            p
            for p in contents(job.program, wrap.inner)
            if type(p) is Module and job.program.has_state(p)
        }
        for site, part in calls:
            if (part in models or part in parts) and site.node not in through:
                if wrap.site.order < site.order and not is_inside(job.program, site, models):
                    if not exclude_each_other(site.branch, wrap.site.branch):
                        if reaches_backward(facts, site):
                            yield site, wrap, part in models


def _may_average_a_model(reduction: Site) -> bool:
    """Whether an `all_reduce` may share gradients, or weights, by hand."""
    steps = [reduction, *reduction.callers()]
    loops = (loop.node for loop in loops_around(reduction) if isinstance(loop.node, ast.For))
    scopes = (step.function or step.file for step in steps[:2])
    return any(scope.mentions("grad") for scope in scopes) or any(
        syntax.calls_in(loop.iter, "parameters", "named_parameters", "state_dict") for loop in loops
    )


def _may_be_trained(job: DdpJob, wrap: Distributed) -> bool:
    """Whether a model may be trained through a wrapper, here or in unread code."""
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


def _is_optimized(facts: Facts, model: Module) -> bool:
    """Whether an optimizer may hold a model. Gradients pass through a frozen one too."""
    results = (event.result for events in facts.events.values() for event in events)
    held = [result.models for result in results if type(result) is Optimizer]
    return any(model in models for models in held) or not (held and all(held))
