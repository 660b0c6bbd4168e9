"""Operations on a forward path that combine different samples, and so see only one GPU's."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dpfix.analysis.domain.values import Plain, Site, Tensor, constant_of, leaves
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.libraries.steps import FORWARD_CALL, OPERATORS
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.computation import DERIVED, EITHER, MAX_STEPS, MEMBERS, Scope, Term
from dpfix.analysis.queries.reductions import KEEP_THE_VALUE
from dpfix.analysis.queries.uses import is_without_gradients
from dpfix.analysis.runs.starts import Summary

# The widely copied synchronized BatchNorm has this, and shares its statistics between replicas.
_SYNCHRONIZED = "__data_parallel_replicate__"
_PRODUCTS = ("operator.matmul", "torch.matmul", "torch.mm")
_ARITHMETIC = {"add", "sub", "mul", "div", "other", "pow", "lerp"}
_KEEP_THE_DIMS = KEEP_THE_VALUE | torch_api.ELEMENTWISE | {"clamp", "linear"}
_SPREAD = {"view", "reshape", "expand", "expand_as", "repeat", "unsqueeze", "index", "tile"}
_STATISTICS = {"mean", "std", "var"}
_SHUFFLES = {"roll", "flip"}


@dataclass(frozen=True, slots=True)
class Mixing:
    kind: Literal["pairs", "statistic", "partner"]
    site: Site
    reaches: Site | None = None
    """Where it flows back into each sample's result."""


def mixings(program: Program, outermost: Summary) -> list[Mixing]:
    """In the forward path of a model that is split on dim 0, and in those of its children."""

    def find() -> list[Mixing]:
        scopes, seen = [Scope(program, outermost.facts)], {outermost.facts}
        for scope in scopes:
            for call in scope.facts.of(FORWARD_CALL):
                cls, callee = getattr(call.receiver, "cls", None), scope.callee(call)
                if cls and callee and callee.facts not in seen:
                    seen.add(callee.facts)
                    scopes += [] if program.lineage(cls).declares(_SYNCHRONIZED) else [callee]
        return [found for scope in scopes for found in (*_pairs(scope), *_fed_back(scope))]

    return program.remember(("mixings", outermost), find, [])


def _pairs(scope: Scope) -> Iterator[Mixing]:
    """Each sample against every sample."""
    names = (*_PRODUCTS, "torch.einsum", "torch.cdist", "torch.cosine_similarity", "operator.sub")
    for event in scope.facts.of(*names, "torch.nn.CosineSimilarity.forward"):
        operands = event.arguments.positional
        wanted: tuple[int, ...] = (0, 1)
        if event.function == "einsum":
            wanted, operands = _kept_apart(constant_of(event.arguments.first)), operands[1:]
        elif event.function == "cdist":
            wanted = (0, 0) if _is_a_matrix(scope.term(event.arguments.first)) else ()
        dims = tuple(batch_dim(scope.term(value), node, event.site) for node, value in operands[:2])
        if event.name in _PRODUCTS:
            is_paired = dims == wanted and _is_a_matrix(scope.term(operands[1][1]))
        elif event.function in ("einsum", "cdist"):
            is_paired = dims == wanted and bool(wanted)
        else:  # `a.unsqueeze(1) - b.unsqueeze(0)`
            is_paired = set(dims) == {0, 1} and all(_adds_a_dim(node) for node, _ in operands[:2])
        if is_paired:
            yield Mixing("pairs", event.site)


def _kept_apart(equation: object) -> tuple[int, ...]:
    """For `"id,jd->ij"`, the dim that each operand alone gives to the result."""
    inputs, _, output = str(equation).replace(" ", "").partition("->")
    first, _, second = inputs.partition(",")
    if not (first and second) or "," in second or "." in inputs:
        return ()
    own = [
        (letters, set(letters) & set(output) - set(other))
        for letters, other in ((first, second), (second, first))
    ]
    found = [min(map(letters.index, kept)) for letters, kept in own if kept]
    return tuple(found) if len(found) == 2 else ()


def _adds_a_dim(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return any(
            syntax.literal(part) is None for part in getattr(node.slice, "elts", [node.slice])
        )
    return syntax.last_name(getattr(node, "func", None)) == "unsqueeze"


def _is_a_matrix(term: Term) -> bool:
    """In a product of more dims, the leading ones are not paired."""
    if term.rank is not None:
        return term.rank == 2
    while term.function in _KEEP_THE_DIMS and term.operands:
        term = term.operands[0]
    if term.function == "transpose" and term.call:
        return {term.call.constant("dim0"), term.call.constant("dim1")} == {0, 1}
    return term.function in (DERIVED, "t", "permute", "Linear", "flatten")


def _fed_back(scope: Scope) -> Iterator[Mixing]:
    """A statistic of the batch, or the batch in another order, that meets the batch again."""
    if not scope.facts.has(*(f"torch.{name}" for name in (*_STATISTICS, *_SHUFFLES, "randperm"))):
        return
    joins = scope.facts.of(*OPERATORS.values(), "torch.cat", "torch.sub", "torch.div", "torch.lerp")
    for event in joins:
        inputs = [
            (node, scope.term(leaf))
            for node, value in event.arguments.all()
            for leaf in leaves(value)
        ]
        for _, operand in inputs:
            source = _across_the_batch(operand)
            if source is None or source.site is None or _is_only_tracked(source.site):
                continue
            batch = source.operands[0]
            is_a_shift = event.function in ("sub", "div")
            if source.function in _STATISTICS and source.rank == 0 and not is_a_shift:
                continue  # A regulariser that is added to each sample's loss keeps its meaning.
            if any(
                other is not operand
                and batch_dim(other, node, event.site) is not None
                and (batch in other.history() or other in batch.history())
                for node, other in inputs
            ):
                kind: Literal["statistic", "partner"] = (
                    "statistic" if source.function in _STATISTICS else "partner"
                )
                yield Mixing(kind, source.site, event.site)


def _is_only_tracked(site: Site) -> bool:
    """Work without gradients keeps running averages and the like, which DPF303 is about."""
    return any(
        is_without_gradients(syntax.mention_of(at.file.source, at.node))
        for at in (site, *site.callers())
        if isinstance(at.node, ast.expr)
    )


def _across_the_batch(term: Term) -> Term | None:
    """The step that combined the samples, if a value is only that, reshaped or scaled."""
    queue = [term]
    for step in queue:
        if step.scope is not term.scope or len(queue) > MAX_STEPS:
            continue
        if _combines_samples(step):
            return step
        if step.function in _ARITHMETIC | {EITHER, MEMBERS}:
            tensors = [(n, t) for n, t in step.inputs if type(t.value) is Tensor]
            if len(tensors) == 1 or step.function == EITHER:
                queue += (operand for _, operand in tensors)
        elif step.function in _KEEP_THE_DIMS | _SPREAD | _STATISTICS | {"squeeze"}:
            queue += step.operands[:1]
    return None


def _combines_samples(term: Term) -> bool:
    call, function = term.call, term.function
    if call is None or function not in {*_STATISTICS, *_SHUFFLES, "index"} or not term.inputs:
        return False
    dim = batch_dim(term.operands[0], term.inputs[0][0], call.site)
    if function == "index":
        order = term.operands[1]
        order = order.operands[0] if order.function == MEMBERS and order.operands else order
        while order.function in KEEP_THE_VALUE and order.operands:
            order = order.operands[0]
        return dim == 0 and order.function == "randperm"
    position, keyword = {"roll": (2, "dims"), "flip": (1, "dims")}.get(function, (1, "dim"))
    given = call.arguments.positional[position : position + 1] or [
        operand for name, operand in call.arguments.named.items() if name in (keyword, "axis")
    ]
    if not given:
        return dim is not None and function in _STATISTICS and not call.arguments.open_ended
    return dim is not None and dim in [constant_of(leaf) for leaf in leaves(given[0][1])]


def batch_dim(
    term: Term, node: ast.expr | None, site: Site | None, steps: int = MAX_STEPS
) -> int | None:
    """The dim that counts this replica's samples. `node` gives the term to the step at `site`."""
    value, scope = term.value, term.scope
    if type(value) is not Tensor or not steps or value.rank == 0:
        return None
    if isinstance(node, ast.Attribute) and node.attr == "T" and term.operands:
        return {0: 1, 1: 0, None: None}.get(
            batch_dim(term.operands[0], node.value, site, steps - 1)
        )
    if value.axis and value.axis.argument:
        argument = value.axis.argument
        if scope.is_outermost:
            return value.axis.dim if argument.from_caller else None
        passed, given = scope.given.get(argument.name, (None, None))
        is_first = given is not None and batch_dim(given, passed, scope.called_at, steps - 1) == 0
        return value.axis.dim if is_first else None
    if site and _was_given_the_batch(term, node, site):
        return 0
    return _from_operands(term, steps - 1)


def _from_operands(term: Term, steps: int) -> int | None:
    """Where the interpreter has lost the axis, as it does after a layer that it does not know."""
    function, call = term.function, term.call
    if not term.inputs:
        return None
    node, first = term.inputs[0]
    if function in _ARITHMETIC:
        node, first = max(term.inputs, key=lambda input: _is_varied(input[1]))
    elif function == EITHER:
        return batch_dim(first, None, None, steps)
    elif function == "cat" and first.operands:
        return batch_dim(first.operands[0], None, None, steps)
    dim = (
        batch_dim(first, node, term.site, steps)
        if function in _FOLLOWED or term.layer or function in _ARITHMETIC
        else None
    )
    if dim is None or call is None:
        return None
    if function in ("t", "transpose"):
        swapped = {call.constant("dim0", 0), call.constant("dim1", 1)}
        return 1 - dim if swapped == {0, 1} and dim < 2 else None
    if function == "unsqueeze":
        at = call.constant("dim")
        return dim + (0 <= at <= dim) if type(at) is int else None
    if function == "index":
        parts = getattr(getattr(call.site.node, "slice", None), "elts", [])
        if parts and syntax.literal(parts[0]) is None:
            return dim + 1
        return 0 if dim == 0 and parts and isinstance(parts[0], ast.Slice) else None
    if function in ("mean", "sum", "flatten"):
        dims = [
            constant_of(leaf)
            for leaf in leaves(call["start_dim" if function == "flatten" else "dim"])
        ]
        return 0 if dim == 0 and all(type(d) is int and d != 0 for d in dims) else None
    if function in ("view", "reshape"):
        sizes = call.arguments.positional[1:]
        return 0 if dim == 0 and sizes and _counts_rows(*sizes[0]) else None
    return dim


_FOLLOWED = _KEEP_THE_DIMS | {
    *("t", "transpose", "unsqueeze", "index", "mean", "sum", "flatten", "view", "reshape"),
    *("matmul", "mm", "adaptive_avg_pool2d", "avg_pool2d", "max_pool2d"),
}


def _counts_rows(node: ast.expr, size: object) -> bool:
    return syntax.size_query(node)[1] == 0 or (type(size) is Plain and size.role == "rows")


def _is_varied(term: Term) -> bool:
    return type(term.value) is Tensor and term.rank != 0 and not term.is_from_weights()


def _was_given_the_batch(term: Term, node: ast.expr | None, site: Site) -> bool:
    """For `h = self.backbone(x)`, which cannot be read and is taken to keep the batch first."""
    value = term.value
    if type(value) is not Tensor or term.function or term.argument or site.function is None:
        return False
    if isinstance(node, ast.Name):
        stores = [
            use.parent
            for use in site.function.mentions(node.id)
            if use.is_store and use.statement.lineno < site.node.lineno
        ]
        node = getattr(stores[-1], "value", None) if stores else None
    while isinstance(node, ast.Attribute | ast.Subscript):  # `self.bert(ids).pooler_output`
        node = node.value
    if not (isinstance(node, ast.Call) and syntax.is_self(getattr(node.func, "value", node))):
        return False
    given = {*node.args, *(keyword.value for keyword in node.keywords)}
    names = {argument.id for argument in given if isinstance(argument, ast.Name)}
    return not names.isdisjoint(parameter.arg for parameter in site.function.parameters[1:])
