"""DPF603: a DistributedSampler that is never told the epoch."""

import ast
from collections.abc import Iterator
from functools import partial

from dpfix.analysis.domain.values import Loader
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.loops import (
    LoaderLoop,
    loader_loops,
    samplers_of,
    unchanging_samplers,
)
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, attempt, line_of
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF603"
_MESSAGE = "nothing calls this sampler's `set_epoch`, so every epoch has the same batches"
_ADVICE = "Call `sampler.set_epoch(epoch)` as each epoch starts."


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    for loader_loop in loader_loops(job):
        for loader, sampler in unchanging_samplers(job, loader_loop):
            if target.holds(sampler.built.site):
                fix, advice = attempt(partial(_fix, target, job, loader_loop, loader), _ADVICE)
                site, related = sampler.built.site, [(loader_loop.outer[0], "the epochs are here")]
                yield target.report(CODE, site, _MESSAGE, related=related, fix=fix, advice=advice)


def _fix(target: Target, job: DdpJob, loader_loop: LoaderLoop, loader: Loader) -> Fix:
    """Tell the sampler the epoch just before the loader is iterated over."""
    held = loader_loop.held
    source, statement = held.file.source, rank_code.statement_at(held)
    is_a_variable = isinstance(held.node, ast.expr) and syntax.is_pure(held.node)
    # A progress bar stands for its loader, but has no sampler.
    is_a_bar = any(syntax.calls_in(maker.node, "tqdm") for maker in graph_of(job).origins(held))
    if is_a_bar or not (is_a_variable and rewrite.stands_alone(source, statement)):
        raise NoFixError(f"the loader is not at hand before {line_of(held)}")
    inside = "batch_sampler.sampler" if loader.built.operand("batch_sampler") else "sampler"
    sampler = f"{source.segment(held.node)}.{inside}"
    lines = [f"{sampler}.set_epoch({_epoch_at(job, loader_loop) or f'{sampler}.epoch + 1'})"]
    is_certain = len(samplers_of(loader.built)) == len(loader_loop.loaders) == 1
    if not (is_certain and job.has_started(held)):
        test = f"if hasattr({sampler}, {spelling.string(held, 'set_epoch')}):"
        lines = [test, rewrite.indentation_step(source, statement) + lines[0]]
    step = held.file, rewrite.insert_before(source, statement, *lines)
    return target.fix("unsafe", "Shuffle anew in each epoch. Seeded results change.", [step])


def _epoch_at(job: DdpJob, loader_loop: LoaderLoop) -> str:
    """Name the variable of the nearest loop over a range, or the parameter that is given it."""
    place = loader_loop.held
    for outer in loader_loop.outer:
        loop = outer.node
        if not isinstance(loop, ast.For):
            break
        if isinstance(loop.target, ast.Name) and syntax.calls_in(loop.iter, "range", "trange"):
            if outer.function is place.function:
                return loop.target.id if loop.target.id != "_" else ""
            for name in place.function.parameter_names if place.function else ():
                variable = ast.copy_location(ast.Name(name, ast.Load()), place.node)
                if [maker.node for maker in graph_of(job).origins(place.at(variable))] == [
                    loop.iter
                ]:
                    return name
            break
    return ""


_LOADER = """\
data = torch.utils.data.TensorDataset(torch.ones(64, 4))
loader = torch.utils.data.DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data))
for epoch in range(3):
"""
_LOOP = "    for (x,) in loader:\n        model(x.cuda()).sum().backward()\n"

RULE = Rule(
    code=CODE,
    name="epoch-not-set",
    severity="portability",
    summary="A DistributedSampler shuffles, and is never told the epoch.",
    why=(
        "It seeds its order with the epoch, which stays 0. Each rank gets the same batches in "
        "the same order in every epoch, and nothing raises."
    ),
    fix_safety="Unsafe: seeded results change.",
    before=example(SELECT, WRAP, _LOADER, _LOOP),
    after=example(SELECT, WRAP, _LOADER, "    loader.sampler.set_epoch(epoch)\n", _LOOP),
    check=for_each_job(check),
)
