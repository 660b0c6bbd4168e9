"""How a value that is computed on a share of a batch relates to the one for the whole batch."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from dpfix.analysis.domain.values import Site
from dpfix.analysis.project import syntax
from dpfix.analysis.training.flow import Flow

_KEEP_THE_VALUE = {
    *("item", "detach", "cpu", "cuda", "to", "float", "double", "numpy", "data", "clone"),
    *("squeeze", "view", "reshape", "neg", "type_as", "clamp", "clamp_min", "tolist"),
}
_FOLLOW_THEIR_ARGUMENTS = {"float", "int", "scale", "scale_loss", "where", "max", "stack", "synced"}
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss")
_ABOUT_FORM = (ast.Is, ast.IsNot, ast.In, ast.NotIn)
_ARITHMETIC = {"mul": ast.Mult, "div": ast.Div, "add": ast.Add, "sub": ast.Sub}


@dataclass(frozen=True)
class Scaling:
    """`degree` is 0 for a mean over the batch, and 1 for a sum or a count of its rows."""

    kind: Literal["constant", "reduced", "rows", "mixed", "unknown"]
    degree: int = 0
    site: Site | None = None
    """Where it was reduced."""

    @property
    def is_sum(self) -> bool:
        return self.kind == "reduced" and self.degree == 1

    @property
    def is_mean(self) -> bool:
        return self.kind == "reduced" and self.degree == 0


_CONSTANT, _UNKNOWN = Scaling("constant"), Scaling("unknown")


class Shares:
    def __init__(self, flow: Flow, roots: set[ast.AST], whole: Collection[ast.AST] = ()) -> None:
        """`whole` are the sums and means that the ranks take together."""
        self.flow = flow
        self.roots = roots
        self.whole = whole
        self._scalings: dict[tuple[ast.AST, ast.AST | None], Scaling] = {}

    def feeding(self, site: Site) -> list[Site]:
        """As far back as the batch."""
        return self.flow.feeding(site, lambda step: step.node in self.roots)

    def is_from_the_batch(self, site: Site) -> bool:
        """It stops at the first root, as the whole way back may take in most of the program."""
        return self.flow.is_fed_by(site, self.roots)

    def is_rows(self, site: Site) -> bool:
        """`x.size(0)` of a tensor from the batch."""
        measured, dim = (
            syntax.size_query(site.node) if isinstance(site.node, ast.expr) else (None, 0)
        )
        if measured is None or dim != 0 or not self.is_from_the_batch(site.at(measured)):
            return False
        # What a loop gives whole is mostly a tuple or a dict, whose length is no number of rows.
        is_whole = (
            isinstance(self.flow.code.parent(made.node), ast.For | ast.comprehension)
            for made in self.flow.identities(site.at(measured))
        )
        return syntax.last_name(getattr(site.node, "func", None)) != "len" or not any(is_whole)

    def goes_by_values(self, test: Site) -> bool:
        """Whether ranks may differ on it. They agree on types, keys and numbers of dims."""
        node = test.node
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ABOUT_FORM):
            return False
        name = syntax.last_name(getattr(node, "func", node))
        if name in ("isinstance", "hasattr", "dim", "ndim", "dtype", "is_cuda", "training"):
            return False
        if isinstance(node, ast.BoolOp | ast.UnaryOp | ast.Compare):
            parts = (n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr))
            return any(self.goes_by_values(test.at(part)) for part in parts)
        return self.is_from_the_batch(test)

    def reduces_here(self, site: Site) -> bool:
        """Whether this very call takes a mean or a sum over the batch."""
        if not isinstance(site.node, ast.Call) or self.scaling(site).kind != "reduced":
            return False
        place = self.scaling(site).site
        is_a_loss = any(loss_calls(self.flow, site, site.node))
        return is_a_loss or (place is not None and place.node is site.node)

    def scaling(self, site: Site) -> Scaling:
        key = (site.node, site.caller.node if site.caller else None)
        if key not in self._scalings:
            self._scalings[key] = _CONSTANT  # A running total starts from itself.
            self._scalings[key] = self._find(site)
        return self._scalings[key]

    def _find(self, site: Site) -> Scaling:
        node, parent = site.node, self.flow.code.parent(site.node)
        if node in self.whole:
            return Scaling("reduced")  # What all ranks have alike is also their mean.
        if self.is_rows(site):
            return Scaling("rows", 1, site)
        if isinstance(node, ast.BinOp):
            return self._arithmetic(type(node.op), site.at(node.left), site.at(node.right))
        if isinstance(parent, ast.AugAssign) and node is parent.target:
            before = _added([self.scaling(earlier) for earlier in self.flow.earlier(site)])
            return _combined(type(parent.op), before, self.scaling(site.at(parent.value)))
        if isinstance(node, ast.UnaryOp):
            return self.scaling(site.at(node.operand))
        if isinstance(node, ast.Call) and (found := self._of_call(site, node)):
            return found
        if isinstance(node, ast.Attribute) and node.attr == "data":
            return self.scaling(site.at(node.value))
        parts = self.flow.definitions(site) or self.flow.dict_values(site)
        if isinstance(node, ast.IfExp | ast.List | ast.ListComp | ast.GeneratorExp):
            inner = [getattr(node, name, None) for name in ("body", "orelse", "elt")]
            parts = [site.at(part) for part in (*inner, *getattr(node, "elts", ())) if part]
        if parts:
            return _added([self.scaling(part) for part in (*parts, *self.flow.added_to(site))])
        return _UNKNOWN if self.is_from_the_batch(site) else _CONSTANT

    def _arithmetic(self, operator: type[ast.AST], left: Site, right: Site) -> Scaling:
        return _combined(operator, self.scaling(left), self.scaling(right))

    def _of_call(self, site: Site, call: ast.Call) -> Scaling | None:
        name = syntax.last_name(call.func).rstrip("_")
        operands = operands_of(site)
        if self.flow.code.callees(site, call):
            return None
        for options, kind in loss_calls(self.flow, site, call):
            if kind == "none":
                return _UNKNOWN
            return Scaling("reduced", int(kind == "sum"), options)
        if not operands:
            return None
        first = self.scaling(operands[0])
        if name in ("mean", "sum"):
            return self._reduced(site, call, name, operands, first)
        if name in _ARITHMETIC and len(operands) == 2:
            return self._arithmetic(_ARITHMETIC[name], *operands)
        if name in _KEEP_THE_VALUE and len(operands) > len(call.args):
            return first
        if name in _FOLLOW_THEIR_ARGUMENTS and call.args:
            given = call.args[1:] if name == "where" else call.args[: 1 + (name == "max")]
            return _added([self.scaling(site.at(argument)) for argument in given])
        return None

    def _reduced(
        self, site: Site, call: ast.Call, name: str, operands: list[Site], first: Scaling
    ) -> Scaling:
        if first.kind in ("reduced", "mixed") or not self.is_from_the_batch(operands[0]):
            return first
        if isinstance(call.func, ast.Name):  # Python's own, over terms that are not known.
            return _UNKNOWN
        dims = reduced_dims(site)
        if dims and not {0, ...} & set(dims):
            return _UNKNOWN
        return Scaling("reduced", int(name == "sum"), site)


def operands_of(site: Site) -> list[Site]:
    """A call's arguments, after the tensor whose method it is."""
    call = site.node
    assert isinstance(call, ast.Call)
    is_method = isinstance(call.func, ast.Attribute) and not site.file.dotted(call.func)
    return [site.at(node) for node in [getattr(call.func, "value", call)] * is_method + call.args]


def given_dims(reduction: Site) -> syntax.Located | None:
    call = reduction.node
    assert isinstance(call, ast.Call)
    named = syntax.keyword(call, "dim") or syntax.keyword(call, "axis")
    return named or next((operand.node for operand in operands_of(reduction)[1:]), None)


def reduced_dims(reduction: Site) -> list[object]:
    """Empty for all of them, and `...` for one that is unknown."""
    given = given_dims(reduction)
    dims = getattr(given, "elts", [given]) if given else []
    return [-1 if isinstance(dim, ast.UnaryOp) else syntax.literal(dim) for dim in dims]


def loss_calls(flow: Flow, site: Site, call: ast.Call) -> Iterator[tuple[Site, str]]:
    """For a loss of torch's: the call with its options, and `mean`, `sum`, `none` or `masked`."""
    dotted = site.file.dotted(call.func)
    built = [site] if dotted else flow.identities(site.at(call.func))
    for at, options in ((at, at.node) for at in built if isinstance(at.node, ast.Call)):
        name = at.file.dotted(options.func)
        endings = ("_loss", "entropy", "with_logits", "kl_div") if at is site else ("Loss",)
        if name.startswith("torch.nn.") and name.endswith(endings):
            yield at, _reduction(flow, at, options, name)


def _reduction(flow: Flow, site: Site, options: ast.Call, name: str) -> str:
    def values(keyword: str) -> set[object]:
        given = syntax.keyword(options, keyword)
        made = flow.identities(site.at(given)) if given else []
        return {s.node.value if isinstance(s.node, ast.Constant) else ... for s in made}

    if values("reduction") == {"none"} or values("reduce") == {False}:
        return "none"
    if values("reduction") == {"sum"} or values("size_average") == {False}:
        return "sum"
    ignored = syntax.keyword(options, "ignore_index")
    is_ignoring = ignored is not None or flow.code.has_uneven_labels
    has_weights = len(options.args) > (0 if name.endswith("Loss") else 2)
    is_uneven = is_ignoring or has_weights or values("weight") - {None}
    return "masked" if is_uneven and name.endswith(_CLASS_LOSSES) else "mean"


def _combined(operator: type[ast.AST], left: Scaling, right: Scaling) -> Scaling:
    if operator in (ast.Add, ast.Sub):
        return _added([left, right])
    if operator not in (ast.Mult, ast.Div):
        return _CONSTANT if left.kind == right.kind == "constant" else _UNKNOWN
    kinds = {left.kind, right.kind}
    degree = left.degree + (right.degree if operator is ast.Mult else -right.degree)
    for kind in ("mixed", "unknown", "reduced", "rows"):
        if kind in kinds:
            known = left if left.kind == kind else right
            return Scaling(known.kind, 0 if kind == "unknown" else degree, known.site)
    return _CONSTANT


def _added(terms: list[Scaling]) -> Scaling:
    known = [term for term in terms if term.kind not in ("constant", "unknown")]
    if mixed := next((term for term in known if term.kind == "mixed"), None):
        return mixed
    if len({term.degree for term in known}) > 1:
        return Scaling("mixed", site=max(known, key=lambda term: term.degree).site)
    return known[0] if known else _UNKNOWN if _UNKNOWN in terms else _CONSTANT
