"""The loops in which a job trains, and the loaders that feed them."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis import hints
from dpfix.analysis.domain.conditions import exclude_each_other
from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import (
    Distributed,
    Items,
    Loader,
    Object,
    Site,
    Value,
    is_none,
    options,
)
from dpfix.analysis.graph.control import loops_around
from dpfix.analysis.libraries.data.loaders import BATCH_DRAWN
from dpfix.analysis.libraries.distributed.parallel import DISTRIBUTED_USE
from dpfix.analysis.libraries.distributed.processes import DISTRIBUTED_SAMPLERS, TorchSampler
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.job_graph import graph_of
from dpfix.analysis.queries.ranks.jobs import DdpJob, once_per_job
from dpfix.analysis.queries.training.training_calls import reaches_backward
from dpfix.analysis.runs.rank_run import ENTERED

_PASSING_ON = ("enumerate", "tqdm", "iter")


@dataclass(frozen=True, slots=True)
class LoaderLoop:
    """A loop over a loader, in which a wrapped model is trained."""

    loaders: list[Loader]
    """Those that it may be."""
    held: Site
    """The loader's expression, where a pass over it starts."""
    outer: list[Site]
    """The loops that repeat that, innermost first, also in its callers."""
    call: Event


@once_per_job
def distributed_training(job: DdpJob) -> list[Event]:
    """The calls to a wrapper whose result goes into `backward`."""
    calls = job.facts.of(DISTRIBUTED_USE)
    return [call for call in calls if reaches_backward(job.facts, call.site)]


@once_per_job
def loader_loops(job: DdpJob) -> Iterator[LoaderLoop]:
    for call in distributed_training(job):
        wrap = call.receiver
        assert type(wrap) is Distributed
        for loop, held, loaders in draws_around(job, call.site):
            drawn = [
                loader
                for loader in loaders
                if not exclude_each_other(loader.built.site.branch, wrap.site.branch)
            ]
            if drawn:
                around = loops_around(held)
                is_its_head = isinstance(loop.node, ast.For) and held.node in ast.walk(
                    loop.node.iter
                )
                yield LoaderLoop(drawn, held, around[is_its_head:], call)
                break


def draws_around(job: DdpJob, site: Site) -> Iterator[tuple[Site, Site, list[Loader]]]:
    """Each loop around a site that takes batches, with the loader's expression and its values."""
    drawn = job.facts.receivers(Loader, BATCH_DRAWN)
    for loop in loops_around(site):
        sources = [loop.node.iter] if isinstance(loop.node, ast.For) else []
        sources += (
            c.args[0]
            for c in syntax.calls_in(loop.node, "next")
            if c.args and c.lineno <= _line_in(loop, site)
        )
        for source in sources:
            layers = list(_peeled(job, loop.at(source)))
            nodes = {node for layer in layers for node in ast.walk(layer.node)}
            # A generator, such as one that logs the progress, may pass the batches on.
            loaders = [
                loader
                for at, loader in drawn
                if any(s.caller is loop.caller and s.node in nodes for s in (at, *at.callers()))
            ]
            if loaders:
                yield loop, layers[-1], list(dict.fromkeys(loaders))


def _line_in(loop: Site, site: Site) -> int:
    """The last line of a loop's function that runs before a site within the loop."""
    step = next(s for s in (site, *site.callers()) if s.caller is loop.caller)
    return step.node.end_lineno or 0


def _peeled(job: DdpJob, site: Site, hops: int = 6) -> Iterator[Site]:
    """Yield the steps from `enumerate(tqdm(loader))`, or its variable, down to `loader`."""
    yield site
    held = graph_of(job).sources(site).all if isinstance(site.node, ast.Name) else [site]
    for value in (v for v in held if hops and v.function is site.function):
        node = value.node
        for call in (node.body, node.orelse) if isinstance(node, ast.IfExp) else (node,):
            if isinstance(call, ast.Call) and call.args and _passes_batches_on(job, call):
                yield site.at(call)
                yield from _peeled(job, site.at(call.args[0]), hops - 1)


def _passes_batches_on(job: DdpJob, call: ast.Call) -> bool:
    given = (c.arguments.first for c in job.facts.of(ENTERED) if c.node is call)
    return syntax.last_name(call.func) in _PASSING_ON or any(type(v) is Loader for v in given)


def is_shared_out(loader: Loader) -> bool:
    return any(type(s) is TorchSampler and s.is_distributed for s in samplers_of(loader.built))


def samplers_of(built: Event) -> tuple[Value, ...]:
    """What a loader may have been given as its sampler, or inside its batch sampler."""
    given = built.operand("batch_sampler") or built.operand("sampler")
    return options(given[1]) if given else ()


def reads_all_data(job: DdpJob, loader_loop: LoaderLoop) -> bool:
    """Whether nothing gives each rank its own share of the samples."""
    seen = {sampler.built.node for sampler in distributed_samplers(job)}
    return (
        all(_is_whole(job, loader.built) for loader in loader_loop.loaders)
        and all(use.call in seen for _, use in job.mentions("DistributedSampler"))
        and not may_skip_ranks(job, loader_loop.call.site)
        and not _may_share_by_hand(job)
    )


def distributed_samplers(job: DdpJob) -> list[TorchSampler]:
    results = (event.result for event in job.facts.of(*DISTRIBUTED_SAMPLERS))
    return [result for result in results if type(result) is TorchSampler]


def _is_whole(job: DdpJob, built: Event) -> bool:
    dataset = built.operand("dataset")
    # `shuffle=True` rules out a sampler among the `**` arguments.
    if dataset is None or (built.arguments.open_ended and built.constant("shuffle") is not True):
        return False
    samplers = samplers_of(built)
    if not all(is_none(s) or (type(s) is TorchSampler and not s.is_distributed) for s in samplers):
        return False
    # An iterable dataset shares itself out, and can be neither shuffled nor sampled.
    is_indexed = built.constant("shuffle") is True or any(type(s) is TorchSampler for s in samplers)
    is_indexed |= any(
        syntax.same_code(dataset[0], s.built.node.args[0])
        for s in distributed_samplers(job)
        if s.built.node.args
    )
    if not (is_indexed or all(_has_items(job, option) for option in options(dataset[1]))):
        return False
    return not may_differ(job, built.site.at(dataset[0]), through_calls=True)


def _has_items(job: DdpJob, dataset: Value) -> bool:
    if type(dataset) is Object:
        lineage = job.program.lineage(dataset.cls)
        return lineage.declares("__getitem__") and not lineage.declares("__iter__")
    return type(dataset) is Items


def _may_share_by_hand(job: DdpJob) -> bool:
    """Whether it has `batch[rank::size]`, `data.shard(size, rank)` or a seed by rank."""
    for seed, use in job.mentions("manual_seed", "seed", "seed_everything", "set_seed", "shard"):
        if use.call and may_differ(job, seed.at(use.call), through_calls=True):
            return True
    homes = [Site(f.file, f.node, f) for f in job.facts.entered]
    homes += (
        Site(job.script, statement)
        for statement in job.script.source.tree.body
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef)
    )
    for home in homes:
        for node in ast.walk(home.node):
            if isinstance(node, ast.Subscript) and isinstance(
                node.slice, ast.Slice | ast.Name | ast.Attribute | ast.Call
            ):
                if may_differ(job, home.at(node.slice)):
                    return True
    return False


def unchanging_samplers(job: DdpJob, loader_loop: LoaderLoop) -> list[tuple[Loader, TorchSampler]]:
    """The DistributedSamplers that shuffle, and that are never told the epoch."""
    if not loader_loop.outer or _may_set_the_epoch(job):
        return []
    return [
        (loader, sampler)
        for loader in loader_loop.loaders
        for sampler in samplers_of(loader.built)
        if type(sampler) is TorchSampler and sampler.is_distributed
        if sampler.built.constant("shuffle", True) is True and not _is_rebuilt(sampler, loader_loop)
    ]


def _may_set_the_epoch(job: DdpJob) -> bool:
    """Whether code may tell a sampler the epoch. `set_epoch(0)` does not count."""
    given = (use.call.args if use.call else [] for _, use in job.mentions("set_epoch"))
    stores = (use for _, use in job.mentions("epoch") if use.is_store and not use.is_own)
    return (
        any(not args or not isinstance(args[0], ast.Constant) for args in given)
        or any(job.strings("set_epoch"))
        or any(hints.looks_like_sampler(syntax.last_name(use.receiver)) for use in stores)
    )


def _is_rebuilt(sampler: TorchSampler, loader_loop: LoaderLoop) -> bool:
    """Whether each epoch makes a sampler anew, maybe with a new seed or new data."""
    return any(loop.node is loader_loop.outer[0].node for loop in loops_around(sampler.built.site))
