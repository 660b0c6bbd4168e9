"""What the names that forward gives to sizes say about its input."""

import ast

from dpfix.analysis import naming, syntax
from dpfix.analysis.facts import Recurrence
from dpfix.analysis.frame import Frame
from dpfix.analysis.values import Tensor


def note_batch_dim(frame: Frame, node: ast.Assign) -> None:
    """`batch = x.size(1)` or `steps, batch, width = x.shape` shows a time-major tensor."""
    target = node.targets[0]
    is_unpacked = isinstance(target, ast.Tuple) and len(target.elts) > 1
    name = syntax.last_name(
        target.elts[1] if isinstance(target, ast.Tuple) and is_unpacked else target
    )
    if name == "batch" or naming.BATCH_SIZE.match(name):
        measured, dim = size_query(node.value)
        tensor = frame.names.get(measured.id) if isinstance(measured, ast.Name) else None
        if type(tensor) is Tensor and dim == (None if is_unpacked else 1):
            frame.run.facts.recurrences.append(Recurrence(frame.site(node), False, tensor, None))


def size_query(node: ast.expr) -> tuple[ast.expr | None, object]:
    """What `x.size(1)`, `x.shape[1]` or `len(x)` measures, and the dim. None is every dim."""
    if isinstance(node, ast.Subscript):
        measured, dim = size_query(node.value)
        return (measured, syntax.literal(node.slice)) if dim is None else (None, ...)
    if isinstance(node, ast.Attribute) and node.attr == "shape":
        return node.value, None
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr == "size":
            return node.func.value, syntax.literal(syntax.argument(node, 0, "dim"))
        if syntax.last_name(node.func) == "len" and node.args:
            return node.args[0], 0
    return None, ...
