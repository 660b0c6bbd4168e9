"""The places where a script needs a tensor to be a single number."""

import ast
import re
from collections.abc import Iterator
from string import Formatter

from dpfix.analysis.domain.events import Event, Happening, Operand
from dpfix.analysis.domain.facts import Facts
from dpfix.analysis.domain.values import (
    Gathered,
    Items,
    Tensor,
    constant_of,
    leaves,
)
from dpfix.analysis.graph.calls import arguments_in
from dpfix.analysis.libraries.distributed.gathering import ADD_SCALAR
from dpfix.analysis.libraries.tensors.steps import COMPARISON
from dpfix.analysis.project import syntax

BACKWARD = "torch.Tensor.backward"
_NEED_A_NUMBER = ("torch.Tensor.item", "builtins.float", "builtins.int", "builtins.round")
_PERCENT_FIELD = re.compile(r"%[-+ #\d.]*([a-zA-Z%])")


def needs_for_a_number(facts: Facts) -> Iterator[tuple[Event, Operand, str]]:
    """Yield each such place, with the operand and what to call it in a message."""
    for event in facts.of(BACKWARD):
        if isinstance(event.node.func, ast.Attribute) and _has_no_gradient(event.node, 0):
            yield event, (event.node.func.value, event.receiver), "`backward`"
    for event in facts.of("torch.autograd.backward"):
        if event.arguments.positional and _has_no_gradient(event.node, 1):
            yield event, event.arguments.positional[0], "`backward`"
    on_numbers = [name for name in facts.events if name.startswith("math.")]
    for event in facts.of(*_NEED_A_NUMBER, *on_numbers):
        if type(event.receiver) is Tensor and isinstance(event.node.func, ast.Attribute):
            yield event, (event.node.func.value, event.receiver), "`item`"
        elif event.arguments.positional:
            yield event, event.arguments.positional[0], f"`{event.function}`"
    for event in facts.of(ADD_SCALAR):
        if logged := event.operand("scalar_value"):
            yield event, logged, "`add_scalar`"
    for event in facts.of(COMPARISON, "torch.isnan", "torch.isinf", "torch.isfinite"):
        if event.site.node in facts.tests:
            yield from ((event, operand, "this test") for operand in event.arguments.positional)
    for event in facts.of(Happening.FORMAT):
        yield from ((event, operand, "this format") for operand in _numeric_fields(event))


def _has_no_gradient(call: ast.Call, position: int) -> bool:
    keywords = {keyword.arg for keyword in call.keywords}
    return len(call.args) <= position and keywords.isdisjoint(("gradient", "grad_tensors", None))


def _numeric_fields(event: Event) -> Iterator[Operand]:
    """The fields of a format that a tensor with several values does not suit."""
    node, template = event.site.node, constant_of(event.result)
    values = event.receiver.members if type(event.receiver) is Items else []
    if not (
        isinstance(template, str)
        and any(isinstance(v, Tensor | Gathered) for v in leaves(event.receiver))
    ):
        return
    nodes: list[ast.expr] = []
    numeric: list[bool] = []
    if isinstance(node, ast.JoinedStr):
        fields = [part for part in node.values if isinstance(part, ast.FormattedValue)]
        nodes = [part.value for part in fields]
        numeric = [part.format_spec is not None and part.conversion == -1 for part in fields]
    elif isinstance(node, ast.Call):
        nodes = arguments_in(node)
        names = [*map(str, range(len(node.args))), *(keyword.arg for keyword in node.keywords)]
        numeric = [name in _fields_with_a_spec(template) for name in names]
    elif isinstance(parent := syntax.parents_of(event.site.file.source, node)[-1], ast.BinOp):
        nodes, values = (
            getattr(parent.right, "elts", [parent.right]),
            getattr(values[0], "members", values),
        )
        numeric = [kind not in "sra" for kind in _PERCENT_FIELD.findall(template) if kind != "%"]
    if len(nodes) == len(values) == len(numeric):
        yield from ((n, v) for n, v, wanted in zip(nodes, values, numeric, strict=True) if wanted)


def _fields_with_a_spec(template: str) -> set[str]:
    try:
        fields = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError:
        return set()
    numbered = enumerate(fields)
    return {name or str(n) for n, (name, spec, conversion) in numbered if spec and not conversion}
