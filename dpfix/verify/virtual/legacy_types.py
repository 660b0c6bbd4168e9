"""`torch.cuda.FloatTensor` and its kin, and making one of them the default type."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import unobserved
from dpfix.verify.virtual.tensor_methods import move

_ELEMENTS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _GpuTensorType(type):
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if len(args) == 1 and isinstance(args[0], Tensor):
            if not isinstance(args[0], cls):
                raise TypeError(f"expected torch.cuda.{cls.__name__} (got {args[0].type()})")
            return args[0][...]
        with unobserved():
            return move(cls.on_cpu(*args), "cuda" if device is None else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.type() == f"torch.cuda.{cls.__name__}"


def install() -> None:
    for element in _ELEMENTS:
        on_cpu = getattr(torch, f"{element}Tensor")
        members = {"__module__": "torch.cuda", "on_cpu": on_cpu, "dtype": on_cpu.dtype}
        gpu_type = _GpuTensorType(on_cpu.__name__, (), {**members, "is_cuda": True})
        setattr(torch.cuda, on_cpu.__name__, gpu_type)

    real_set_default = torch._C._set_default_tensor_type

    def set_default(tensor_type: Any) -> None:
        machine.gpu_by_default = isinstance(tensor_type, _GpuTensorType)
        real_set_default(getattr(tensor_type, "on_cpu", tensor_type))
        Tensor.__new__ = _new_tensor  # type: ignore[method-assign]

    torch._C._set_default_tensor_type = set_default  # type: ignore[assignment]


def _new_tensor(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.Tensor(2, 3)` makes a tensor of the default type."""
    tensor = Tensor.__base__.__new__(cls, *args, **kwargs)
    is_alias = bool(args) and isinstance(args[0], Tensor)
    return tensor.cuda() if machine.gpu_by_default and not is_alias else tensor
