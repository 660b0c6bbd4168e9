"""`torch.FloatTensor`, `torch.cuda.FloatTensor` and their kin, and the default tensor type."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import unobserved
from dpfix.verify.virtual.tensor_methods import move, require_device_type, require_type

_ELEMENTS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _TensorType(type):
    """Stands in for a legacy type, which would bypass torch function modes."""

    real: Any
    is_cuda: bool

    @property
    def full_name(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        require_device_type(cls.is_cuda, device)
        if len(args) == 1 and isinstance(args[0], Tensor):
            require_type(cls.full_name, args[0].type())
            return args[0][...] if args[0].dtype == cls.real.dtype else cls.real(args[0])
        with unobserved():
            tensor = cls.real(*args, **kwargs)
            default = "cuda" if cls.is_cuda else "cpu"
            return move(tensor, default if device is None else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.type() == cls.full_name

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)


def install() -> None:
    for element in _ELEMENTS:
        real = getattr(torch, f"{element}Tensor")
        for module in (torch, torch.cuda):
            members = {"__module__": module.__name__, "real": real, "is_cuda": module is torch.cuda}
            setattr(module, real.__name__, _TensorType(real.__name__, (), members))

    real_set_default = torch._C._set_default_tensor_type

    def set_default(tensor_type: Any) -> None:
        machine.gpu_by_default = tensor_type.is_cuda is True
        real_set_default(tensor_type.real if isinstance(tensor_type, _TensorType) else tensor_type)
        Tensor.__new__ = _new_tensor  # type: ignore[method-assign]

    torch._C._set_default_tensor_type = set_default  # type: ignore[assignment]


def _new_tensor(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Make `torch.Tensor(2, 3)` follow the default type onto a GPU."""
    tensor = torch._C.TensorBase.__new__(cls, *args, **kwargs)
    is_alias = bool(args) and isinstance(args[0], Tensor)
    return tensor.cuda() if machine.gpu_by_default and not is_alias else tensor
