"""Follows the split dim of a tensor through reshapes."""

import ast
from collections.abc import Sequence

from dpfix.analysis.domain.values import Axis, Plain, Tensor, Value

_LATE = 100
"""Stands for the rank, where a dim is counted from the end of a tensor of unknown rank."""


def dim_index(tensor: Tensor, dim: object, extra: int = 0) -> int | None:
    """Count a dim from the start. `extra` is 1 where it names the place of a new dim."""
    if type(dim) is not int or tensor.axis is None:
        return None
    if dim >= 0:
        return dim
    if tensor.rank is not None:
        return tensor.rank + extra + dim
    return _LATE + dim if tensor.axis.dim == 0 else None


def with_axis_at(tensor: Tensor, rank: int | None, dim: int | None) -> Tensor:
    result = tensor.derived(rank)
    if tensor.axis and dim is not None and dim < _LATE // 2:
        result.axis = Axis(tensor.axis.argument, dim)
    return result


def after_insertion(tensor: Tensor, dim: object) -> int | None:
    at = dim_index(tensor, dim, extra=1)
    return None if at is None or not tensor.axis else tensor.axis.dim + (at <= tensor.axis.dim)


def after_removal(tensor: Tensor, dims: Sequence[object], *, kept: object = False) -> int | None:
    removed = [dim_index(tensor, dim) for dim in dims]
    known = [dim for dim in removed if dim is not None]
    if not tensor.axis or len(known) < len(removed) or tensor.axis.dim in known:
        return None
    before = sum(dim < tensor.axis.dim for dim in known)
    return None if before and kept is ... else tensor.axis.dim - (0 if kept else before)


def after_swap(tensor: Tensor, first: object, second: object) -> int | None:
    one, other = dim_index(tensor, first), dim_index(tensor, second)
    if one is None or other is None or not tensor.axis:
        return None
    return {one: other, other: one}.get(tensor.axis.dim, tensor.axis.dim)


def position_of_rows(sizes: Sequence[Value]) -> Axis | None:
    """Find where the sizes of a new shape put the batch, as in `view(steps, x.size(0), -1)`."""
    for dim, size in enumerate(sizes):
        if type(size) is Plain and size.role == "rows" and type(size.source) is Tensor:
            return size.source.axis and Axis(size.source.axis.argument, dim)
    return None


def axis_after_index(axis: Axis | None, index: ast.expr, keys: list[Value]) -> Axis | None:
    written = index.elts if isinstance(index, ast.Tuple) else [index]
    if axis is None or len(written) != len(keys):
        return None
    old = new = 0
    for part, key in zip(written, keys, strict=True):
        if isinstance(part, ast.Constant) and part.value is None:
            new += 1
        elif isinstance(part, ast.Constant) and part.value is ...:
            return Axis(axis.argument, new) if old == axis.dim == 0 else None
        elif old == axis.dim:
            return Axis(axis.argument, new) if isinstance(part, ast.Slice) else None
        elif isinstance(part, ast.Slice):
            old, new = old + 1, new + 1
        elif getattr(key, "kind", "") == "number":
            old += 1
        else:
            return None
    return Axis(axis.argument, new + axis.dim - old)
