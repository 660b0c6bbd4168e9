"""Virtual GPUs in the backward pass.

The autograd engine computes gradients unobserved, so they get their placement wherever they
reach Python: in a custom `Function.backward`, a hook, `.grad` or `autograd.grad`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, Variable
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.mode import VirtualGpuMode
from dpfix.verify.virtual.patching import replaces
from dpfix.verify.virtual.placement import (
    Placement,
    known_placement,
    placed,
    placement_of,
    unobserved,
)


def install(mode: VirtualGpuMode) -> None:
    Variable._execution_engine = _Engine(Variable._execution_engine, mode)  # type: ignore[assignment]
    _remember_placements_in_forward()
    _ignore_devices_in_recomputation()
    replaces(BackwardCFunction, "apply")(_backward)


class _Engine:
    """Turns the mode back on, because torch calls `backward` from inside it."""

    def __init__(self, real: Any, mode: VirtualGpuMode) -> None:
        self.real = real
        self.mode = mode

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def run_backward(self, outputs: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        _check_gradients("backward() was given", grads, _placements(outputs))
        if self.mode in torch.overrides._get_current_function_mode_stack():  # type: ignore[no-untyped-call]
            return self.real.run_backward(outputs, grads, *args, **kwargs)
        with self.mode:
            results = self.real.run_backward(outputs, grads, *args, **kwargs)
        if results is None:
            return None
        inputs = args[2] if len(args) > 2 else kwargs["inputs"]
        return _place_each(results, _placements(inputs))


def _remember_placements_in_forward() -> None:
    real_apply = Function.__dict__["apply"]  # A class method, written in Python or in C.

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        result = real_apply.__get__(None, cls)(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        with unobserved():
            nodes = (output.grad_fn for output in outputs if isinstance(output, Tensor))
            node: Any = next((node for node in nodes if isinstance(node, BackwardCFunction)), None)
            if node is not None and not hasattr(node, "output_placements"):
                node.input_placements = _placements(
                    [arg if isinstance(arg, Tensor) and arg.requires_grad else None for arg in args]
                )
                node.output_placements = _placements(outputs)
        return result

    Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]


def _ignore_devices_in_recomputation() -> None:
    """Make activation checkpointing compare real devices, which are all that it noted."""
    checks = checkpoint._allowed_determinism_checks_to_fns
    real_check = checks["default"]

    def check(tensor: Tensor) -> Any:
        with unobserved():
            return real_check(tensor)

    checks["default"] = check


def _backward(real: Any, node: Any, *grads: Any) -> Any:
    if not hasattr(node, "output_placements"):
        return real(node, *grads)
    # Each GPU has its own backward thread, in which that GPU is the current device.
    gpus = (p.gpu for p in node.output_placements if p and p.gpu is not None)
    previous = machine.switch_to(next(gpus, -1))
    try:
        result = real(node, *_place_each(grads, node.output_placements))
    finally:
        machine.switch_to(previous)
    returned = result if isinstance(result, tuple) else (result,)
    _check_gradients(f"{type(node).__name__} returned", returned, node.input_placements)
    return result


def _placements(values: Sequence[Any]) -> list[Placement | None]:
    return [placement_of(value) if isinstance(value, Tensor) else None for value in values]


def _place_each(grads: Sequence[Any], placements: Sequence[Placement | None]) -> tuple[Any, ...]:
    return tuple(
        placed(grad, placement) if placement and isinstance(grad, Tensor) else grad
        for grad, placement in zip(grads, placements)
    )


def _check_gradients(
    source: str, grads: Sequence[Any], placements: Sequence[Placement | None]
) -> None:
    if machine.allow_mixing:
        return
    for index, (grad, expected) in enumerate(zip(grads, placements)):
        # The engine moves a 0-dim gradient by itself.
        found = known_placement(grad) if isinstance(grad, Tensor) and grad.dim() else None
        if found and expected and found.gpu != expected.gpu:
            raise RuntimeError(
                f"{source} an invalid gradient at index {index} - "
                f"expected device {expected.device_name} but got {found.device_name}"
            )
