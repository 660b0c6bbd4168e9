"""DPF507: the GPUs' losses are merged into another number than the whole batch's."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dpfix.analysis.domain.values import constant_of
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.per_gpu import Output, PerGpu, PerGpuUse, per_gpu
from dpfix.source.edits import Edit
from dpfix.transforms.diagnostic import Diagnostic, Fix
from dpfix.transforms.rule import Rule
from dpfix.transforms.splitting.reducing import MASKED_ADVICE, helper_for, merge_for
from dpfix.transforms.target import Related, Target, quoted

CODE = "DPF507"


def check(target: Target) -> Iterable[Diagnostic]:
    by_node: dict[ast.AST, list[tuple[PerGpu, PerGpuUse]]] = defaultdict(list)
    for run in per_gpu(target.program, target.calling_scripts):
        for use in run.reductions:
            if target.holds(use.site) and use.purpose in ("mean", "sum"):
                by_node[use.site.node].append((run, use))
    return [diagnostic for group in by_node.values() for diagnostic in _report(target, group)]


def _report(target: Target, group: list[tuple[PerGpu, PerGpuUse]]) -> Iterator[Diagnostic]:
    for run, use in group:
        outputs = [entry.output for entry in use.entries]
        faulty = [(o, problem) for o in outputs if (problem := _problem(o, use.purpose))]
        if not faulty or run.is_weighted(use) or _may_be_made_up_for(run, use, faulty[0][0]):
            continue
        output, problem = faulty[0]
        if run.trains(use) or output.reduction.is_a_loss:
            related: list[Related] = [
                (output.reduction.site, "each GPU reduces its part here"),
                (output.call.site, "gathered here"),
            ]
            fix = _fix(target, use, [entry.output for _, use in group for entry in use.entries])
            message = f"{quoted(use.site)} {problem}"
            advice = "" if fix else MASKED_ADVICE
            yield target.report(CODE, use.site, message, related=related, fix=fix, advice=advice)
            return


def _may_be_made_up_for(run: PerGpu, use: PerGpuUse, output: Output) -> bool:
    """As in `loss.mean() / count.mean()`, `loss.sum() / 2` or `loss.mean() * len(gpus)`."""
    is_off_by_a_factor = "sum" in (use.purpose, output.reduction.kind)
    return any(
        any(term.gathered for term in factor.history())
        or (use.purpose, operation) == ("sum", "div")
        or (is_off_by_a_factor and constant_of(factor.value) is ...)
        for operation, factor in run.factors(use)
    )


def _problem(output: Output, applied: str) -> str:
    kind = output.reduction.kind
    if applied == "sum":
        is_a_mean = kind in ("mean", "masked")
        return "adds up the GPUs' means, so the loss grows with their number" if is_a_mean else ""
    if kind == "sum":
        return "averages the GPUs' sums, so the loss shrinks with their number"
    if kind == "masked":
        return "weighs the GPUs' means alike, though each counts a different number of items"
    if kind == "mean" and (rows := output.uneven_batch):
        return f"weighs the GPUs' means alike, though a batch of {rows} does not divide evenly"
    return ""


def _fix(target: Target, use: PerGpuUse, outputs: list[Output]) -> Fix | None:
    """Every value that passes here has to need the same reduction."""
    merge, *others = (merge_for(output, use.site) for output in outputs)
    call, source = use.site.node, target.source
    if (
        merge is None
        or any(other != merge for other in others)
        or (merge.risk and not merge.helper)
    ):
        return None
    (start, end), (inner_start, inner_end) = source.span(call), source.span(use.operand.node)
    assert isinstance(call, ast.Call)
    is_plain = isinstance(use.operand.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    if merge.helper:
        if len(call.args) + len(call.keywords) != (use.operand.node in call.args):
            return None
        # The call's own parentheses stay, with any comment in them.
        weights = merge.conversion.after.removesuffix(")")
        if call.args:
            edits = [
                Edit(*source.span(call.func), merge.helper),
                Edit(inner_end, inner_end, weights),
            ]
        else:
            func_end = source.span(call.func)[1]
            dot, opening = source.text.rindex(".", 0, func_end), source.text.index("(", func_end)
            edits = [Edit(start, start, merge.conversion.before), Edit(dot, opening + 1, weights)]
        edits += helper_for(merge, use.site)
    elif isinstance(call.func, ast.Attribute):
        name_end = source.span(call.func)[1]
        edits = [
            Edit(name_end - len(call.func.attr), name_end, merge.conversion.after.strip(".()"))
        ]
    elif is_plain and syntax.last_name(call.func) == "sum":
        edits = [Edit(start, inner_start, ""), Edit(inner_end, end, merge.conversion.after)]
    else:
        return None
    risk = (
        "The loss and its gradients become those of one GPU, so a tuned learning rate may be off."
    )
    return Fix("unsafe", f"{merge.note} {risk} {merge.risk}".strip(), tuple(edits))


RULE = Rule(
    code=CODE,
    name="biased-reduction",
    summary="The GPUs' losses are merged into another number than the whole batch's.",
    why=(
        "Each replica reduces its own part of the batch. The mean of their means is the batch's "
        "only if they count equally many items, which masked tokens, class weights and a batch "
        "that does not divide evenly rule out. The mean of sums, and the sum of means, are off by "
        "the number of GPUs. Nothing raises. A plain `.mean()` of means is not reported unless "
        "something shows that the weights differ."
    ),
    fix_safety=(
        "Unsafe, because results on several GPUs change. The reduction becomes `.sum()`, `.mean()` "
        "or a small function that weighs each GPU's value. There is no fix where the caller "
        "cannot tell how many items each GPU counted."
    ),
    before="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return (self.fc(x) - x).pow(2).sum()


model = nn.DataParallel(Net().cuda())
model(torch.ones(8, 4)).mean().backward()
""",
    after="""\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return (self.fc(x) - x).pow(2).sum()


model = nn.DataParallel(Net().cuda())
model(torch.ones(8, 4)).sum().backward()
""",
    check=check,
)
