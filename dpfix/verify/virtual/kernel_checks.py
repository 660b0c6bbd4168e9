"""Checks calls whose operands are on different devices.

Such a call is run while watching the kernels that it reaches. By then torch has turned sizes,
slice bounds and `*_as` arguments into plain numbers, so few rules are needed.
Temporaries that torch makes on the way have no placement, and take that of whatever they meet.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from dpfix.verify.virtual.kernel_rules import (
    ConflictError,
    find_conflict,
    first_conflict,
    result_placement,
    rows,
    works_on_lists,
)
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import place, placement_of, tensors_in

# These functions look at devices themselves, where they see only the backing one.
_MOVE_THEIR_OPERANDS = {"ctc_loss"}
_CHECK_THEIR_OPERANDS = {"meshgrid", "block_diag"}


def run_checked(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` and place its results. Raise `ConflictError` where CUDA would fail."""
    name = getattr(func, "__name__", "")
    if name in _MOVE_THEIR_OPERANDS:
        result = func(*args, **kwargs)
        place(result, placement_of(tensors_in((*args, *kwargs.values()))[0]))
        return result
    if name in _CHECK_THEIR_OPERANDS and not machine.allow_mixing:
        conflict = first_conflict(args)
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
            self.conflict = find_conflict(func, args, kwargs)
            if self.conflict:
                raise self.conflict
        result = func(*args, **kwargs)
        if works_on_lists(func) and isinstance(result, list):
            for item, row in zip(result, rows(args)):
                _place_result(func, item, row)
        else:
            _place_result(func, result, [*args, *kwargs.values()])
        return result


def _place_result(func: Any, result: Any, values: list[Any]) -> None:
    if placement := result_placement(func, values):
        place(result, placement)
