"""Where each tensor lives.

The placement is an attribute of the tensor's storage, so views, `Parameter(t)`, `Variable(t)` and
`p.data = t` follow it with no further work.
"""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.machine import active_calls, machine

unobserved = torch._C.DisableTorchFunction
"""Inside this block, torch shows the real devices and checks nothing."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_DPFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Placement:
    """A device, and the line that put data on it. Results share their operand's placement."""

    __slots__ = ("file", "gpu", "in_forward", "line")

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu
        frame = next(user_frames(), None)
        self.file = frame.f_code.co_filename if frame else ""
        self.line = frame.f_lineno if frame else 0
        self.in_forward = bool(active_calls())

    @property
    def device_name(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


@cache
def is_user_file(name: str) -> bool:
    if name.startswith((_TORCH, _DPFIX, "<frozen")):
        return False
    return not name.startswith(_STDLIB) or "-packages" in name


def user_frames() -> Iterator[FrameType]:
    """Yield this thread's frames outside torch, dpfix and the standard library, inmost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _holder(tensor: Tensor) -> Any:
    """Return the object that carries the tensor's placement."""
    with unobserved():
        try:
            return tensor.untyped_storage()
        except RuntimeError:
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return _holder(torch._C._functorch.get_unwrapped(tensor))
            if tensor.is_sparse:
                return _holder(tensor._values())
            return tensor if tensor.is_mkldnn else _holder(tensor.detach().values())


def known_placement(tensor: Tensor) -> Placement | None:
    """Return the placement, or None for gradients and temporaries that torch made unobserved."""
    return getattr(_holder(tensor), "placement", None)


def placement_of(tensor: Tensor) -> Placement:
    holder = _holder(tensor)
    try:
        placement: Placement = holder.placement
    except AttributeError:
        # `from_numpy` and the legacy constructors bypass torch function modes.
        with unobserved():
            placement = Placement(machine.thread.gpu if tensor.is_cuda else None)
        holder.placement = placement
    return placement


def gpu_of(tensor: Tensor) -> int | None:
    return placement_of(tensor).gpu


def place(value: Any, placement: Placement) -> None:
    """Give `placement` to each tensor in `value` that has none yet."""
    for tensor in tensors_in((value,)):
        holder = _holder(tensor)
        if not hasattr(holder, "placement"):
            holder.placement = placement


def placed(tensor: Tensor, placement: Placement) -> Tensor:
    """Return the tensor on that device: itself, or a copy if its storage is on another one."""
    known = known_placement(tensor)
    if known is not None and known.gpu != placement.gpu:
        with unobserved():
            tensor = tensor.clone()
    place(tensor, placement)
    return tensor


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among `values`, also inside lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
