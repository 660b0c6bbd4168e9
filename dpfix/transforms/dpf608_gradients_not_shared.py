"""DPF608: training calls the model, and never its DistributedDataParallel."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import Job, jobs_using, syntax, unshared_training
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node, quoted

CODE = "DPF608"


def check(target: Target) -> Iterable[Diagnostic]:
    jobs = jobs_using(target.program, target.file)
    return once_per_node(report for job in jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for site, wrap in unshared_training(job):
        if target.holds(site) and isinstance(site.node, ast.Call):
            callee = site.at(site.node.func)
            fix = _fix(target, site.node.func)
            yield target.report(
                CODE,
                callee,
                f"training calls {quoted(callee)} and never the wrapper, so the ranks drift apart",
                related=[(wrap.site, "wrapped here")],
                fix=fix,
                advice="" if fix else "Have `forward` do this work, and call the wrapper.",
            )


def _fix(target: Target, callee: ast.expr) -> Fix | None:
    """`model.module(x)` and `model.module.forward(x)` become `model(x)`."""
    model = (
        callee.value if isinstance(callee, ast.Attribute) and callee.attr == "forward" else callee
    )
    if not (isinstance(model, ast.Attribute) and model.attr == "module"):
        return None
    edits = rewrite.replace(target.source, callee, target.source.segment(model.value))
    note = "Call the wrapper. Every rank must then take as many steps, and use every parameter."
    return Fix("unsafe", note, tuple(edits)) if syntax.is_pure(model.value) else None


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
        "method other than `forward`."
    ),
    before=example(SELECT, WRAP, _STEP.format(".module")),
    after=example(SELECT, WRAP, _STEP.format("")),
    check=check,
)
