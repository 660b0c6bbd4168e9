"""The operations by which a loss outside any layer combines different samples of a batch."""

import ast

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.training.shares import Shares, loss_calls, operands_of, reduced_dims

_RANKINGS = ("topk", "sort", "argsort", "kthvalue", "median", "quantile")
_ALONG_A_DIM = ("mean", "std", "var", "softmax", "log_softmax", "logsumexp", "cumsum", "normalize")


def mixing_at(shares: Shares, site: Site) -> str:
    """`pairs`, `statistic`, `ranking` or `partner`. Dim 0 is taken to be the batch."""
    node = site.node
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return "pairs" * _multiplies_rows(shares, [site.at(node.left), site.at(node.right)])
    if not isinstance(node, ast.Call) or not (operands := operands_of(site)):
        return ""
    name = syntax.last_name(node.func)
    if name in ("mm", "matmul"):
        return "pairs" * _multiplies_rows(shares, operands)
    if _has_own_rows_as_classes(shares, site, node):
        return "pairs"
    # Within a layer dim 0 may be time, and the interpreter knows better.
    if shares.flow.code.is_in_a_layer(site):
        return ""
    if name == "einsum":
        return "pairs" * _contracts_rows(shares, operands)
    if name == "eye":
        return "pairs" * any(map(shares.is_rows, shares.flow.identities(operands[0])))
    if name in ("cdist", "pdist"):
        return "pairs" * all(map(shares.is_from_the_batch, operands[:2]))
    return _along_the_batch(shares, site, name, operands)


def _along_the_batch(shares: Shares, site: Site, name: str, operands: list[Site]) -> str:
    if name not in (*_RANKINGS, *_ALONG_A_DIM, "roll", "flip"):
        return ""
    assert isinstance(site.node, ast.Call)
    first = operands[0]
    if not shares.is_from_the_batch(first) or _callee(first) == "stack":
        return ""
    if name in _ALONG_A_DIM:
        dims = reduced_dims(site)
        return "statistic" * (0 in dims or (name in ("std", "var") and not dims))
    given = syntax.keyword(site.node, "dim") or syntax.keyword(site.node, "dims")
    position = 1 if name in ("sort", "argsort", "median", "flip") else 2
    dim = given or next((operand.node for operand in operands[position:]), None)
    is_the_batch = any(getattr(d, "value", None) == 0 for d in getattr(dim, "elts", [dim]))
    if name in ("roll", "flip"):
        return "partner" * is_the_batch
    is_flat = any(_is_one_row(shares, made) for made in shares.flow.identities(first))
    return "ranking" * (is_flat or (is_the_batch and name not in ("sort", "argsort")))


def _callee(site: Site) -> str:
    return syntax.last_name(getattr(site.node, "func", None))


def _is_one_row(shares: Shares, site: Site) -> bool:
    """A loss for each sample, or a tensor that is flattened."""
    call = site.node
    if not isinstance(call, ast.Call):
        return False
    shape = [ast.unparse(argument) for argument in call.args]
    is_flat = (_callee(site), shape) in (("flatten", []), ("view", ["-1"]), ("reshape", ["-1"]))
    return is_flat or any(kind == "none" for _, kind in loss_calls(shares.flow, site, call))


def _multiplies_rows(shares: Shares, operands: list[Site]) -> bool:
    """`a @ b.t()`, where both come from the batch."""
    made = [s.node for operand in operands[1:2] for s in shares.flow.identities(operand)]
    is_turned = any(syntax.last_name(getattr(node, "func", node)) in ("t", "T") for node in made)
    return is_turned and all(map(shares.is_from_the_batch, operands[:2]))


def _contracts_rows(shares: Shares, operands: list[Site]) -> bool:
    """An einsum that gives the batch two different letters."""
    equation, *tensors = operands
    tensors = [t.at(n) for t in tensors for n in getattr(t.node, "elts", [t.node])]
    terms = str(getattr(equation.node, "value", "")).replace(" ", "").partition("->")[0].split(",")
    pairs = zip(terms, tensors, strict=False)
    return len({term[:1] for term, tensor in pairs if shares.is_from_the_batch(tensor)}) > 1


def _has_own_rows_as_classes(shares: Shares, site: Site, call: ast.Call) -> bool:
    """`cross_entropy(similarities, arange(batch))`: the other samples are the negatives."""
    if len(call.args) < 2 or not any(loss_calls(shares.flow, site, call)):
        return False
    return any(_callee(made) == "arange" for made in shares.flow.identities(site.at(call.args[1])))
