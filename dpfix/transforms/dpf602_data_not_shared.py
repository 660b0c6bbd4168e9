"""DPF602: every rank trains on all the data."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    Feed,
    Job,
    Site,
    distributed_samplers,
    feeds_of,
    jobs_using,
    local_parents,
    reads_all_data,
    syntax,
)
from dpfix.source.edits import Edit
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import ranks, rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF602"


def check(target: Target) -> Iterable[Diagnostic]:
    jobs = jobs_using(target.program, target.file)
    return once_per_node(report for job in jobs for report in _reports(target, job))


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
    built, source = feed.loaders[0].built, target.source
    dataset, is_shuffled = built.operand("dataset"), built.constant("shuffle", False)
    if (
        dataset is None
        or built.operand("sampler")
        or is_shuffled is ...
        or len(built.node.args) > 2
    ):
        return None
    # The sampler needs a started group, and an evaluation would get only a share too.
    if not job.is_in_ranks(built.site) or _builds_other_loaders(job, built.site):
        return None
    edits: list[Edit] = []
    if not (sampler := _forgotten_sampler(job, built.site, dataset[0])):
        name = source.segment(dataset[0])
        if not syntax.is_pure(dataset[0]):
            statement, name = syntax.parents_of(source, built.node)[-1], "dataset"
            if not isinstance(statement, ast.Assign) or not rewrite.stands_alone(source, statement):
                return None
            if target.file.mentions(name) or dataset[0].lineno != dataset[0].end_lineno:
                return None
            edits += rewrite.insert_before(
                source, statement, f"{name} = {source.segment(dataset[0])}"
            )
            edits += rewrite.replace(source, dataset[0], name)
        function, imports = spelling.spell(built.site, "torch.utils.data.DistributedSampler")
        sampler = f"{function}({name}{'' if is_shuffled else ', shuffle=False'})"
        edits += imports
        if not job.has_started(built.site):
            started, imports = spelling.spell(built.site, "torch.distributed.is_initialized")
            sampler += f" if {started}() else None" + f", shuffle=not {started}()" * bool(
                is_shuffled
            )
            edits += imports
    if old := next((k for k in built.node.keywords if k.arg == "shuffle"), None):
        edits.append(Edit(*source.span(old), f"sampler={sampler}"))
    else:
        edits += rewrite.add_argument(source, built.node, f"sampler={sampler}")
    note = "Give each rank its share. An epoch then has fewer steps, which a schedule may count."
    return Fix("unsafe", note, tuple(dict.fromkeys(edits)))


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
            if statement in ranks.block_of(loader.file.source, ranks.statement_at(loader)):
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
