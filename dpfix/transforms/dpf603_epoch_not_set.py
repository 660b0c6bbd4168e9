"""DPF603: a DistributedSampler that is never told the epoch."""

import ast
from collections.abc import Iterable, Iterator

from dpfix.analysis import (
    Feed,
    Job,
    Loader,
    Site,
    TorchSampler,
    feeds_of,
    implies,
    jobs_using,
    syntax,
    unchanging_samplers,
)
from dpfix.transforms.ddp_examples import SELECT, WRAP, example
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.fixes import rewrite, spelling
from dpfix.transforms.rule import Rule
from dpfix.transforms.target import Target, once_per_node

CODE = "DPF603"


def check(target: Target) -> Iterable[Diagnostic]:
    jobs = jobs_using(target.program, target.file)
    return once_per_node(report for job in jobs for report in _reports(target, job))


def _reports(target: Target, job: Job) -> Iterator[Diagnostic]:
    for feed in feeds_of(job):
        for loader, sampler in unchanging_samplers(job, feed):
            if target.holds(sampler.built.site):
                fix = _fix(target, feed, loader)
                yield target.report(
                    CODE,
                    sampler.built.site,
                    "nothing calls this sampler's `set_epoch`, so every epoch has the same batches",
                    related=[(feed.outer[0], "the epochs are here")],
                    fix=fix,
                    advice="" if fix else "Call `sampler.set_epoch(epoch)` as each epoch starts.",
                )


def _fix(target: Target, feed: Feed, loader: Loader) -> Fix | None:
    epochs, made = feed.outer[0], loader.built.site
    loop, source = epochs.node, epochs.file.source
    statement = syntax.parents_of(made.file.source, made.node)[-1]
    if not (isinstance(loop, ast.For) and isinstance(loop.target, ast.Name)):
        return None
    if syntax.last_name(getattr(loop.iter, "func", None)) not in ("range", "trange"):
        return None
    if not isinstance(statement, ast.Assign) or not _is_in_scope(
        statement.targets[0], made, epochs
    ):
        return None
    first = loop.body[0]
    if first.lineno == loop.lineno or getattr(first, "decorator_list", None):
        return None
    sampler = f"{source.segment(statement.targets[0])}.sampler"
    lines = [f"{sampler}.set_epoch({loop.target.id})"]
    is_certain = type(loader.built["sampler"]) is TorchSampler and len(feed.loaders) == 1
    if not (is_certain and implies(epochs.branch, made.branch)):
        test = f"if hasattr({sampler}, {spelling.string(epochs, 'set_epoch')}):"
        lines = [test, rewrite.indentation_step(source, first) + lines[0]]
    note = "Shuffle anew in each epoch. Seeded results change from the second epoch on."
    return target.fix("unsafe", note, [(epochs.file, rewrite.insert_before(source, first, *lines))])


def _is_in_scope(variable: ast.expr, made: Site, epochs: Site) -> bool:
    """Whether the variable that was given the loader still holds a loader in the epochs' loop."""
    if made.file is not epochs.file:
        return False
    owners = [site.function and site.function.owner for site in (made, epochs)]
    if isinstance(variable, ast.Attribute) and syntax.is_self(variable.value):
        scope = owners[0].node if owners[0] and owners[0] is owners[1] else None
        if scope is None:
            return False
    elif isinstance(variable, ast.Name) and made.function is epochs.function:
        scope = None
    else:
        return False
    within = scope or (made.function.node if made.function else None)
    stores = (m for m in made.file.mentions(syntax.last_name(variable), within) if m.is_store)
    values = (getattr(getattr(store.parent, "value", None), "func", None) for store in stores)
    return all(
        value and syntax.same_code(value, getattr(made.node, "func", made.node)) for value in values
    )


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
    fix_safety="Unsafe: seeded results change from the second epoch on.",
    before=example(SELECT, WRAP, _LOADER, _LOOP),
    after=example(SELECT, WRAP, _LOADER, "    loader.sampler.set_epoch(epoch)\n", _LOOP),
    check=check,
)
