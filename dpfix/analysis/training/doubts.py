"""What in a loss would come out differently if each rank had only its share of the batch."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix.analysis.domain.values import Site
from dpfix.analysis.libraries import torch_api
from dpfix.analysis.project import syntax
from dpfix.analysis.queries.across_samples import sample_mixings
from dpfix.analysis.training.mixing import mixing_at
from dpfix.analysis.training.shares import Shares, operands_of, reduced_dims
from dpfix.analysis.training.spans import (
    Span,
    is_counted_loss,
    is_not_linear,
    is_permutation_of_rows,
    is_ratio_of_sums,
    is_selected,
)

_PER_RANK = "would be taken over each rank's share"
_MIXINGS = {
    "pairs": "would pair each sample only with those of its own rank",
    "statistic": f"is a statistic of the batch, and {_PER_RANK}",
    "ranking": "would compare each sample only with those of its own rank",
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


def doubts_about(shares: Shares, feeding: list[Site], spans: list[Span]) -> Iterator[Doubt]:
    accept = "If that is close enough, use --unsafe-fixes."
    classes = {s.function.owner for s in feeding if s.function and s.function.name == "forward"}
    program = shares.flow.code.program
    code = shares.flow.code
    shared = {node for s in spans for node in (s.step.node, s.site.node, code.parent(s.site.node))}
    for path in filter(None, (program.forward(cls) for cls in classes if cls)):
        for mixing in sample_mixings(program, path):
            if mixing.site.node not in shared:
                yield Doubt(mixing.site, _MIXINGS[mixing.kind], accept)
    for site in feeding:
        if site.node not in shared and (problem := _problem(shares, site)):
            yield Doubt(site, problem, accept)
    for site in _state_from_the_batch(shares):
        problem = "is updated from the batch, so each rank would keep a different one"
        yield Doubt(site, problem, "Add up what updates it over the ranks, by hand.")


def _state_from_the_batch(shares: Shares) -> Iterator[Site]:
    """A buffer or a weight that the model changes itself, as a codebook or a queue."""
    code = shares.flow.code
    names = {syntax.literal(call.args[0]) for _, call in code.calls("register_buffer") if call.args}
    for _, call in code.calls("Parameter"):
        names.update(map(syntax.last_name, getattr(code.parent(call), "targets", ())))
    for site in code.sites if names else ():
        node = site.node
        changed: ast.expr
        if isinstance(node, ast.Assign):
            changed, given = node.targets[0], [node.value]
        elif isinstance(node, ast.AugAssign):
            changed, given = node.target, [node.value]
        elif isinstance(node, ast.Call) and syntax.last_name(node.func).endswith("_"):
            changed, given = getattr(node.func, "value", node), node.args
        else:
            continue
        while (inner := getattr(changed, "value", getattr(changed, "func", None))) is not None:
            if isinstance(changed, ast.Attribute) and syntax.is_self(inner):
                if changed.attr in names and any(_has_samples(shares, site.at(v)) for v in given):
                    yield site.at(changed)
            changed = inner


def _has_samples(shares: Shares, value: Site) -> bool:
    """More of the batch than its size or its device."""

    def is_about_form(site: Site) -> bool:
        name = syntax.last_name(getattr(site.node, "func", site.node))
        return name in ("size", "shape", "len", "device", "dtype") or site.node in shares.roots

    def is_an_input(site: Site) -> bool:
        function = site.function
        names = function.parameter_names if function and function.name == "forward" else ()
        return getattr(site.node, "id", "self") in {*names} - {"self"} or site.node in shares.roots

    return any(map(is_an_input, shares.flow.feeding(value, is_about_form)))


def _problem(shares: Shares, site: Site) -> str:
    if is_ratio_of_sums(shares, site):
        return f"divides by a sum over the batch, which {_PER_RANK}"
    if is_not_linear(shares, site):
        return f"is computed from a mean over the batch, which {_PER_RANK}"
    if is_counted_loss(shares, site):
        return _MASKED
    if is_permutation_of_rows(shares, site):
        return _MIXINGS["partner"]
    if syntax.last_name(getattr(site.node, "func", None)) == "mean" and not reduced_dims(site):
        if any(is_selected(shares, operand) for operand in operands_of(site)[:1]):
            return _MASKED
    return _MIXINGS.get(mixing_at(shares, site), "")


def time_major_layer(shares: Shares) -> Site | None:
    for site, call in shares.flow.code.calls(*_SEQUENCE_LAYERS):
        if site.file.dotted(call.func).startswith("torch.nn."):
            if syntax.literal(syntax.keyword(call, "batch_first"), False) is False:
                return site
    return None
