"""The torch function mode that checks each call's operands and places its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_map

from dpfix.verify.virtual.cuda.autocast import run_as_on_cuda
from dpfix.verify.virtual.cuda.randomness import RANDOM_FUNCTIONS, Streams
from dpfix.verify.virtual.explain import mismatch_error, stray_and_other
from dpfix.verify.virtual.kernels import ConflictError, leading_placement, run_checked
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.placement import Placement, place, placed, placement_of, tensors_in
from dpfix.verify.virtual.tensor_methods import HANDLERS, move

_Tensor: Any = Tensor

_UNCHECKED = {
    # Frequent questions whose answers hold no tensor.
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_complex),
    *(_Tensor.shape.__get__, _Tensor.dtype.__get__, _Tensor.requires_grad.__get__),
    # This is asked before a tensor's device is changed.
    torch._has_compatible_shallow_copy_type,
    # `backward` checks these where they enter the autograd engine.
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_FACTORIES = {*_device._device_constructors(), torch.normal}
_FOLLOW_THEIR_DATA = {
    *(torch.tensor, torch.as_tensor, torch.asarray, torch.normal),
    *(torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor),
}


class VirtualGpuMode(TorchFunctionMode):
    def __init__(self, streams: Streams) -> None:
        self.streams = streams

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _UNCHECKED:
            return func(*args, **kwargs)
        if machine.interceptor is not None:
            return machine.interceptor(func, args, kwargs, self._perform)
        return self._perform(func, args, kwargs)

    def _perform(self, func: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("pin_memory"):  # Pinning needs a driver.
            kwargs = {**kwargs, "pin_memory": False}
        if func in HANDLERS:
            return HANDLERS[func](func, *args, **kwargs)
        if kwargs.get("device") is not None:
            return self._create(func, args, kwargs, kwargs["device"])
        if func in _FACTORIES and not _follows_an_operand(func, args, kwargs):
            default = _device.CURRENT_DEVICE or ("cuda" if machine.gpu_by_default else "cpu")
            return self._create(func, args, kwargs, default)
        return self.operate(func, args, kwargs)

    def _create(self, func: Any, args: Any, kwargs: Any, device: Any) -> Any:
        gpu = machine.gpu_of(device)
        kwargs = {**kwargs, "device": device if gpu is None else machine.backing}
        result = self._run(partial(func, *args, **kwargs), func, kwargs, gpu)
        if not isinstance(result, Tensor):
            return result
        if func in (torch.as_tensor, torch.asarray) and gpu is not None:
            # The result may share memory with a NumPy array, which a GPU tensor never does.
            result = result if tensors_in(args) else result.clone()
        return placed(result, Placement(gpu))

    def operate(self, func: Any, args: Any, kwargs: Any, *, opaque: bool = False) -> Any:
        """Run an operator. An `opaque` one may reach tensors that are not among its arguments."""
        operands = tensors_in((*args, *kwargs.values()))
        if not operands:
            return func(*args, **kwargs)
        placements = [placement_of(operand) for operand in operands]
        lead = leading_placement(placements)
        mixed = opaque or any(placement.gpu != lead.gpu for placement in placements)
        run = partial(run_checked, func, args, kwargs) if mixed else partial(func, *args, **kwargs)
        try:
            result = self._run(run, func, kwargs, lead.gpu)
        except ConflictError as conflict:
            stray, other = stray_and_other(operands, conflict)
            if machine.on_mismatch is None or all(stray is not operand for operand in operands):
                raise mismatch_error(_name(func), operands, conflict) from None
            machine.on_mismatch(stray, other)
            moved = move(stray, placement_of(other).device_name)
            args, kwargs = tree_map(lambda v: moved if v is stray else v, (args, kwargs))
            return self.operate(func, args, kwargs, opaque=opaque)
        if func is not Tensor.tolist:  # Its long list of numbers is slow to search.
            place(result, lead)
        return result

    def _run(self, run: Callable[[], Any], func: Any, kwargs: Any, gpu: int | None) -> Any:
        if gpu is not None:
            machine.start()
            if machine.backing.type == "cpu":
                run = partial(run_as_on_cuda, run)
        if _name(func) in RANDOM_FUNCTIONS:
            return self.streams.draw(gpu, run, kwargs.get("generator"))
        return run()


def _follows_an_operand(func: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a factory's result goes where its operand is. Most read one as a size."""
    if kwargs.get("out") is not None:
        return True
    return func in _FOLLOW_THEIR_DATA and any(
        isinstance(value, Tensor) for value in (*args, *kwargs.values())
    )


def _name(func: Any) -> str:
    return _stripped(getattr(func, "__name__", "an operator"))


@cache
def _stripped(name: str) -> str:
    return name.strip("_")
