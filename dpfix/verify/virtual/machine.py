"""The virtual machine: how many GPUs it has, and which one each thread is using."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

Perform = Callable[[Any, Any, Any], Any]
"""Runs a torch function, with its `args` and `kwargs`, on the virtual GPUs."""
Interceptor = Callable[[Any, Any, Any, Perform], Any]
"""Gets each torch call first, in every thread and in the backward pass, and returns its result."""


class _Thread(threading.local):
    gpu = 0


class Machine:
    def __init__(self) -> None:
        self.count = 0
        self.backing = torch.device("cpu")
        """The real device that holds every virtual GPU's tensors."""
        self.allow_mixing = False
        """Treats all devices as one, so that code which no real machine runs has a result."""
        self.gpu_by_default = False
        """Set by `torch.set_default_tensor_type("torch.cuda.FloatTensor")`."""
        self.interceptor: Interceptor | None = None
        self.thread = _Thread()

    def gpu_of(self, device: Any) -> int | None:
        """The GPU that a device argument names, or None if it names another kind of device."""
        if not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                return None
            device = self.thread.gpu if device.index is None else device.index
        if device < 0:
            raise RuntimeError("Device index must not be negative")
        if device >= self.count:
            raise RuntimeError(
                f"CUDA error: invalid device ordinal: cuda:{device} does not exist, "
                f"because this run has {self.count} GPUs"
            )
        return int(device)

    def switch_to(self, gpu: int) -> int:
        """Makes `gpu` this thread's current device, and returns the previous one."""
        previous = self.thread.gpu
        if gpu >= 0:
            self.gpu_of(gpu)
            self.thread.gpu = gpu
        return previous


machine = Machine()
