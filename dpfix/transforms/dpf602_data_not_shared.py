"""DPF602: every rank trains on all the data."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import Feed, Job, feeds_of, implies, jobs_using, reads_all_data, syntax
from dpfix.source.edits import Edit
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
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
    """The sampler needs a started group, so the loader has to be built in one on every path."""
    built = feed.loaders[0].built
    dataset, source = built.operand("dataset"), target.source
    starts = (init.site for init in job.inits)
    if not any(s.order < built.site.order and implies(built.site.branch, s.branch) for s in starts):
        return None
    is_shuffled = built.constant("shuffle", False)
    if (
        dataset is None
        or built.operand("sampler")
        or is_shuffled is ...
        or len(built.node.args) > 2
    ):
        return None
    edits: list[Edit] = []
    name = source.segment(dataset[0])
    if not syntax.is_pure(dataset[0]):
        statement, name = syntax.parents_of(source, built.node)[-1], "dataset"
        if not isinstance(statement, ast.Assign) or not rewrite.stands_alone(source, statement):
            return None
        if target.file.mentions(name) or dataset[0].lineno != dataset[0].end_lineno:
            return None
        edits += rewrite.insert_before(source, statement, f"{name} = {source.segment(dataset[0])}")
        edits += rewrite.replace(source, dataset[0], name)
    sampler, imports = spelling.spell(built.site, "torch.utils.data.DistributedSampler")
    argument = f"sampler={sampler}({name}{'' if is_shuffled else ', shuffle=False'})"
    if old := next((k for k in built.node.keywords if k.arg == "shuffle"), None):
        edits.append(Edit(*source.span(old), argument))
    elif built.operand("shuffle"):
        return None
    else:
        edits += rewrite.add_argument(source, built.node, argument)
    note = "Give each rank its share. An epoch then has fewer steps, which a schedule may count."
    return Fix("unsafe", note, (*imports, *edits))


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
