"""The steps of a loss that span the whole batch, and that the ranks can take together."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.training.shares import Shares, given_dims, loss_calls, operands_of

SpanKind = Literal["sum", "sum if scalar", "mean", "counted loss", "partners", "gathered"]

_NOT_LINEAR = {
    *("sqrt", "rsqrt", "log", "log10", "log1p", "exp", "pow", "square", "abs", "relu", "norm"),
    *("max", "maximum", "min", "minimum", "sigmoid", "tanh", "softplus"),
}
_MAKE_A_MASK = {"bool", "byte", "eq", "ne", "gt", "ge", "lt", "le", "nonzero", "isfinite"}


@dataclass(frozen=True)
class Span:
    site: Site
    kind: SpanKind
    step: Site
    """The operation that needs it."""


def spans_in(shares: Shares, trained: list[Site]) -> Iterator[Span]:
    """A step is left out unless all its parts are known, and all ranks are sure to reach them."""
    for site, find in product(trained, (_of_formula, _of_loss, _of_permutation)):
        spans = find(shares, site)
        if not any(_may_be_skipped(shares, span.site) for span in spans):
            yield from spans


def is_ratio_of_sums(shares: Shares, site: Site) -> bool:
    divisor = _divisor(shares, site)
    return divisor is not None and shares.scaling(divisor).is_sum


def _divisor(shares: Shares, site: Site) -> Site | None:
    """Of `a / b`, of `a.div(b)`, or for `a` in `a /= b`."""
    node, parent = site.node, shares.flow.code.parent(site.node)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        return site.at(node.right)
    if isinstance(parent, ast.AugAssign) and node is parent.target:
        return site.at(parent.value) if isinstance(parent.op, ast.Div) else None
    is_call = isinstance(node, ast.Call) and syntax.last_name(node.func) in ("div", "div_")
    return next(iter(operands_of(site)[1:]), None) if is_call else None


def is_not_linear(shares: Shares, site: Site) -> bool:
    """A function of a mean over the batch, such as its root, is not the mean of the ranks'."""
    node, operands = site.node, []
    if divisor := _divisor(shares, site):
        operands = [divisor]
    elif isinstance(node, ast.BinOp):
        left, right = site.at(node.left), site.at(node.right)
        is_product = isinstance(node.op, ast.Mult) and shares.scaling(left).kind == "reduced"
        if isinstance(node.op, ast.Pow) or is_product:
            operands = [left if isinstance(node.op, ast.Pow) else right]
    elif isinstance(node, ast.Call):
        if syntax.last_name(node.func) in _NOT_LINEAR or any(loss_calls(shares.flow, site, node)):
            operands = operands_of(site)
    scalings = (shares.scaling(operand) for operand in operands)
    return any(s.kind == "reduced" and s.site and not _dims_of(s.site) for s in scalings)


def is_counted_loss(shares: Shares, site: Site) -> bool:
    """A mean over as many items as the data selects, or by their classes' weights."""
    if not isinstance(site.node, ast.Call):
        return False
    kinds = {kind for _, kind in loss_calls(shares.flow, site, site.node)}
    scores = map(site.at, site.node.args[:1])
    return "masked" in kinds or ("mean" in kinds and any(is_selected(shares, s) for s in scores))


def is_selected(shares: Shares, site: Site) -> bool:
    """`x[y > 0]`, of which each rank has another number."""
    for made in shares.flow.identities(site):
        node = made.node
        if syntax.last_name(getattr(node, "func", None)) == "masked_select":
            return True
        if isinstance(node, ast.Subscript):
            rows = made.at(getattr(node.slice, "elts", [node.slice])[0])
            if any(map(_is_a_mask, shares.flow.identities(rows))) and shares.is_from_the_batch(
                rows
            ):
                return True
    return False


def _is_a_mask(site: Site) -> bool:
    node = site.node
    is_logical = isinstance(getattr(node, "op", None), ast.Invert | ast.BitAnd | ast.BitOr)
    is_made = syntax.last_name(getattr(node, "func", None)) in _MAKE_A_MASK
    return is_logical or is_made or isinstance(node, ast.Compare)


def is_permutation_of_rows(shares: Shares, site: Site) -> bool:
    node = site.node
    if not (isinstance(node, ast.Call) and node.args and syntax.last_name(node.func) == "randperm"):
        return False
    return any(map(shares.is_rows, shares.flow.identities(site.at(node.args[0]))))


def _of_formula(shares: Shares, formula: Site) -> list[Span]:
    """Once the ranks have added up its terms, each can apply it."""
    if not (is_ratio_of_sums(shares, formula) or is_not_linear(shares, formula)):
        return []

    def is_term(site: Site) -> bool:
        return site is not formula and (shares.is_rows(site) or shares.reduces_here(site))

    def is_an_end(site: Site) -> bool:
        return site.node in shares.roots or is_term(site)

    terms = list(filter(is_term, shares.flow.feeding(formula, is_an_end)))
    kinds = [_kind_of_term(shares, term) for term in terms]
    spans = [Span(term, kind, formula) for term, kind in zip(terms, kinds, strict=True) if kind]
    return spans if len(spans) == len(terms) else []


def _dims_of(term: Site) -> syntax.Located | None:
    name = syntax.last_name(getattr(term.node, "func", None))
    return given_dims(term) if name in ("sum", "mean") else None


def _kind_of_term(shares: Shares, site: Site) -> SpanKind | None:
    """Where a variable holds the dims, only the result tells whether they take in the batch."""
    dims = _dims_of(site)
    if shares.scaling(site).degree != 1:
        return None if dims else "mean"
    choices = [s.node for s in shares.flow.identities(site.at(dims))] if dims else []
    numbers = [getattr(choice, "elts", [choice]) for choice in choices]
    if not all(isinstance(n, ast.Constant | ast.UnaryOp) for each in numbers for n in each):
        return None
    has_zero = {any(syntax.literal(number) == 0 for number in each) for each in numbers}
    return None if len(has_zero) > 1 else "sum if scalar" if has_zero == {False} else "sum"


def _of_loss(shares: Shares, site: Site) -> list[Span]:
    callee = getattr(site.node, "func", None)
    is_counted = callee and is_counted_loss(shares, site)
    return [Span(site.at(callee), "counted loss", site)] if callee and is_counted else []


def _of_permutation(shares: Shares, site: Site) -> list[Span]:
    """Mixup's `x[order]`, if that is all that the order is used for."""
    if not (isinstance(site.node, ast.Call) and is_permutation_of_rows(shares, site)):
        return []
    flow, spans = shares.flow, [Span(site.at(site.node.func), "partners", site)]
    names = (s for s in flow.code.sites if isinstance(s.node, ast.Name | ast.Attribute))
    uses = [s for s in names if any(made.node is site.node for made in flow.identities(s))]
    for use in (site, *uses):
        index: ast.AST = use.node
        while isinstance(parent := flow.code.parent(index), ast.Attribute | ast.Call | ast.Tuple):
            is_move = syntax.last_name(getattr(parent, "func", parent)) in ("to", "cuda", "cpu")
            if not (is_move or getattr(parent, "elts", [None])[0] is index):
                return []
            index = parent
        if isinstance(parent, ast.Subscript) and parent.slice is index:
            spans.append(Span(use.at(parent.value), "gathered", site))
        elif not isinstance(parent, ast.Assign):
            return []
    return spans


def _may_be_skipped(shares: Shares, site: Site) -> bool:
    """Under a test or a loop that goes by the rank's own data, or in compiled code."""
    code = shares.flow.code
    scripts = (s for s, c in code.calls("script") if s.file.dotted(c.func).startswith("torch.jit"))
    decorators = getattr(site.function.node, "decorator_list", ()) if site.function else ()
    if any(syntax.last_name(d).startswith("script") for d in decorators):
        return True
    if code.is_in_a_layer(site) and any(scripts):
        return True
    for step in (site, *site.callers()):
        around = list(code.around(step.node))
        scope = ast.walk(step.function.node) if step.function else ()
        exits = (n for n in scope if isinstance(n, ast.If) and _returns(n) and n not in around)
        for node in (*around, *(n for n in exits if n.lineno < step.node.lineno)):
            test = getattr(node, "test", None) or getattr(node, "iter", None)
            if test and shares.goes_by_values(step.at(test)):
                if not any(
                    root in ast.walk(getattr(node, "target", test)) for root in shares.roots
                ):
                    return True
    return False


def _returns(node: ast.If) -> bool:
    return any(isinstance(statement, ast.Return) for statement in (*node.body, *node.orelse))
