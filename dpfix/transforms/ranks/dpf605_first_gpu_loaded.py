"""DPF605: every rank also uses the first GPU."""

from collections.abc import Iterator
from functools import partial

from dpfix.analysis.domain.events import Event
from dpfix.analysis.libraries.modules.checkpoints import sources_of
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.gpus import (
    hides_gpus,
    is_one_gpu,
    shared_by_batches,
    shared_by_models,
    uses_gpus,
    without_own_gpu,
)
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.wrappers.checkpoint_keys import LOAD
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.edits.attempts import attempt
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.ranks.own_gpu import GPU_ADVICE, select_own_gpu, to_own_gpu
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target

CODE = "DPF605"


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    # If the models share a GPU, DPF601 reports the cause, and its fix may mend these too.
    has_a_cause = bool(shared_by_models(job))
    yield from _loads(target, job, named_too=not has_a_cause)
    batches = shared_by_batches(job)
    if has_a_cause or any(meets and not shared.device for shared, meets in batches):
        return
    for shared, meets in batches:
        if shared.device and not meets and target.holds(shared.site):
            fix, advice = attempt(partial(to_own_gpu, target, job, shared), GPU_ADVICE)
            message = "every rank sends this batch to the same GPU, and not to its own"
            yield target.report(CODE, shared.site, message, fix=fix, advice=advice)
    for wrap in without_own_gpu(job):
        if target.holds(wrap.site):
            fix, advice = attempt(partial(select_own_gpu, target, job, wrap, wrap.site), GPU_ADVICE)
            yield target.report(
                CODE,
                wrap.site,
                "no rank calls `torch.cuda.set_device`, so GPU 0 stays the current one of them all",
                related=[(init.site, "the ranks start here") for init in job.inits],
                fix=fix,
                advice=advice,
            )


def _loads(target: Target, job: DdpJob, *, named_too: bool) -> Iterator[Diagnostic]:
    """Report checkpoints loaded with no `map_location`, or if `named_too`, onto a named GPU."""
    loads = [load for load in job.facts.of("torch.load") if target.holds(load.site)]
    # Only a job that saves shows that its files hold GPU tensors.
    if not (loads and job.facts.has("torch.save") and uses_gpus(job)) or hides_gpus(job):
        return
    for load in loads:
        site, path = load.site, load.operand("f")
        given = load.operand("map_location")
        names_a_gpu = named_too and given and is_one_gpu(job, site.at(given[0]))
        if not (path and (names_a_gpu or load.constant("map_location") is None)):
            continue
        users = [use for use in job.facts.of(LOAD) if load.result in sources_of(use["state_dict"])]
        is_a_checkpoint = users or (site.function and site.function.calls("load_state_dict"))
        if not is_a_checkpoint or not job.is_in_ranks(site) or may_skip_ranks(job, site):
            continue
        if not may_differ(job, site.at(path[0]), through_calls=True):
            gpu = "the same GPU" if given else "the GPU that it was saved from"
            message = f"every rank loads this file onto {gpu}"
            yield target.report(CODE, site, message, fix=_onto_the_cpu(target, load, users))


def _onto_the_cpu(target: Target, load: Event, users: list[Event]) -> Fix:
    cpu = spelling.string(load.site, "cpu")
    if given := load.operand("map_location"):
        edits = tuple(rewrite.replace(target.source, given[0], cpu))
    else:
        edits = tuple(rewrite.add_argument(target.source, load.node, f"map_location={cpu}"))
    # With no other argument, `load_state_dict` copies the values to wherever the weights are.
    if users and all(use.node.args == [load.node] and not use.operand("assign") for use in users):
        return Fix("safe", "Load onto the CPU. The model copies the weights to its GPU.", edits)
    return Fix("unsafe", "Load onto the CPU. Tensors that no model copies then stay there.", edits)


_RESUME = """\
model.module.load_state_dict(torch.load("net.pt"{}))
if rank == 0:
    torch.save(model.module.state_dict(), "next.pt")
"""

RULE = Rule(
    code=CODE,
    name="first-gpu-loaded",
    severity="portability",
    summary=(
        "Every rank also uses the first GPU: for a checkpoint, for its batches, or as its "
        "current one."
    ),
    why=(
        "`torch.load` puts tensors back on the GPU that they were saved from. With no "
        '`set_device`, collectives of Python objects and anything sent to `"cuda"` use GPU 0 too. '
        "Each rank then holds memory there, until a larger model or more ranks no longer fit."
    ),
    fix_safety=(
        "Safe for a file that goes straight into `load_state_dict`. Otherwise unsafe, as other "
        "tensors change their device too."
    ),
    before=example(SELECT, WRAP, _RESUME.format("")),
    after=example(SELECT, WRAP, _RESUME.format(', map_location="cpu"')),
    check=for_each_job(check),
)
