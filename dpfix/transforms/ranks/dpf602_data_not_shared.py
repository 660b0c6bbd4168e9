"""DPF602: every rank trains on all the data."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site, Value
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.guards import local_parents
from dpfix.analysis.queries.ranks.jobs import Job
from dpfix.analysis.queries.ranks.loops import (
    Feed,
    distributed_samplers,
    feeds_of,
    reads_all_data,
    samplers_of,
)
from dpfix.analysis.runs.rank_run import TorchSampler
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import rewrite, spelling
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF602"
_STARTED = "torch.distributed.is_initialized"


def check(target: Target) -> Iterable[Diagnostic]:
    return once_per_node(report for job in target.jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for feed in feeds_of(job):
        built = feed.loaders[0].built
        if target.holds(built.site) and reads_all_data(job, feed):
            fix = _fix(target, job, feed) if len(feed.loaders) == 1 else None
            yield target.report(
                CODE,
                built.site,
                "every rank trains on all of this loader's data, and not on a share of it",
                related=[(feed.call.site, "trained here")],
                fix=fix,
                advice="" if fix else "Give it `sampler=DistributedSampler(dataset)`.",
            )


def _fix(target: Target, job: Job, feed: Feed) -> Fix | None:
    built = feed.loaders[0].built
    # The sampler needs a started group, and an evaluation would get only a share too.
    if not job.is_in_ranks(built.site) or _builds_other_loaders(job, built.site):
        return None
    samplers = samplers_of(built)
    edits = _in_its_place(target, job, samplers) if samplers else _added(target, job, built)
    note = "Give each rank its share. An epoch then has fewer steps, which a schedule may count."
    return Fix("unsafe", note, tuple(dict.fromkeys(edits))) if edits else None


def _in_its_place(target: Target, job: Job, samplers: tuple[Value, ...]) -> list[Edit]:
    """For `RandomSampler(dataset)` and `SequentialSampler(dataset)`."""
    if len(samplers) > 1 or type(samplers[0]) is not TorchSampler:
        return []
    old, source = samplers[0].built, target.source
    if not (target.holds(old.site) and job.is_in_ranks(old.site)) or old.node.keywords:
        return []
    if len(old.node.args) != 1 or not syntax.is_pure(old.node.args[0]):
        return []
    is_shuffled = old.function == "RandomSampler"
    new, edits = _sampler(
        job, old.site, source.segment(old.node.args[0]), is_shuffled, source.segment(old.node)
    )
    return [*edits, *rewrite.replace(source, old.node, new)]


def _added(target: Target, job: Job, built: Event) -> list[Edit]:
    source, dataset = target.source, built.operand("dataset")
    is_shuffled = built.constant("shuffle", False)
    if dataset is None or is_shuffled is ... or len(built.node.args) > 2:
        return []
    edits: list[Edit] = []
    shuffle = next((k for k in built.node.keywords if k.arg == "shuffle"), None)
    if not (sampler := _forgotten_sampler(job, built.site, dataset[0])):
        name = source.segment(dataset[0])
        if not syntax.is_pure(dataset[0]):
            statement = syntax.parents_of(source, built.node)[-1]
            if not isinstance(statement, ast.Assign) or not rewrite.stands_alone(source, statement):
                return []
            if target.file.mentions("dataset") or dataset[0].lineno != dataset[0].end_lineno:
                return []
            edits += rewrite.insert_before(source, statement, f"dataset = {name}")
            edits += rewrite.replace(source, dataset[0], name := "dataset")
        sampler, imports = _sampler(job, built.site, name, bool(is_shuffled), "None")
        edits += imports
        if shuffle and is_shuffled and not job.has_started(built.site):
            started, _ = spelling.spell(built.site, _STARTED)
            edits += rewrite.replace(source, shuffle.value, f"not {started}()")
            shuffle = None
    if shuffle:
        return [*edits, Edit(*source.span(shuffle), f"sampler={sampler}")]
    return [*edits, *rewrite.add_argument(source, built.node, f"sampler={sampler}")]


def _sampler(
    job: Job, site: Site, dataset: str, is_shuffled: bool, alone: str
) -> tuple[str, list[Edit]]:
    """A new sampler, and its imports. A run that may have no ranks keeps `alone`."""
    is_imported = site.file.dotted(ast.Name("DistributedSampler")).startswith("torch.")
    package = "torch.utils.data.distributed" if is_imported else "torch.utils.data"
    function, imports = spelling.spell(site, f"{package}.DistributedSampler")
    sampler = f"{function}({dataset}{'' if is_shuffled else ', shuffle=False'})"
    if job.has_started(site):
        return sampler, imports
    started, more = spelling.spell(site, _STARTED)
    return f"{sampler} if {started}() else {alone}", [*imports, *more]


def _builds_other_loaders(job: Job, site: Site) -> bool:
    if any(hasattr(node, "generators") for node in local_parents(site)):
        return True
    return (
        site.function is not None
        and len(list(job.mentions(site.function.name))) > 1
        and site.function.name != "__init__"
    )


def _forgotten_sampler(job: Job, loader: Site, dataset: ast.expr) -> str:
    """The variable of one that was made for this dataset just before."""
    for sampler in distributed_samplers(job):
        made, given = sampler.built.site, sampler.built.operand("dataset")
        statement = local_parents(made)[-2]
        if given and syntax.same_code(given[0], dataset) and isinstance(statement, ast.Assign):
            if statement in rank_code.block_of(loader.file.source, rank_code.statement_at(loader)):
                if made.order < loader.order:
                    return loader.file.source.segment(statement.targets[0])
    return ""


_LOADER = "loader = torch.utils.data.DataLoader(data, 8, {})\n"
_DATA = "data = torch.utils.data.TensorDataset(torch.ones(64, 4))\n"
_LOOP = "for (x,) in loader:\n    model(x.cuda()).sum().backward()\n"

RULE = Rule(
    code=CODE,
    name="data-not-shared",
    severity="portability",
    summary="Every rank trains on all the data, as the loader has no DistributedSampler.",
    why=(
        "DistributedDataParallel averages gradients, and does not split batches. With the same "
        "order on every rank, all GPUs compute the same step. With different orders, an epoch "
        "passes over the data once for each rank."
    ),
    fix_safety="Unsafe: an epoch gets fewer steps, and the samples come in another order.",
    before=example(SELECT, WRAP, _DATA, _LOADER.format("shuffle=True"), _LOOP),
    after=example(
        SELECT,
        WRAP,
        _DATA,
        _LOADER.format("sampler=torch.utils.data.DistributedSampler(data)"),
        _LOOP,
    ),
    check=check,
)
