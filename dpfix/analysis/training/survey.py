"""Everything that sharing a script's batches among ranks has to take care of."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from dpfix.analysis.domain.values import Site
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.project.scopes import File
from dpfix.analysis.training.batches import Batches, batches_of, carried_state, is_a_loader
from dpfix.analysis.training.code import Code
from dpfix.analysis.training.decisions import Decisions
from dpfix.analysis.training.doubts import Doubt, doubts_about, time_major_layer
from dpfix.analysis.training.files import FileUse, file_uses, opens_to_write
from dpfix.analysis.training.flow import Flow
from dpfix.analysis.training.gpus import gpu_choices, visibility_settings
from dpfix.analysis.training.readings import Reading, batch_sizes, readings
from dpfix.analysis.training.shares import Shares
from dpfix.analysis.training.spans import Span, spans_in

_LAUNCHERS = ("init_process_group", "DistributedDataParallel", "Accelerator", "Fabric")
_OTHER_SYSTEMS = ("horovod", "deepspeed", "lightning", "pytorch_lightning", "ray", "accelerate")
_ADAPTIVE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad")
_STAY = "Keep this program on one GPU, or migrate it by hand."


@dataclass
class TrainingProgram:
    code: Code
    losses: list[tuple[Site, bool]] = field(default_factory=list)
    """What each backward pass starts from, and whether that is a sum over the batch."""
    batches: list[Batches] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    batch_sizes: list[Site] = field(default_factory=list)
    files: list[tuple[Site, ast.Call, FileUse]] = field(default_factory=list)
    gpus: list[Site] = field(default_factory=list)
    visibility: list[Site] = field(default_factory=list)
    tests: list[tuple[Site, bool]] = field(default_factory=list)
    metrics: list[Site] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def training_program(program: Program, script: File, helper: str) -> TrainingProgram | None:
    """None for a file that trains nothing, or that starts processes of its own already."""
    code = Code(program, script, left_out=helper)
    packages = {site.file.dotted(call.func).partition(".")[0] for site, call in code.calls()}
    if code.calls(*_LAUNCHERS) or not packages.isdisjoint(_OTHER_SYSTEMS):
        return None
    found, flow = TrainingProgram(code), Flow(code)
    passes = list(_backward_passes(flow))
    if not passes:
        found.doubts += _training_out_of_sight(code)
        return found if found.doubts else None
    batches = {b.loop.node: b for site, loss in passes for b in batches_of(flow, site, loss)}
    found.batches = list(batches.values())
    if not batches:
        problem = "is fed by no loop over batches that dpfix can find, so it has no batch to share"
        found.doubts.append(Doubt(passes[0][0], problem, _STAY, is_final=True))
        return found
    shares = Shares(flow, {root for batch in found.batches for root in batch.roots})
    trained = list({s.node: s for _, loss in passes for s in shares.feeding(loss)}.values())
    _size_by_share(found, shares, trained)
    # Noise that has a row for each sample is a part of the batch.
    shares = Shares(flow, shares.roots | {site.node for site in found.batch_sizes})
    found.spans = list(spans_in(shares, trained))
    sums = {span.site.node for span in found.spans if span.kind.startswith(("sum", "mean"))}
    shares = Shares(flow, shares.roots, sums)
    found.losses = [(loss, shares.scaling(loss).is_sum) for _, loss in passes]
    found.readings = readings(shares, trained)
    found.files = list(file_uses(flow))
    found.gpus = gpu_choices(flow)
    found.visibility = list(visibility_settings(flow))
    _agree(found, shares, [site for site, _ in passes])
    found.doubts += [*_obstacles(found, shares), *doubts_about(shares, trained, found.spans)]
    return found


def _backward_passes(flow: Flow) -> Iterator[tuple[Site, Site]]:
    for site, call in flow.code.calls("backward"):
        if site.file.dotted(call.func) == "torch.autograd.backward" and call.args:
            yield site, site.at(call.args[0])
        elif isinstance(call.func, ast.Attribute):
            # `self.backward()` and `trainer.backward(loss)` are methods that hold the pass.
            receiver = site.at(call.func.value)
            if not (syntax.is_self(receiver.node) or flow.modules(receiver)):
                yield site, receiver


def _training_out_of_sight(code: Code) -> list[Doubt]:
    """A script that makes an optimizer or a trainer does train."""
    signs = [
        site
        for site, call in code.calls()
        if site.file.dotted(call.func).startswith("torch.optim.")
        or syntax.last_name(call.func).endswith(
            ("Trainer", "zero_grad", "create_supervised_trainer")
        )
    ]
    problem = "trains a model, but no backward pass is in the files that the script imports"
    return [Doubt(site, problem, _STAY, is_final=True) for site in signs[:1]]


def _size_by_share(found: TrainingProgram, shares: Shares, trained: list[Site]) -> None:
    code, loops = found.code, {batches.loop.node for batches in found.batches}
    in_steps = (s for s in code.sites if _is_a_step(code, s, loops))
    sizes = {site.node: site for site in batch_sizes(shares, [*trained, *in_steps])}.values()
    passed = {site.node for site in sizes}
    for site in sizes:
        if not passed.isdisjoint(step.node for step in shares.feeding(site)[1:]):
            continue  # Its caller passes a size that is shared out already.
        if site.function and site.function.name == "__init__" and code.is_in_a_layer(site):
            advice = "Take the size from the input, as `dpfix --assume-wrapped --fix` does."
            found.doubts.append(
                Doubt(site, "is the size of the whole batch", advice, is_final=True)
            )
        else:
            found.batch_sizes.append(site)


def _is_a_step(code: Code, site: Site, loops: set[syntax.Located]) -> bool:
    """In a training loop, and in no evaluation within it."""
    child: ast.AST = site.node
    for parent in code.around(site.node):
        if parent in loops:
            return isinstance(child, ast.stmt)
        if isinstance(parent, ast.For | ast.With):
            return False
        child = parent
    return False


def _agree(found: TrainingProgram, shares: Shares, backwards: list[Site]) -> None:
    meetings = [reading.site for reading in found.readings]
    meetings += (site for site, _, use in found.files if use in ("load", "read", "download"))
    meetings += (
        site for site, call, use in found.files if use == "open" and not opens_to_write(call, 1)
    )
    meetings += (site for b in found.batches for site in (*b.iterables, *b.expressions))
    decisions = Decisions(shares, meetings, backwards)
    found.tests, found.metrics = list(decisions.tests()), list(decisions.metrics())


def _obstacles(found: TrainingProgram, shares: Shares) -> Iterator[Doubt]:
    code, flow = found.code, shares.flow
    for batches in found.batches:
        if site := carried_state(flow, batches):
            problem = (
                "carries state from batch to batch, and a rank would see only its share of each"
            )
            yield Doubt(site, problem, _STAY, is_final=True)
        for loader in (made for site in batches.iterables for made in flow.identities(site)):
            if _gives_single_samples(loader):
                problem = "gives one sample at a time, so there is no batch to share"
                yield Doubt(loader, problem, "Train on larger batches.", is_final=True)
        is_sliced = batches.expressions or not all(is_a_loader(flow, s) for s in batches.iterables)
        if is_sliced and (layer := time_major_layer(shares)):
            problem = (
                "has its batch in dim 1, but batches that no DataLoader makes are cut on dim 0"
            )
            yield Doubt(
                layer, problem, "If the batches do have their samples first, use --unsafe-fixes."
            )
    yield from _sums(found, shares)
    if not code.calls("step"):
        problem = "has no optimizer's step, which is how the ranks know what to keep equal"
        yield Doubt(
            found.losses[0][0], problem, "Use an optimizer of `torch.optim`.", is_final=True
        )
    for site, call in code.calls():
        is_optimizer = site.file.dotted(call.func).startswith("torch.optim.") and call.args
        if is_optimizer and isinstance(call.args[0], ast.List) and shares.is_from_the_batch(site):
            problem = "trains values of the batch's own, which the ranks must not average"
            yield Doubt(site, problem, _STAY, is_final=True)
        if problem := _unsupported(site, call):
            yield Doubt(site, problem, _STAY, is_final=True)


def _gives_single_samples(loader: Site) -> bool:
    call = loader.node
    if not isinstance(call, ast.Call) or syntax.last_name(call.func) != "DataLoader":
        return False
    is_open = any(keyword.arg in (None, "batch_sampler") for keyword in call.keywords)
    return not is_open and syntax.literal(syntax.argument(call, 1, "batch_size"), 1) == 1


def _sums(found: TrainingProgram, shares: Shares) -> Iterator[Doubt]:
    """An adaptive optimizer takes the same step whether or not a sum has been told from a mean."""
    names = [site.file.dotted(call.func) for site, call in found.code.calls()]
    optimizers = [n for n in names if n.startswith("torch.optim.") and "lr_scheduler" not in n]
    is_adaptive = bool(optimizers) and all(name.endswith(_ADAPTIVE) for name in optimizers)
    for loss, _ in found.losses:
        scaling = shares.scaling(loss)
        if scaling.kind == "mixed" or (scaling.is_sum and _has_other_term(shares, loss)):
            problem = "is a sum over the batch beside another term, and no one factor suits both"
            yield Doubt(scaling.site or loss, problem, "Divide the sum by the batch's rows.")
        elif scaling.is_sum and not is_adaptive:
            problem = (
                "sums over the batch, so averaging the ranks' gradients would shrink each step"
            )
            advice = (
                "--unsafe-fixes adds them up instead, which is right if all of the loss is a sum."
            )
            yield Doubt(scaling.site or loss, problem, advice)


def _has_other_term(shares: Shares, loss: Site) -> bool:
    """A penalty on the weights, or a ratio, which every rank has whole."""
    terms = shares.flow.feeding(loss, lambda s: s.node in shares.roots or shares.reduces_here(s))
    names = {syntax.last_name(getattr(term.node, "func", term.node)) for term in terms}
    has_weights = not names.isdisjoint(("parameters", "named_parameters", "weight"))
    return has_weights or any(term.node in shares.whole for term in terms)


def _unsupported(site: Site, call: ast.Call) -> str:
    dotted = site.file.dotted(call.func)
    if dotted.endswith("optim.LBFGS"):
        return "searches by the loss, which would differ from rank to rank"
    if (
        dotted.startswith("torch.nn.Embedding")
        and syntax.literal(syntax.keyword(call, "sparse")) is True
    ):
        return "has sparse gradients, which NCCL cannot add up"
    if dotted.startswith("torch.utils.checkpoint."):
        if syntax.literal(syntax.keyword(call, "use_reentrant")) is not False:
            return "hides its weights from DistributedDataParallel unless `use_reentrant=False`"
    return ""
