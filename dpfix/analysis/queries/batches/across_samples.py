"""Operations on a forward path that combine different samples, and so see only one GPU's."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dpfix.analysis.domain.facts import Summary
from dpfix.analysis.domain.values import Site, Tensor, constant_of, leaves
from dpfix.analysis.graph.terms import (
    COMBINING,
    DERIVED,
    EITHER,
    MAX_STEPS,
    MEMBERS,
    Term,
    TermScope,
)
from dpfix.analysis.libraries.tensors.steps import FORWARD_CALL, OPERATORS
from dpfix.analysis.program import Program
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.batches.reductions import KEEP_THE_VALUE
from dpfix.analysis.queries.batches.term_axes import KEEP_THE_DIMS, batch_dim
from dpfix.analysis.queries.modules.uses import is_without_gradients

# The widely copied synchronized BatchNorm has this, and shares its statistics between replicas.
_SYNCHRONIZED = "__data_parallel_replicate__"
_PRODUCTS = ("operator.matmul", "torch.matmul", "torch.mm")
_SPREAD = {"view", "reshape", "expand", "expand_as", "repeat", "unsqueeze", "index", "tile"}
_STATISTICS = {"mean", "std", "var"}
_SHUFFLES = {"roll", "flip"}


@dataclass(frozen=True, slots=True)
class SampleMixing:
    kind: Literal["pairs", "statistic", "partner"]
    site: Site
    reaches: Site | None = None
    """Where it flows back into each sample's result."""


def sample_mixings(program: Program, outermost: Summary) -> list[SampleMixing]:
    """Find them on the forward path of a model that is split on dim 0, and its children."""

    def find() -> list[SampleMixing]:
        scopes, seen = [TermScope(program, outermost.facts)], {outermost.facts}
        for scope in scopes:
            for call in scope.facts.of(FORWARD_CALL):
                cls, callee = getattr(call.receiver, "cls", None), scope.callee(call)
                if cls and callee and callee.facts not in seen:
                    seen.add(callee.facts)
                    scopes += [] if program.lineage(cls).declares(_SYNCHRONIZED) else [callee]
        return [found for scope in scopes for found in (*_pairs(scope), *_fed_back(scope))]

    return program.remember(("sample_mixings", outermost), find, [])


def _pairs(scope: TermScope) -> Iterator[SampleMixing]:
    """Find the operations that set each sample against every sample."""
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
            yield SampleMixing("pairs", event.site)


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
    """Whether a term has two dims. In a product of more, the leading ones are not paired."""
    if term.rank is not None:
        return term.rank == 2
    while term.function in KEEP_THE_DIMS and term.operands:
        term = term.operands[0]
    if term.function == "transpose" and term.call:
        return {term.call.constant("dim0"), term.call.constant("dim1")} == {0, 1}
    return term.function in (DERIVED, "t", "permute", "Linear", "flatten")


def _fed_back(scope: TermScope) -> Iterator[SampleMixing]:
    """Find a statistic of the batch, or the batch reordered, that meets the batch again."""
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
                yield SampleMixing(kind, source.site, event.site)


def _is_only_tracked(site: Site) -> bool:
    """Whether work is without gradients, as running averages are. DPF303 covers those."""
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
        if step.function in COMBINING | {EITHER, MEMBERS}:
            tensors = [(n, t) for n, t in step.inputs if type(t.value) is Tensor]
            if len(tensors) == 1 or step.function == EITHER:
                queue += (operand for _, operand in tensors)
        elif step.function in KEEP_THE_DIMS | _SPREAD | _STATISTICS | {"squeeze"}:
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
