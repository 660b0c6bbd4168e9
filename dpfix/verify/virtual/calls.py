"""Which DataParallel calls are in progress in this thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from dpfix.verify.virtual.machine import machine


@dataclass(frozen=True)
class WrappedCall:
    model: nn.Module
    """The wrapper, or the module that was passed to the `data_parallel` function."""
    gpus: list[int]
    dim: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def module(self) -> nn.Module:
        """The model without its wrappers."""
        module = self.model
        while isinstance(module, nn.DataParallel):
            module = module.module
        return module


_thread = threading.local()


def active_calls() -> tuple[WrappedCall, ...]:
    """Return the calls in progress, outermost first. A replica's thread inherits its parent's."""
    return getattr(_thread, "calls", ())


def home_gpu() -> int:
    """Return the GPU where this thread's tensors belong, which need not be the current one."""
    calls = active_calls()
    return calls[-1].gpus[0] if calls and len(calls[-1].gpus) == 1 else machine.thread.gpu


@contextmanager
def inside(calls: tuple[WrappedCall, ...]) -> Iterator[None]:
    previous, _thread.calls = active_calls(), calls
    try:
        yield
    finally:
        _thread.calls = previous
