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
from dpfix.analysis.libraries.parallel import DISTRIBUTED_USE
from dpfix.analysis.libraries.rank_run import (
    BATCH_DRAWN,
    DISTRIBUTED_SAMPLERS,
    ENTERED,
    TorchSampler,
)
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.dependence import may_differ, may_skip_ranks
from dpfix.analysis.queries.ranks.guards import local_parents
from dpfix.analysis.queries.ranks.jobs import Job, once_per_job
from dpfix.analysis.queries.ranks.sources import reaching
from dpfix.analysis.queries.training import reaches_backward

_PASSING_ON = ("enumerate", "tqdm", "iter")


@dataclass(frozen=True, slots=True)
class Feed:
    """A loop over a loader, in which a wrapped model is trained."""

    loaders: list[Loader]
    """Those that it may be."""
    loop: Site
    outer: list[Site]
    """The loops around it, innermost first, also in its callers."""
    call: Event


@once_per_job
def distributed_training(job: Job) -> list[Event]:
    """The calls to a wrapper whose result goes into `backward`."""
    calls = job.facts.of(DISTRIBUTED_USE)
    return [call for call in calls if reaches_backward(job.facts, call.site)]


def loops_around(site: Site) -> list[Site]:
    """Innermost first, also in its callers."""
    return [
        step.at(parent)
        for step in (site, *site.callers())
        for parent in reversed(local_parents(step)[:-1])
        if isinstance(parent, ast.For | ast.While)
    ]


@once_per_job
def feeds_of(job: Job) -> Iterator[Feed]:
    for call in distributed_training(job):
        loops = loops_around(call.site)
        for depth, loop in enumerate(loops):
            drawn = [
                loader
                for loader in loaders_of(job, loop)
                if not exclude_each_other(loader.built.site.branch, wrap_site(call).branch)
            ]
            if drawn:
                yield Feed(drawn, loop, loops[depth + 1 :], call)
                break


def loaders_of(job: Job, loop: Site) -> list[Loader]:
    """Those that a loop may take its batches from."""
    if not isinstance(loop.node, ast.For):
        return []
    heads = [loop.at(loop.node.iter), *_peeled(job, loop.at(loop.node.iter))]
    nodes = {node for head in heads for node in ast.walk(head.node)}
    drawn = job.facts.receivers(Loader, BATCH_DRAWN)
    found = (
        loader
        for site, loader in drawn
        # A generator, such as one that logs the progress, may pass the batches on.
        if any(
            step.caller is loop.caller and step.node in nodes for step in (site, *site.callers())
        )
    )
    return list(dict.fromkeys(found))


def loader_in(job: Job, feed: Feed) -> Site:
    """`loader` in `enumerate(tqdm(loader))`, also where a variable holds the progress bar."""
    assert isinstance(feed.loop.node, ast.For)
    head = feed.loop.at(feed.loop.node.iter)
    return [head, *_peeled(job, head)][-1]


def _peeled(job: Job, site: Site) -> Iterator[Site]:
    held = reaching(job, site) if isinstance(site.node, ast.Name) else [site]
    call = held[0].node if len(held) == 1 and held[0].function is site.function else None
    if not (isinstance(call, ast.Call) and call.args):
        return
    given = (c.arguments.first for c in job.facts.of(ENTERED) if c.node is call)
    if syntax.last_name(call.func) in _PASSING_ON or any(type(v) is Loader for v in given):
        yield site.at(call)
        yield site.at(call.args[0])
        yield from _peeled(job, site.at(call.args[0]))


def is_shared_out(loader: Loader) -> bool:
    return any(type(s) is TorchSampler and s.is_distributed for s in samplers_of(loader.built))


def samplers_of(built: Event) -> tuple[Value, ...]:
    """What a loader may have been given as its sampler, or inside its batch sampler."""
    given = built.operand("batch_sampler") or built.operand("sampler")
    return options(given[1]) if given else ()


def wrap_site(call: Event) -> Site:
    assert type(call.receiver) is Distributed
    return call.receiver.site


def reads_all_data(job: Job, feed: Feed) -> bool:
    """Whether nothing gives each rank its own share of the samples."""
    seen = {sampler.built.node for sampler in distributed_samplers(job)}
    return (
        all(_is_whole(job, loader.built) for loader in feed.loaders)
        and all(use.call in seen for _, use in job.mentions("DistributedSampler"))
        and not may_skip_ranks(job, feed.call.site)
        and not _may_share_by_hand(job)
    )


def distributed_samplers(job: Job) -> list[TorchSampler]:
    results = (event.result for event in job.facts.of(*DISTRIBUTED_SAMPLERS))
    return [result for result in results if type(result) is TorchSampler]


def _is_whole(job: Job, built: Event) -> bool:
    dataset = built.operand("dataset")
    if built.arguments.open_ended or dataset is None:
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


def _has_items(job: Job, dataset: Value) -> bool:
    if type(dataset) is Object:
        lineage = job.program.lineage(dataset.cls)
        return lineage.declares("__getitem__") and not lineage.declares("__iter__")
    return type(dataset) is Items


def _may_share_by_hand(job: Job) -> bool:
    """`batch[rank::size]`, `data.shard(size, rank)`, or a seed of the rank's own."""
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


def unchanging_samplers(job: Job, feed: Feed) -> list[tuple[Loader, TorchSampler]]:
    """The DistributedSamplers that shuffle, and that are never told the epoch."""
    if not feed.outer or _may_set_the_epoch(job):
        return []
    return [
        (loader, sampler)
        for loader in feed.loaders
        for sampler in samplers_of(loader.built)
        if type(sampler) is TorchSampler and sampler.is_distributed
        if sampler.built.constant("shuffle", True) is True and not _is_rebuilt(sampler, feed)
    ]


def _may_set_the_epoch(job: Job) -> bool:
    """`set_epoch(0)` does not count."""
    given = (use.call.args if use.call else [] for _, use in job.mentions("set_epoch"))
    stores = (use for _, use in job.mentions("epoch") if use.is_store and not use.is_own)
    return (
        any(not args or not isinstance(args[0], ast.Constant) for args in given)
        or any(job.strings("set_epoch"))
        or any(hints.looks_like_sampler(syntax.last_name(use.receiver)) for use in stores)
    )


def _is_rebuilt(sampler: TorchSampler, feed: Feed) -> bool:
    """A sampler that each epoch makes anew may get a new seed, or new data."""
    return any(loop.node is feed.outer[0].node for loop in loops_around(sampler.built.site))
