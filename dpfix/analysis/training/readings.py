"""The numbers that a program takes from a batch: to log them, and to size other tensors."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis import hints
from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.training.batches import is_over_data
from dpfix.analysis.training.shares import Shares

_TO_NUMBER = {"item", "numpy", "tolist"}
_REPORTERS = {"print", "format", "update", "append", "info", "debug", "log", "add_scalar", "write"}
_SIZED = {
    *(torch_api.FACTORIES | torch_api.RANDOM_FACTORIES | torch_api.LEGACY_TYPES | torch_api.NEW),
    *("view", "reshape", "expand", "repeat", "resize_", "normal", "uniform", "choice", "Tensor"),
}


@dataclass(frozen=True)
class Reading:
    site: Site
    is_sum: bool


def readings(shares: Shares, trained: list[Site]) -> list[Reading]:
    """Where a mean, a sum or the rows of a share first leave the loss's computation."""
    code, in_loss = shares.flow.code, {site.node for site in trained}
    found: dict[ast.AST, Reading] = {}
    for site in code.sites:
        if site.node not in in_loss and _is_read(shares, site):
            if not (code.is_for_data(site) or code.is_in_a_layer(site)):
                if reading := _reading(shares, site, in_loss):
                    found[site.node] = reading
    return [
        reading
        for reading in found.values()
        if not any(step.node in found for step in shares.feeding(reading.site)[1:])
    ]


def _is_read(shares: Shares, site: Site) -> bool:
    """By its place alone: it is turned into a number, added up, or shown."""
    node = site.node
    if not isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return False
    if isinstance(node, ast.Call):
        name = syntax.last_name(node.func)
        if name in _TO_NUMBER or (name == "float" and node.args):
            return True
    elif not isinstance(node.ctx, ast.Load):
        return False
    child: ast.AST = node
    for parent in shares.flow.code.around(node):
        if isinstance(parent, ast.Call):
            return child is not parent.func and syntax.last_name(parent.func) in _REPORTERS
        if isinstance(parent, ast.Compare):
            sides = (parent.left, *parent.comparators)
            return any(
                hints.looks_like_batch_size(syntax.last_name(s)) for s in sides if s is not child
            )
        if isinstance(parent, ast.BinOp):
            if syntax.calls_in(parent, "item") or (
                isinstance(parent.left, ast.Constant) and isinstance(parent.op, ast.Mod)
            ):
                return True
        elif not isinstance(parent, ast.Tuple | ast.Dict | ast.keyword):
            return isinstance(parent, ast.AugAssign | ast.FormattedValue)
        child = parent
    return False


def _reading(shares: Shares, site: Site, in_loss: set[syntax.Located]) -> Reading | None:
    flow, scaling = shares.flow, shares.scaling(site)
    if scaling.kind == "constant" or scaling.degree not in (0, 1):
        return None
    feeding = shares.feeding(site)
    is_shared = any(step.node in shares.roots for step in feeding)
    # A function that evaluation calls too has to stay as it is.
    has_other_data = any(s.node not in shares.roots and _is_other_data(shares, s) for s in feeding)
    loops = (p for p in flow.code.around(site.node) if isinstance(p, ast.For | ast.comprehension))
    if (
        not is_shared
        or has_other_data
        or any(_is_per_sample(shares, site.at(loop.iter)) for loop in loops)
    ):
        return None
    if scaling.kind in ("reduced", "rows"):
        return Reading(site, scaling.degree == 1)
    return Reading(site, is_sum=False) if _is_a_loss(shares, site, in_loss) else None


def _is_per_sample(shares: Shares, iterable: Site) -> bool:
    name = syntax.last_name(getattr(iterable.node, "func", None))
    return name not in ("items", "values") and shares.is_from_the_batch(iterable)


def _is_other_data(shares: Shares, variable: Site) -> bool:
    loop = shares.flow.loop_of(variable)
    is_data = loop is not None and is_over_data(shares.flow, variable)
    return is_data and loop is not None and not shares.is_from_the_batch(variable.at(loop.iter))


def _is_a_loss(shares: Shares, site: Site, in_loss: set[syntax.Located]) -> bool:
    """A single number from the loss's own computation, of which nothing more is known."""
    node = site.node
    if not isinstance(node, ast.Call) or syntax.last_name(node.func) not in ("item", "float"):
        return False
    read = node.args[0] if node.args else getattr(node.func, "value", node)
    while isinstance(inner := getattr(read, "func", read), ast.Attribute) and inner.attr in (
        "detach",
        "data",
        "cpu",
    ):
        read = inner.value
    flow = shares.flow
    made = flow.identities(site.at(read))
    holders = filter(None, map(flow.dict_looped_over, made))
    return any(
        s.node in in_loss for s in (*made, *(s for h in holders for s in flow.identities(h)))
    )


def batch_sizes(shares: Shares, candidates: list[Site]) -> Iterator[Site]:
    """The setting for the batch's size, where it sizes a tensor such as noise, labels or state."""
    code = shares.flow.code
    loaders = (syntax.argument(call, 1, "batch_size") for _, call in code.calls("DataLoader"))
    names = {syntax.last_name(size) for size in loaders} - {""}
    for site in candidates:
        name = syntax.last_name(site.node) if isinstance(site.node, ast.expr) else ""
        is_loaded = isinstance(getattr(site.node, "ctx", None), ast.Load)
        if is_loaded and (name in names or hints.looks_like_batch_size(name)):
            if _sizes_a_tensor(shares, site) and not _is_measured(shares, site):
                yield site


def _is_measured(shares: Shares, site: Site) -> bool:
    made = (s.node for s in shares.flow.identities(site) if isinstance(s.node, ast.expr))
    return any(syntax.size_query(node)[0] for node in made)


def _sizes_a_tensor(shares: Shares, site: Site) -> bool:
    code = shares.flow.code
    for parent in code.around(site.node):
        if isinstance(parent, ast.Call):
            callees = code.callees(site, parent)
            makes_one = any(function.calls(*_SIZED) for function in callees)
            is_root = parent in shares.roots or any(p in shares.roots for p in code.around(parent))
            return not is_root and (makes_one or syntax.last_name(parent.func) in _SIZED)
        if not isinstance(parent, ast.Tuple | ast.List | ast.keyword | ast.BinOp):
            return False
    return False
