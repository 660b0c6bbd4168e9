"""What in a loss would come out differently if each rank had only its share of the batch."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.across_samples import sample_mixings
from dpfix.analysis.training.shares import Shares, loss_calls, reduced_dims

_PER_RANK = "would be taken over each rank's share"
_MIXINGS = {
    "pairs": "would pair each sample only with those of its own rank",
    "statistic": f"is a statistic of the batch, and {_PER_RANK}",
    "partner": "would find each sample a partner only among those of its own rank",
}
_MASKED = "is a mean over as many items as the data selects, so the ranks would not weigh the same"
_SEQUENCE_LAYERS = (
    *torch_api.RECURRENT,
    "MultiheadAttention",
    "TransformerEncoderLayer",
    "Transformer",
)


@dataclass(frozen=True)
class Doubt:
    site: Site
    problem: str
    """Follows the site's code in a sentence."""
    advice: str
    is_final: bool = False
    """There is no fix, not even an unsafe one."""


def doubts_about(shares: Shares, feeding: list[Site]) -> Iterator[Doubt]:
    accept = "If that is close enough, use --unsafe-fixes."
    classes = {s.function.owner for s in feeding if s.function and s.function.name == "forward"}
    program = shares.flow.code.program
    for path in filter(None, (program.forward(cls) for cls in classes if cls)):
        for mixing in sample_mixings(program, path):
            yield Doubt(mixing.site, _MIXINGS[mixing.kind], accept)
    for site in feeding:
        if problem := _problem(shares, site):
            yield Doubt(site, problem, accept)


def _problem(shares: Shares, site: Site) -> str:
    node, flow = site.node, shares.flow
    if isinstance(node, ast.BinOp):
        if isinstance(node.op, ast.Div) and shares.scaling(site.at(node.right)).is_sum:
            return f"divides by a sum over the batch, which {_PER_RANK}"
        return _pairing(shares, site, [node.left, node.right]) * isinstance(node.op, ast.MatMult)
    if not isinstance(node, ast.Call):
        return ""
    if any(kind == "masked" for _, kind in loss_calls(flow, site, node)):
        return _MASKED
    name = syntax.last_name(node.func)
    is_method = isinstance(node.func, ast.Attribute) and not site.file.dotted(node.func)
    operands = [getattr(node.func, "value", node)] * is_method + node.args
    if name in ("mm", "matmul"):
        return _pairing(shares, site, operands)
    if flow.code.is_in_a_layer(site) or not operands:
        return ""
    if name in ("mean", "std", "var") and shares.is_from_the_batch(site.at(operands[0])):
        dims = reduced_dims(node, [*operands])
        is_stacked = syntax.last_name(getattr(operands[0], "func", None)) == "stack"
        if (0 in dims and not is_stacked) or (name != "mean" and not dims):
            return _MIXINGS["statistic"]
        if not dims and any(map(_is_masked, flow.identities(site.at(operands[0])))):
            return _MASKED
    if name == "randperm" and any(map(shares.is_rows, flow.identities(site.at(operands[0])))):
        return _MIXINGS["partner"]
    return ""


def _is_masked(site: Site) -> bool:
    node = site.node
    is_selected = syntax.last_name(getattr(node, "func", None)) == "masked_select"
    return is_selected or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Compare))


def _pairing(shares: Shares, site: Site, operands: list[ast.expr]) -> str:
    """`a @ b.t()`, where both come from the batch."""
    made = [s for operand in operands[1:2] for s in shares.flow.identities(site.at(operand))]
    is_turned = any(syntax.last_name(getattr(s.node, "func", s.node)) in ("t", "T") for s in made)
    is_paired = is_turned and all(shares.is_from_the_batch(site.at(o)) for o in operands[:2])
    return _MIXINGS["pairs"] if is_paired else ""


def time_major_layer(shares: Shares) -> Site | None:
    for site, call in shares.flow.code.calls(*_SEQUENCE_LAYERS):
        if site.file.dotted(call.func).startswith("torch.nn."):
            if syntax.literal(syntax.keyword(call, "batch_first"), False) is False:
                return site
    return None
