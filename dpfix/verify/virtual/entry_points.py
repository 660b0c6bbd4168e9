"""Ways to make a tensor that torch function modes do not see."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import replaces, wrapped
from dpfix.verify.virtual.placement import Placement, place, placement_of, tensors_in, unobserved
from dpfix.verify.virtual.tensor_methods import move


def install() -> None:
    from_dlpack = wrapped(torch.utils.dlpack.from_dlpack, _from_dlpack)
    for module in (torch, torch.utils.dlpack):
        vars(module).update(from_dlpack=from_dlpack)
    replaces(torch.nested, "nested_tensor")(_nested_tensor)
    replaces(torch.jit, "load")(_load_script)


def _from_dlpack(real: Any, ext_tensor: Any, *, device: Any = None, **options: Any) -> Tensor:
    with unobserved():
        result: Tensor = real(ext_tensor, **options)
    if isinstance(ext_tensor, Tensor):
        place(result, placement_of(ext_tensor))
    return result if device is None else result.to(device)


def _nested_tensor(real: Any, tensor_list: Any, *, device: Any = None, **options: Any) -> Any:
    if options.get("layout") == torch.jagged:  # That kind is built in Python, in plain view.
        return real(tensor_list, device=device, **options)
    if device is None:
        device = next((tensor.device for tensor in tensors_in(tensor_list)), "cpu")
    gpu = machine.gpu_of(device)
    options.pop("pin_memory", None)
    with unobserved():
        result = real(tensor_list, device=device if gpu is None else machine.backing, **options)
    place(result, Placement(gpu))
    return result


def _load_script(real: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if map_location is None or machine.gpu_of(map_location) is None:
        return real(f, map_location, *args, **kwargs)
    loaded = real(f, "cpu", *args, **kwargs).to(map_location)
    # Unlike `to`, loading also moves plain attributes.
    for module in loaded.modules():
        members = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        for name, value in members["named_attributes"]:
            if isinstance(value, Tensor):
                with unobserved():
                    module._c.setattr(name, move(value, map_location))
    return loaded
