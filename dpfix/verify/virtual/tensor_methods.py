"""The functions and properties that ask for a tensor's device, change it, or need the CPU."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from dpfix.verify.virtual.explain import describe
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import (
    Placement,
    gpu_of,
    known_placement,
    place,
    placed,
    placement_of,
    tensors_in,
)

Handler = Callable[..., Any]
HANDLERS: dict[Any, Handler] = {}
"""Each takes the real function and then its arguments."""

_Tensor: Any = Tensor  # Its properties are descriptors, which the type stubs do not show.


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@_handles(_Tensor.device.__get__)
def _device(real: Any, tensor: Tensor) -> Any:
    gpu = gpu_of(tensor)
    return real(tensor) if gpu is None else torch.device("cuda", gpu)


@_handles(_Tensor.is_cuda.__get__)
def _is_cuda(real: Any, tensor: Tensor) -> bool:
    return gpu_of(tensor) is not None


@_handles(_Tensor.is_cpu.__get__)
def _is_cpu(real: Any, tensor: Tensor) -> bool:
    return gpu_of(tensor) is None and real(tensor)


@_handles(Tensor.get_device, torch.get_device)
def _get_device(real: Any, tensor: Tensor) -> int:
    gpu = gpu_of(tensor)
    return -1 if gpu is None else gpu


@_handles(torch.device)
def _new_device(real: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Integral):
        return real("cuda", int(args[0]))
    return real(*args, **kwargs)


def _spell_out(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Rewrite `.to(0)` and `.to(other)`, which torch would resolve to real devices."""
    if "device" in kwargs:
        args = (kwargs.pop("device"), *args)
    for name in ("tensor", "other"):
        if name in kwargs:
            args = (kwargs.pop(name), *args)
    if args and isinstance(args[0], Tensor):
        return (_device(_Tensor.device.__get__, args[0]), args[0].dtype, *args[1:])
    if args and isinstance(args[0], Integral):
        return (torch.device("cuda", int(args[0])), *args[1:])
    return args


@_handles(torch._C._nn._parse_to)
def _parse_to(real: Any, *args: Any, **kwargs: Any) -> Any:
    return real(*_spell_out(args, kwargs), **kwargs)


@_handles(Tensor.to)
def _to(real: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    args = _spell_out(args, kwargs)
    placement = placement_of(tensor)
    if args and isinstance(args[0], (str, torch.device)):
        gpu = machine.gpu_of(args[0])
        if gpu is not None:
            args = (machine.backing, *args[1:])
        if gpu != placement.gpu:
            placement = Placement(gpu)
            args, kwargs["copy"] = args[:3], True
    result: Tensor = real(tensor, *args, **kwargs)
    place(result, placement)
    return result


def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Do `Tensor.to` for virtual devices. Call it with the mode off."""
    result: Tensor = _to(Tensor.to, tensor, *args, **kwargs)
    return result


@_handles(Tensor.cuda)
def _cuda(real: Any, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    if device is not None and machine.gpu_of(device) is None:
        raise RuntimeError("Invalid device, must be cuda device")
    return move(tensor, "cuda" if device is None else device, tensor.dtype, *args, **kwargs)


@_handles(Tensor.cpu)
def _cpu(real: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
    return move(tensor, "cpu", **kwargs)


@_handles(Tensor.type_as)
def _type_as(real: Any, tensor: Tensor, other: Tensor) -> Tensor:
    return move(tensor, other)


@_handles(Tensor.type)
def _type(real: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    gpu = gpu_of(tensor)
    if dtype is None:
        name = real(tensor).replace("torch.cuda.", "torch.")
        return name if gpu is None else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return move(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    wants_gpu = ".cuda." in name or (name == "torch.Tensor" and machine.gpu_by_default)
    element = real(torch.empty(0, device="cpu"), name.replace(".cuda.", ".")).dtype
    if not wants_gpu:
        return move(tensor, "cpu", element)
    return move(tensor, "cuda" if gpu is None else gpu, element)


@_handles(Tensor.new)
def _new(real: Any, tensor: Tensor, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    require_device_type(gpu_of(tensor) is not None, device)
    if len(args) == 1 and isinstance(args[0], Tensor):
        require_type(_type(Tensor.type, tensor), _type(Tensor.type, args[0]))
    result: Tensor = real(tensor, *args, **kwargs)
    place(result, placement_of(tensor))
    return result if device is None else move(result, device)


@_handles(Tensor.new_tensor)
def _new_tensor(real: Any, tensor: Tensor, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    gpu = gpu_of(tensor) if device is None else machine.gpu_of(device)
    result: Tensor = real(
        tensor, *args, device=device if gpu is None else machine.backing, **kwargs
    )
    place(result, Placement(gpu))
    return result


def require_type(expected: str, found: str) -> None:
    """Refuse a tensor of the other device type, which a legacy constructor cannot alias."""
    if (".cuda." in expected) != (".cuda." in found) and not machine.allow_mixing:
        raise TypeError(f"expected {expected} (got {found})")


def require_device_type(is_cuda: bool, device: Any) -> None:
    """Refuse a `device` that is not of the legacy constructor's own type."""
    if device is not None and (machine.gpu_of(device) is not None) != is_cuda:
        if not machine.allow_mixing:
            expected = "cuda" if is_cuda else "cpu"
            raise RuntimeError(f"legacy constructor expects device type {expected}, not {device}")


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(real: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    placement = placement_of(tensor)
    if placement.gpu is None:
        return real(tensor, *args, **kwargs)
    if not (kwargs.get("force") or machine.allow_mixing):
        raise TypeError(
            f"can't convert {placement.device_name} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return real(move(tensor, "cpu"), *args, **kwargs)


@_handles(Tensor.pin_memory)
def _pin_memory(real: Any, tensor: Tensor, device: Any = None) -> Tensor:
    if gpu_of(tensor) is not None:
        name = _type(Tensor.type, tensor)
        raise RuntimeError(f"cannot pin '{name}' only dense CPU tensors can be pinned")
    return move(tensor, copy=True)


@_handles(torch._pack_padded_sequence)
def _pack(real: Any, padded: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    placement = placement_of(lengths)
    if placement.gpu is not None and not machine.allow_mixing:
        raise RuntimeError(
            "'lengths' argument should be a 1D CPU int64 tensor, but got "
            f"{lengths.dim()}D {placement.device_name} Long tensor\n  {describe(lengths)}"
        )
    data, batch_sizes = real(padded, lengths, batch_first)
    place(data, placement_of(padded))
    return data, batch_sizes


@_handles(torch._pad_packed_sequence)
def _unpack(real: Any, data: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    _require_cpu("batch_sizes", batch_sizes)
    padded, lengths = real(data, batch_sizes, *args)
    place(padded, placement_of(data))
    return padded, lengths


@_handles(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(real: Any, *args: Any, **kwargs: Any) -> Any:
    for indices in tensors_in((*args[1:], kwargs.get("tensor_indices_or_sections"))):
        _require_cpu("tensor_indices_or_sections", indices)
    return real(*args, **kwargs)


def _require_cpu(name: str, tensor: Tensor) -> None:
    if gpu_of(tensor) is not None and not machine.allow_mixing:
        raise RuntimeError(f"'{name}' should be a CPU tensor, but got {describe(tensor)}")


@_handles(_Tensor.data.__set__)
def _set_data(real: Any, tensor: Tensor, data: Any) -> None:
    """Set `.data`. A weight that changes device loses its gradient accumulator and its hooks."""
    if isinstance(data, Tensor) and tensor.requires_grad and tensor.layout == torch.strided:
        old, new = known_placement(tensor), known_placement(data)
        if old and new and old.gpu != new.gpu:
            # So does one that changes its type, which torch can see.
            other = torch.float32 if tensor.dtype == torch.float64 else torch.float64
            real(tensor, torch.empty(0, dtype=other, device=tensor.device))
    real(tensor, data)


@_handles(_Tensor.grad.__get__)
def _get_grad(real: Any, tensor: Tensor) -> Any:
    grad = real(tensor)
    if grad is None:
        return None
    # The backward pass of a virtual move copies nothing, so two devices may share a gradient.
    own = placed(grad, placement_of(tensor))
    if own is not grad:
        tensor.grad = own
    return own


@_handles(_Tensor.grad.__set__)
def _set_grad(real: Any, tensor: Tensor, grad: Tensor | None) -> None:
    if grad is not None and gpu_of(grad) != gpu_of(tensor) and not machine.allow_mixing:
        raise RuntimeError(
            f"attempting to assign a gradient on {placement_of(grad).device_name} "
            f"to a tensor on {placement_of(tensor).device_name}"
        )
    real(tensor, grad)


@_handles(Tensor.register_hook)
def _register_hook(real: Any, tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    placement = placement_of(tensor)
    return real(tensor, lambda grad: hook(None if grad is None else placed(grad, placement)))


@_handles(Tensor.__repr__)
def _repr(real: Any, tensor: Tensor, **kwargs: Any) -> str:
    text: str = real(tensor, **kwargs)
    placement = placement_of(tensor)
    if placement.gpu is None:
        return text
    if tensor.is_cuda:
        return text.replace("cuda:0", placement.device_name)
    values, bracket, rest = text.rpartition("]") if tensor.dim() else ("", "", text)
    end = rest.index(",") if "," in rest else len(rest) - 1
    return f"{values}{bracket}{rest[:end]}, device='{placement.device_name}'{rest[end:]}"
