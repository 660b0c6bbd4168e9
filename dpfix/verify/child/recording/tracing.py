"""Notes each operation of one call, to find where two runs part."""

from __future__ import annotations

from typing import Any

import torch

from dpfix.verify.child.locations import current_location
from dpfix.verify.child.recording.sketches import real_numbers
from dpfix.verify.records import Operation
from dpfix.verify.virtual.placement import tensors_in, unobserved

_MOST_OPERATIONS = 100_000
_MOVES = {"to", "cuda", "cpu", "type", "type_as", "__get__"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new", "new_empty", "resize_"}


def trace(operations: list[Operation], layer: str, func: Any, result: Any) -> None:
    name = getattr(func, "__name__", "")
    if name in _MOVES or name in _UNINITIALISED or len(operations) > _MOST_OPERATIONS:
        return
    with unobserved():
        # Integers are mostly positions, which rightly start again on each GPU.
        tensors = [tensor for tensor in tensors_in([result]) if tensor.is_floating_point()]
        if not tensors:
            return
        values = torch.cat([real_numbers(t).double() for t in tensors]).nan_to_num(0, 0, 0)
        sums = float(values.sum()), float(values.square().sum())
    operations.append(Operation(layer, name.strip("_"), current_location(), len(values), *sums))
