"""Which DataParallel calls are in progress in this thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn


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
    """Outermost first. A replica's thread inherits the calls of the thread that started it."""
    return getattr(_thread, "calls", ())


@contextmanager
def inside(calls: tuple[WrappedCall, ...]) -> Iterator[None]:
    previous, _thread.calls = active_calls(), calls
    try:
        yield
    finally:
        _thread.calls = previous
