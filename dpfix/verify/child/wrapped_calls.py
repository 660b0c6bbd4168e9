"""Watches each DataParallel call, and warns about those that cannot work."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel.scatter_gather import scatter_kwargs

from dpfix.verify.virtual.calls import WrappedCall, active_calls, inside

Observer = Callable[[WrappedCall, Callable[[], Any]], Any]
"""Gets each outermost call and a function that performs it, and returns the result."""


def watch_wrapped_calls(observer: Observer | None = None, *, split: bool = True) -> None:
    """With `split` off, every call runs whole on its first GPU."""
    real_forward = nn.DataParallel.forward
    real_function: Any = nn.parallel.data_parallel

    def handle(call: WrappedCall, module: nn.Module, real: Callable[[], Any]) -> Any:
        perform = real if split else partial(_call_whole, call, module)
        outer = active_calls()
        with inside((*outer, call)):
            if outer or getattr(call.model, "_is_replica", False):
                return perform()
            _warn_about(call, module)
            return observer(call, perform) if observer else perform()

    @wraps(real_forward)
    def forward(wrapper: nn.DataParallel[Any], /, *args: Any, **kwargs: Any) -> Any:
        call = WrappedCall(wrapper, wrapper.device_ids, getattr(wrapper, "dim", 0), args, kwargs)
        return handle(call, wrapper.module, partial(real_forward, wrapper, *args, **kwargs))

    @wraps(real_function)
    def data_parallel(
        module: nn.Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        devices = range(torch.cuda.device_count()) if device_ids is None else device_ids
        gpus = [torch._utils._get_device_index(device, optional=True) for device in devices]
        args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        real = partial(real_function, module, inputs, device_ids, output_device, dim, module_kwargs)
        return handle(WrappedCall(module, gpus, dim, args, module_kwargs or {}), module, real)

    nn.DataParallel.forward = forward  # type: ignore[assignment,method-assign]
    nn.parallel.data_parallel = data_parallel


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors that DataParallel would split or merge, with the way to reach each."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]")


def _call_whole(call: WrappedCall, module: nn.Module) -> Any:
    args, kwargs = scatter_kwargs(call.args, call.kwargs, call.gpus[:1], call.dim)
    with torch.cuda.device(call.gpus[0]):
        return module(*(args[0] if args else ()), **(kwargs[0] if kwargs else {}))


def _warn_about(call: WrappedCall, wrapped: nn.Module) -> None:
    if len(call.gpus) < 2:
        return
    model = type(call.module).__name__
    for name, inner in wrapped.named_modules():
        if isinstance(inner, nn.DataParallel) and len(inner.device_ids) > 1:
            _warn_once(
                f"{model}{name and '.'}{name} is wrapped in DataParallel twice, so each GPU "
                "tries to split its share over all GPUs again (dpfix explain DPF401)"
            )
    inputs = [*call.args, *call.kwargs.values()]
    if inputs and not any(named_tensors(inputs, "")):
        kinds = ", ".join(type(value).__name__ for value in inputs)
        _warn_once(
            f"the input of {model} ({kinds}) holds no tensor that can be split, "
            "so every GPU gets the whole batch (dpfix explain DPF501)"
        )


@cache
def _warn_once(message: str) -> None:
    print(f"dpfix: warning: {message}", file=sys.stderr)
