"""The virtual machine: its GPUs, and the GPU and DataParallel calls that each thread is in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import nn

Perform = Callable[[Any, Any, Any], Any]
"""Runs a torch function, with its `args` and `kwargs`, on the virtual GPUs."""
Interceptor = Callable[[Any, Any, Any, Perform], Any]
"""Gets each torch call first, in every thread and in the backward pass, and returns its result."""


class _Thread(threading.local):
    gpu = 0
    calls: tuple[WrappedCall, ...] = ()


class Machine:
    def __init__(self) -> None:
        self.count = 0
        self.backing = torch.device("cpu")
        """The real device that holds every virtual GPU's tensors."""
        self.allow_mixing = False
        """Treats all devices as one, so that code which no real machine runs has a result."""
        self.gpu_by_default = False
        """Set by `torch.set_default_tensor_type("torch.cuda.FloatTensor")`."""
        self.started = False
        """Whether the script has used a GPU, which is when real CUDA starts."""
        self.in_bad_fork = False
        """True in a process that was forked after that."""
        self.interceptor: Interceptor | None = None
        self.on_mismatch: Callable[[torch.Tensor, torch.Tensor], None] | None = None
        """Gets each stray and what it meets. The stray is then moved, and nothing is raised."""
        self.thread = _Thread()

    def gpu_of(self, device: Any) -> int | None:
        """Return the GPU that a device argument names, or None for another kind of device."""
        if not isinstance(device, Integral):
            device = torch.device(device)
            if device.type != "cuda":
                return None
            device = self.thread.gpu if device.index is None else device.index
        self.start()
        if device < 0:
            raise RuntimeError("Device index must not be negative")
        if device >= self.count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal: cuda:{device} does not exist, "
                f"because this run has {self.count} GPUs"
            )
        return int(device)

    def gpu_named(self, device: Any = None) -> int:
        """Return the GPU that a `torch.cuda` argument names. A non-device means the current one."""
        gpu = self.gpu_of(device if isinstance(device, (Integral, str, torch.device)) else "cuda")
        if gpu is None:
            raise ValueError(f"Expected a cuda device, but got: {device}")
        return gpu

    def start(self) -> None:
        if self.in_bad_fork and not self.allow_mixing:
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess: a forked worker cannot use a GPU "
                "once its parent has. Keep its tensors on the CPU, or start it with 'spawn'"
            )
        self.started = True

    def note_fork(self) -> None:
        self.in_bad_fork = self.started

    def switch_to(self, gpu: int) -> int:
        """Make `gpu` this thread's current device, and return the previous one."""
        previous = self.thread.gpu
        if gpu >= 0:
            self.thread.gpu = self.gpu_named(gpu)
        return previous


machine = Machine()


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


def active_calls() -> tuple[WrappedCall, ...]:
    """Return the calls in progress, outermost first. A replica's thread inherits its parent's."""
    return machine.thread.calls


def home_gpu() -> int:
    """Return the GPU where this thread's tensors belong, which need not be the current one."""
    calls = active_calls()
    return calls[-1].gpus[0] if calls and len(calls[-1].gpus) == 1 else machine.thread.gpu


@contextmanager
def inside(calls: tuple[WrappedCall, ...]) -> Iterator[None]:
    previous, machine.thread.calls = active_calls(), calls
    try:
        yield
    finally:
        machine.thread.calls = previous
