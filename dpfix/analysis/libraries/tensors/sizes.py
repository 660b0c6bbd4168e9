"""Numbers that are used as sizes, and that may not fit a replica's share of the batch."""

import ast
from collections.abc import Sequence

from dpfix.analysis import hints
from dpfix.analysis.domain.events import Happening, Operand
from dpfix.analysis.domain.values import Items, Lazy, Tensor, Value, force, leaves
from dpfix.analysis.interpreter.frame import Frame
from dpfix.analysis.interpreter.plain import FALSE
from dpfix.analysis.project import syntax


def is_longest(value: Value) -> bool:
    return "longest" in (getattr(value, "role", ""), getattr(value, "tag", ""))


def holds_lengths(node: ast.expr) -> bool:
    """Tell whether an expression gives the lengths of this call's sequences."""
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Name) and hints.looks_like_lengths(node.id)
    # `(ids != 0).sum(1)` or `mask.sum(1)`
    return syntax.last_name(node.func) == "sum" and any(
        isinstance(inner, ast.NotEq)
        or (name := syntax.last_name(inner)) == "ne"
        or hints.looks_like_mask(name)
        for inner in ast.walk(node)
    )


def sizes_in(operands: Sequence[Operand]) -> list[Value]:
    """Return the sizes of a shape, whether it is given as arguments or as a tuple."""
    return [
        size
        for _, value in operands
        for size in (leaves(value) if type(value) is Items else [value])
    ]


def note_sizes(
    frame: Frame, node: ast.Call, sizes: list[Value], batch_dim: int | None = None
) -> None:
    """Note the sizes that may not fit a replica's share. `batch_dim` is the batch's, if known."""
    has_rows = any(getattr(size, "role", "") == "rows" for size in sizes)
    for dim, size in enumerate(sizes):
        if type(size) is Tensor and size.subject:
            size.subject.is_number = True
        if type(size) is Lazy and hints.looks_like_batch_size(size.name):
            size = force(size)
        is_feature_size = has_rows and len(sizes) > 2
        is_stored = getattr(size, "attribute", None) or getattr(size, "source", None)
        if (
            is_longest(size)
            or (getattr(size, "role", "") == "batch size" and not is_feature_size)
            or (dim == batch_dim and len(sizes) > 1 and is_stored and not has_rows)
        ):
            frame.note(Happening.SIZE, node, size)


def note_time_major(frame: Frame, node: ast.Assign) -> None:
    """Note a time-major tensor, as `batch = x.size(1)` or `steps, batch, _ = x.shape` shows."""
    target = node.targets[0]
    is_unpacked = isinstance(target, ast.Tuple) and len(target.elts) > 1
    name = syntax.last_name(
        target.elts[1] if isinstance(target, ast.Tuple) and is_unpacked else target
    )
    if name == "batch" or hints.looks_like_batch_size(name):
        measured, dim = syntax.size_query(node.value)
        tensor = frame.names.get(measured.id) if isinstance(measured, ast.Name) else None
        if type(tensor) is Tensor and dim == (None if is_unpacked else 1):
            frame.note(Happening.SEQUENCE, node, tensor, FALSE)
