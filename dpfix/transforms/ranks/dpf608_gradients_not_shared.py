"""DPF608: training calls the model, and never its DistributedDataParallel."""

import ast
from collections.abc import Iterator
from functools import partial

from dpfix.analysis.domain.conditions import implies
from dpfix.analysis.domain.values import Distributed, Site
from dpfix.analysis.libraries.modules.methods import METHOD_CALL
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.gradients import unshared_training
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite
from dpfix.transforms.edits.attempts import NoFixError, attempt
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, quoted

CODE = "DPF608"
_ADVICE = "Have `forward` do this work, and call the wrapper."
_NOTE = "Call the wrapper. Every rank must then take as many steps, and use every parameter."


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    for site, wrap, is_whole in unshared_training(job):
        if target.holds(site) and isinstance(site.node, ast.Call):
            callee = site.at(site.node.func)
            fix, advice = attempt(partial(_fix, job, callee, wrap, is_whole), _ADVICE)
            yield target.report(
                CODE,
                callee,
                f"training calls {quoted(callee)} and never the wrapper, so the ranks drift apart",
                related=[(wrap.site, "wrapped here")],
                fix=fix,
                advice=advice,
                cause=None if fix else wrap.site,
            )


def _fix(job: DdpJob, callee: Site, wrap: Distributed, is_whole: bool) -> Fix:
    """Call the wrapper in place of `model.module`, or of the bare model's own variable."""
    node = callee.node
    is_a_method = syntax.last_name(getattr(node, "value", None)) == "module" or any(
        getattr(call.site.node, "func", None) is node for call in job.facts.of(METHOD_CALL)
    )
    if isinstance(node, ast.Attribute) and node.attr == "forward":
        node, is_a_method = node.value, False
    if is_a_method or not is_whole:
        raise NoFixError("this is not a call to the whole model's `forward`")
    if not (name := _wrapper_for(callee.at(node), wrap)):
        raise NoFixError("no variable is sure to hold the wrapper here")
    return Fix("unsafe", _NOTE, tuple(rewrite.replace(callee.file.source, callee.node, name)))


def _wrapper_for(model: Site, wrap: Distributed) -> str:
    """Return code for the wrapper at a place that names its model. Empty if there may be none."""
    node, source = model.node, model.file.source
    if isinstance(node, ast.Attribute) and node.attr == "module" and syntax.is_pure(node):
        return source.segment(node.value)
    statement, given = rank_code.statement_at(wrap.site), wrap.built.operand("module")
    if not (given and isinstance(statement, ast.Assign) and statement.value is wrap.site.node):
        return ""
    variable, homes = statement.targets[0], (model.function, wrap.site.function)
    owners = [home and home.owner for home in homes]
    is_shared = syntax.is_self(getattr(variable, "value", variable)) and owners[0] is owners[1]
    if model.file is not wrap.site.file or not (is_shared or homes[0] is homes[1]):
        return ""
    # `model = DDP(model)` leaves the bare model in the variable where it is skipped.
    is_set = syntax.same_code(variable, given[0]) or implies(model.branch, wrap.site.branch)
    stores = model.file.mentions(syntax.last_name(variable), homes[1].node if homes[1] else None)
    is_kept = all(use.node.lineno <= statement.lineno for use in stores if use.is_store)
    is_usable = is_set and is_kept and not syntax.same_code(variable, node)
    return source.segment(variable) if is_usable else ""


_STEP = "model{}(torch.rand(8, 4).cuda()).sum().backward()\n"

RULE = Rule(
    code=CODE,
    name="gradients-not-shared",
    summary="Training calls the model inside a DistributedDataParallel, and never the wrapper.",
    why=(
        "Only a call to the wrapper makes the next `backward` average the gradients. Without it "
        "each rank trains a model of its own, and nothing raises."
    ),
    fix_safety=(
        "Unsafe, as the ranks then wait for each other in every step. There is no fix for a "
        "method other than `forward`, a call to one layer, or a function that gets the bare model."
    ),
    before=example(SELECT, WRAP, _STEP.format(".module")),
    after=example(SELECT, WRAP, _STEP.format("")),
    check=for_each_job(check),
)
