"""DPF602: every rank trains on all the data."""

import ast
from collections.abc import Iterator
from functools import partial

from dpfix.analysis.domain.events import Event
from dpfix.analysis.domain.values import Site, Value
from dpfix.analysis.graph.control import local_parents
from dpfix.analysis.libraries.distributed.processes import TorchSampler
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.ranks.jobs import DdpJob
from dpfix.analysis.queries.ranks.loops import (
    LoaderLoop,
    distributed_samplers,
    loader_loops,
    reads_all_data,
    samplers_of,
)
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.edits import members, rewrite, spelling
from dpfix.transforms.edits.attempts import NoFixError, attempt
from dpfix.transforms.ranks import rank_code
from dpfix.transforms.ranks.each_job import for_each_job
from dpfix.transforms.ranks.examples import SELECT, WRAP, example
from dpfix.transforms.rule import Rule
from dpfix.transforms.splitting import callers
from dpfix.transforms.target import Target

CODE = "DPF602"
_STARTED = "torch.distributed.is_initialized"


def check(target: Target, job: DdpJob) -> Iterator[Diagnostic]:
    for loader_loop in loader_loops(job):
        built = loader_loop.loaders[0].built
        if target.holds(built.site) and reads_all_data(job, loader_loop):
            advice = "Give it `sampler=DistributedSampler(dataset)`."
            fix, advice = attempt(partial(_fix, target, job, loader_loop), advice)
            message = "every rank trains on all of this loader's data, and not on a share of it"
            related = [(loader_loop.call.site, "trained here")]
            yield target.report(CODE, built.site, message, related=related, fix=fix, advice=advice)


def _fix(target: Target, job: DdpJob, loader_loop: LoaderLoop) -> Fix:
    built = loader_loop.loaders[0].built
    if not job.is_in_ranks(built.site):
        raise NoFixError("the loader may be built before the ranks start")
    if len(loader_loop.loaders) > 1 or _builds_other_loaders(job, built.site):
        raise NoFixError("another loader, such as an evaluation's, might get only a share too")
    samplers = samplers_of(built)
    edits = (
        _replace_sampler(target, job, samplers) if samplers else _add_sampler(target, job, built)
    )
    note = "Give each rank its share. An epoch then has fewer steps, which a schedule may count."
    return Fix("unsafe", note, tuple(dict.fromkeys(edits)))


def _replace_sampler(target: Target, job: DdpJob, samplers: tuple[Value, ...]) -> list[Edit]:
    """Replace `RandomSampler(dataset)` or `SequentialSampler(dataset)`."""
    old = samplers[0].built if len(samplers) == 1 and type(samplers[0]) is TorchSampler else None
    if not (old and target.holds(old.site) and job.is_in_ranks(old.site)):
        raise NoFixError("the loader has a sampler of its own")
    if old.node.keywords or len(old.node.args) != 1 or not syntax.is_pure(old.node.args[0]):
        raise NoFixError("the loader's sampler takes more than a dataset's name")
    dataset, alone = map(target.source.segment, (old.node.args[0], old.node))
    new, edits = _sampler(job, old.site, dataset, old.function == "RandomSampler", alone)
    return [*edits, *rewrite.replace(target.source, old.node, new)]


def _add_sampler(target: Target, job: DdpJob, built: Event) -> list[Edit]:
    """Pass a sampler, in place of `shuffle=` if there is that."""
    source, dataset = target.source, built.operand("dataset")
    is_shuffled = built.constant("shuffle", False)
    if dataset is None or is_shuffled is ... or len(built.node.args) > 2:
        raise NoFixError("the loader's `shuffle` is no constant keyword")
    edits: list[Edit] = []
    shuffle = next((k for k in built.node.keywords if k.arg == "shuffle"), None)
    if not (sampler := _forgotten_sampler(job, built.site, dataset[0])):
        name, edits = callers.named(built.site, dataset[0], "dataset", "train_data")
        edits += rewrite.replace(source, dataset[0], name) if edits else []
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
    job: DdpJob, site: Site, dataset: str, is_shuffled: bool, alone: str
) -> tuple[str, list[Edit]]:
    """Return code for a new sampler, and its imports. A run with no ranks gets `alone`."""
    is_imported = site.file.dotted(ast.Name("DistributedSampler")).startswith("torch.")
    package = "torch.utils.data.distributed" if is_imported else "torch.utils.data"
    function, imports = spelling.spell(site, f"{package}.DistributedSampler")
    sampler = f"{function}({dataset}{'' if is_shuffled else ', shuffle=False'})"
    if job.has_started(site):
        return sampler, imports
    started, more = spelling.spell(site, _STARTED)
    return f"{sampler} if {started}() else {alone}", [*imports, *more]


def _builds_other_loaders(job: DdpJob, site: Site) -> bool:
    """Return whether the call is in a comprehension, or in a function with several callers."""
    if any(hasattr(node, "generators") for node in local_parents(site)):
        return True
    name = site.function.name if site.function else ""
    return name not in ("", "__init__") and len(list(job.mentions(name))) > 1


def _forgotten_sampler(job: DdpJob, loader: Site, dataset: ast.expr) -> str:
    """Find the variable of a sampler that was made for this dataset, and never passed."""
    for sampler in distributed_samplers(job):
        made, given = sampler.built.site, sampler.built.operand("dataset")
        statement = local_parents(made)[-2]
        if given and syntax.same_code(given[0], dataset) and isinstance(statement, ast.Assign):
            if statement in members.block_of(loader.file.source, rank_code.statement_at(loader)):
                if made.order < loader.order:
                    return loader.file.source.segment(statement.targets[0])
    return ""


_LOOP = """\
data = torch.utils.data.TensorDataset(torch.ones(64, 4))
loader = torch.utils.data.DataLoader(data, 8, {})
for (x,) in loader:
    model(x.cuda()).sum().backward()
"""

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
    before=example(SELECT, WRAP, _LOOP.format("shuffle=True")),
    after=example(SELECT, WRAP, _LOOP.format("sampler=torch.utils.data.DistributedSampler(data)")),
    check=for_each_job(check),
)
