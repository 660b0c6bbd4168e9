"""CUDA's rules for operands that are on different devices.

A call with mixed operands is run while watching the kernels that it reaches. By then torch has
turned sizes, slice bounds and `*_as` arguments into plain numbers, so few rules are needed.
Temporaries that torch makes on the way have no placement, and take that of whatever they meet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import Placement, known_placement, place, tensors_in

Operand = tuple[Tensor, Placement]

# These functions look at devices themselves, where they see only the backing one.
_MOVE_THEIR_OPERANDS = {"ctc_loss"}
_CHECK_THEIR_OPERANDS = {"meshgrid", "block_diag"}

_ANY_DEVICE = {"copy", "is_same_size", "is_set_to", "_assert_tensor_metadata"}
_INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}
_FILLING = {"fill", "masked_fill", "index_fill"}
# Pointwise kernels accept a 0-dim CPU operand. These two sets are where torch's tag misleads.
_POINTWISE_WITHOUT_CPU_SCALARS = {
    *("clamp", "clamp_min", "clamp_max", "equal", "gcd", "lcm"),
    *("igamma", "igammac", "logaddexp", "logaddexp2", "nextafter"),
}
_OTHERS_WITH_CPU_SCALARS = {
    *("eq", "ne", "ge", "gt", "le", "lt", "rsub", "floor_divide", "copysign", "allclose", "dist"),
    "binary_cross_entropy_with_logits",
}


class ConflictError(Exception):
    """Two operands that a CUDA kernel would refuse."""

    def __init__(self, first: Tensor, second: Tensor, indexing: bool = False) -> None:
        self.first = first
        self.second = second
        self.indexing = indexing


def run_checked(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `func` and places its results. Raises `ConflictError` where CUDA would fail."""
    name = getattr(func, "__name__", "")
    if name in _MOVE_THEIR_OPERANDS:
        return func(*args, **kwargs)
    if name in _CHECK_THEIR_OPERANDS and not machine.allow_mixing:
        conflict = _first_conflict(_with_placements(tensors_in(args)))
        if conflict:
            raise conflict
    watcher = _KernelWatcher()  # type: ignore[no-untyped-call]
    try:
        with watcher:
            return func(*args, **kwargs)
    except RuntimeError:
        if watcher.conflict is None:
            raise
    # The TorchScript interpreter replaces the exceptions that pass through it.
    raise watcher.conflict


class _KernelWatcher(TorchDispatchMode):  # type: ignore[no-untyped-call]
    conflict: ConflictError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # In inference mode, composite operators arrive whole.
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.__name__.startswith(("_foreach", "_fused", "_amp")):
            return func(*args, **kwargs)  # Optimizers keep step counts on the CPU.
        operands = _with_placements(tensors_in((*args, *kwargs.values())))
        if not machine.allow_mixing:
            self.conflict = _find_conflict(func, args, kwargs, operands)
            if self.conflict:
                raise self.conflict
        result = func(*args, **kwargs)
        if operands:
            place(result, leading_placement([placement for _, placement in operands]))
        return result


def leading_placement(placements: list[Placement]) -> Placement:
    """Where the result of a legal mix lives: on the first GPU among its operands."""
    return next((p for p in placements if p.gpu is not None), placements[0])


def _with_placements(tensors: list[Tensor]) -> list[Operand]:
    return [(tensor, placement) for tensor in tensors if (placement := known_placement(tensor))]


def _find_conflict(
    func: Any, args: Any, kwargs: Any, operands: list[Operand]
) -> ConflictError | None:
    full_name = func.overloadpacket.__name__
    name = full_name.rstrip("_")
    if name in _ANY_DEVICE or len({placement.gpu for _, placement in operands}) < 2:
        return None
    if name in _INDEXING:
        return _indexing_conflict(args)
    if name in _FILLING and func._overloadname.endswith("Tensor"):
        return _first_conflict(_with_placements(tensors_in(args[:-1])))
    if _accepts_cpu_scalars(func, name):
        in_place = full_name.startswith("__i") or full_name == name + "_"
        written = args[0] if in_place else kwargs.get("out")
        operands = [
            (tensor, placement)
            for tensor, placement in operands
            if tensor is written or tensor.dim() > 0 or placement.gpu is not None
        ]
    return _first_conflict(operands)


def _accepts_cpu_scalars(func: Any, name: str) -> bool:
    if torch.Tag.pointwise in func.tags:
        return name not in _POINTWISE_WITHOUT_CPU_SCALARS
    return name in _OTHERS_WITH_CPU_SCALARS


def _indexing_conflict(args: Any) -> ConflictError | None:
    """Indices may be on the CPU, and a 0-dim value to store may be anywhere."""
    indexed = _with_placements([args[0]])
    for index, placement in _with_placements(tensors_in(args[1])):
        if placement.gpu is not None and _first_conflict([*indexed, (index, placement)]):
            return ConflictError(args[0], index, indexing=True)
    values = [value for value in tensors_in(args[2:]) if value.dim() > 0]
    return _first_conflict(indexed + _with_placements(values))


def _first_conflict(operands: list[Operand]) -> ConflictError | None:
    for tensor, placement in operands[1:]:
        if placement.gpu != operands[0][1].gpu:
            return ConflictError(operands[0][0], tensor)
    return None
