"""Which of a forward's results a caller gets, where those differ in form.

`return loss if labels is not None else (start, end)` is common. The way in which the caller takes
the result tells them apart, as the other forms would raise there.
"""

import ast
from collections.abc import Iterable

from dpfix.analysis.domain.values import Choice, Items, Site, Tensor, Value
from dpfix.analysis.project import syntax

_ONLY_FOR_A_TENSOR = ("backward", "mean", "sum", "item")


def form_taken(result: Choice, call: Site) -> Value:
    assert isinstance(call.node, ast.expr)
    use = syntax.mention_of(call.file.source, call.node)
    target = use.parent.targets[0] if isinstance(use.parent, ast.Assign) else None
    fitting: list[Value] = []
    if parts := syntax.unpacked_parts(target):
        fitting = [form for form in result.options if _length(form) == len(parts)]
    elif _needs_a_tensor(_first_read(call, target) if isinstance(target, ast.Name) else use):
        fitting = [form for form in result.options if type(form) is Tensor]
    return longest_form(fitting or result.options)


def longest_form(forms: Iterable[Value]) -> Value:
    """Pick the longest form, which is the one with the loss that training asks for."""
    return max(forms, key=_length)


def _length(form: Value) -> int:
    return len(form.members) if type(form) is Items else 0


def _first_read(call: Site, variable: ast.Name) -> syntax.Mention | None:
    uses = call.file.mentions(variable.id, call.function.node if call.function else None)
    last_line = call.node.end_lineno or call.node.lineno
    later = (use for use in uses if use.node.lineno > last_line and not use.receiver)
    return next((u for u in later if not u.is_store or isinstance(u.parent, ast.AugAssign)), None)


def _needs_a_tensor(use: syntax.Mention | None) -> bool:
    parent = use.parent if use else None
    if isinstance(parent, ast.BinOp | ast.AugAssign):
        return isinstance(parent.op, ast.Div | ast.Sub)  # Tuples add and multiply too.
    return isinstance(parent, ast.Attribute) and parent.attr in _ONLY_FOR_A_TENSOR
