"""Checks a call whose operands are on different devices, by the rules of CUDA's kernels.

Such a call is run while watching the kernels that it reaches. By then torch has turned sizes,
slice bounds and `*_as` arguments into plain numbers, so few rules are needed.

Temporaries that torch makes on the way have no placement, and take that of whatever they meet.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import (
    Placement,
    known_placement,
    place,
    placement_of,
    tensors_in,
)

# These functions look at devices themselves, where they see only the backing one.
_MOVE_THEIR_OPERANDS = {"ctc_loss"}
_CHECK_THEIR_OPERANDS = {"meshgrid", "block_diag"}
Operand = tuple[Tensor, Placement]

_ANY_DEVICE = {"copy", "bernoulli", "is_same_size", "is_set_to", "_assert_tensor_metadata"}
_READS_BY_INDEX = {"index", "_unsafe_index"}
_WRITES_BY_INDEX = {"index_put", "_index_put_impl", "_unsafe_index_put"}
_FILLING = {"fill", "masked_fill", "index_fill"}
_FOLLOW_THEIR_FIRST_OPERAND = {"copy", "bernoulli", *_WRITES_BY_INDEX, *_FILLING}
_ON_LISTS = ("_foreach_", "_fused_ada", "_fused_sgd", "_amp_foreach_")

# Pointwise kernels accept a 0-dim CPU operand. These sets are where torch's tag misleads.
_POINTWISE_WITHOUT_CPU_SCALARS = {
    *("addcdiv", "clamp", "clamp_min", "clamp_max", "equal", "gcd", "lcm"),
    *("igamma", "igammac", "logaddexp", "logaddexp2", "nextafter"),
}
_OTHERS_WITH_CPU_SCALARS = {
    *("eq", "ne", "ge", "gt", "le", "lt", "rsub", "floor_divide", "copysign", "allclose", "dist"),
    "binary_cross_entropy_with_logits",
}
_ONLY_THIRD_MAY_BE_A_CPU_SCALAR = {"addcmul", "lerp"}


class ConflictError(Exception):
    """Two operands that a CUDA kernel would refuse."""

    def __init__(self, first: Tensor, second: Tensor, indexing: bool = False) -> None:
        self.first = first
        self.second = second
        self.indexing = indexing


def run_checked(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` and place its results. Raise `ConflictError` where CUDA would fail."""
    name = getattr(func, "__name__", "")
    if name in _MOVE_THEIR_OPERANDS:
        result = func(*args, **kwargs)
        place(result, placement_of(tensors_in((*args, *kwargs.values()))[0]))
        return result
    if name in _CHECK_THEIR_OPERANDS and not machine.allow_mixing:
        conflict = _first_conflict(args)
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
        if not machine.allow_mixing:
            self.conflict = _find_conflict(func, args, kwargs)
            if self.conflict:
                raise self.conflict
        result = func(*args, **kwargs)
        if _works_on_lists(func) and isinstance(result, list):
            for item, row in zip(result, _rows(args)):
                _place_result(func, item, row)
        else:
            _place_result(func, result, [*args, *kwargs.values()])
        return result


def _place_result(func: Any, result: Any, values: list[Any]) -> None:
    if placement := _result_placement(func, values):
        place(result, placement)


def _find_conflict(func: Any, args: Any, kwargs: Any) -> ConflictError | None:
    full_name = func.overloadpacket.__name__
    name = full_name.rstrip("_")
    values = [*args, *kwargs.values()]
    if name in _ANY_DEVICE or not _first_conflict(values):
        return None
    if _works_on_lists(func):
        return _list_conflict(full_name, args)
    if name in _READS_BY_INDEX:
        return _reading_conflict(args[0], args[1])
    if name in _WRITES_BY_INDEX:
        return _writing_conflict(*args[:4])
    if name in _FILLING:
        return _filling_conflict(name, args)
    if name == "where":
        # It goes to the first GPU among its operands, and takes the 0-dim ones along.
        home = next(tensor for tensor, placement in _placed(values) if placement.gpu is not None)
        return _first_conflict([home, *(t for t in tensors_in(values) if t.dim() > 0)])
    if torch.Tag.pointwise in func.tags or name in _OTHERS_WITH_CPU_SCALARS:
        return _pointwise_conflict(full_name, args, kwargs)
    return _first_conflict(values)


def _result_placement(func: Any, values: list[Any]) -> Placement | None:
    placements = [placement for _, placement in _placed(values)]
    if not placements:
        return None
    if func.overloadpacket.__name__.rstrip("_") in _FOLLOW_THEIR_FIRST_OPERAND:
        return placements[0]
    return leading_placement(placements)


def leading_placement(placements: list[Placement]) -> Placement:
    """Return where the result of a legal mix lives: on the first GPU among its operands."""
    return next((p for p in placements if p.gpu is not None), placements[0])


def _works_on_lists(func: Any) -> bool:
    return bool(func.__name__.startswith(_ON_LISTS))


def _rows(args: Any) -> list[list[Any]]:
    """Return the arguments of a call on lists of tensors, for each position in the lists."""
    return [
        [arg[row] if isinstance(arg, (list, tuple)) and len(arg) > row else arg for arg in args]
        for row in range(len(args[0]))
    ]


def _first_conflict(values: Iterable[Any]) -> ConflictError | None:
    """Apply the rule of most kernels: all tensors are on one device."""
    operands = _placed(values)
    for tensor, placement in operands[1:]:
        if placement.gpu != operands[0][1].gpu:
            return ConflictError(operands[0][0], tensor)
    return None


def _placed(values: Iterable[Any]) -> list[Operand]:
    return [(t, placement) for t in tensors_in(values) if (placement := known_placement(t))]


def _on_cpu(value: Any) -> bool:
    return any(placement.gpu is None for _, placement in _placed([value]))


def _pointwise_conflict(full_name: str, args: Any, kwargs: Any) -> ConflictError | None:
    """Check a pointwise kernel, which may read a 0-dim CPU tensor but not write it."""
    name = full_name.rstrip("_")
    if name in _POINTWISE_WITHOUT_CPU_SCALARS:
        return _first_conflict([*args, *kwargs.values()])
    in_place = full_name.startswith("__i") or full_name == name + "_"
    strict = 2 if name in _ONLY_THIRD_MAY_BE_A_CPU_SCALAR else 1 if in_place else 0
    read = tensors_in([*args[strict:], *kwargs.values()])
    others = [tensor for tensor in read if tensor.dim() > 0 or not _on_cpu(tensor)]
    return _first_conflict([*args[:strict], *others, kwargs.get("out")])


def _list_conflict(full_name: str, args: Any) -> ConflictError | None:
    """Check each position of the lists alone, as the plain operator would."""
    plain = full_name.removeprefix("_foreach_")
    if plain.startswith("copy"):
        return None
    if plain.startswith(("addcdiv", "addcmul")):
        args = args[:3]  # The factors come as a CPU tensor.
    for row in _rows(args):
        conflict = (
            _first_conflict(row) if plain == full_name else _pointwise_conflict(plain, row, {})
        )
        if conflict:
            return conflict
    return None


def _reading_conflict(source: Tensor, indices: Any) -> ConflictError | None:
    for index in tensors_in(indices):
        if not _on_cpu(index) and _first_conflict([source, index]):
            return ConflictError(source, index, indexing=True)
    return None


def _writing_conflict(
    target: Tensor, indices: Any, value: Tensor, accumulate: bool = False
) -> ConflictError | None:
    """Check a write by index, which moves the indices and a 0-dim value to the target."""
    if value.dim() == 0:
        return None
    masks = tensors_in(indices)
    one_mask = len(masks) == 1 and masks[0].dtype in (torch.bool, torch.uint8)
    if one_mask and value.numel() == 1 and _on_cpu(value) and not accumulate:
        if not _first_conflict([target, masks]):
            return None  # It becomes masked_fill, with the value as a number.
    return _first_conflict([target, value])


def _filling_conflict(name: str, args: Any) -> ConflictError | None:
    """Check a fill. Its value is read as a number, but on a GPU it picks masked_fill's kernel."""
    return _first_conflict(args if name == "masked_fill" and _on_cpu(args[0]) else args[:-1])
