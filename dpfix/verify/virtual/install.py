"""Turns the virtual GPUs on, for the rest of the process."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.verify.virtual import backward, copies, entry_points, legacy_types
from dpfix.verify.virtual.cuda import api
from dpfix.verify.virtual.cuda.randomness import Streams
from dpfix.verify.virtual.distributed import process_groups, sync_batch_norm
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.mode import VirtualGpuMode
from dpfix.verify.virtual.patching import replaces
from dpfix.verify.virtual.placement import placement_of


def install(count: int, *, on_gpu: bool = False, allow_mixing: bool = False) -> None:
    """Provide `count` virtual GPUs, backed by the CPU or by the first real GPU."""
    if on_gpu:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        machine.backing = torch.device("cuda", 0)
    machine.count = count
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torch.compile would trace the simulation itself.

    streams = Streams()
    mode = VirtualGpuMode(streams)
    api.install(streams)
    legacy_types.install()
    copies.install()
    process_groups.install()
    sync_batch_norm.install()
    backward.install(mode)
    entry_points.install(mode)
    replaces(torch.nn.Module, "__setattr__")(_set_attribute)
    mode.__enter__()  # type: ignore[no-untyped-call]
    _self_check()

    machine.allow_mixing = allow_mixing
    machine.started = False  # What counts is the script's first use of a GPU.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=machine.note_fork)


def _set_attribute(real: Any, module: torch.nn.Module, name: str, value: Any) -> None:
    """Place a tensor as it becomes an attribute, so that a `from_numpy` one has the right line."""
    if isinstance(value, torch.Tensor):
        placement_of(value)
    real(module, name, value)


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.places: list[tuple[int, int, int]] = []

    def forward(self, x: Tensor) -> Tensor:
        self.places.append((x.get_device(), self.weight.get_device(), torch.cuda.current_device()))
        return x * self.weight


def _self_check() -> None:
    """Take a tiny training step, to notice a torch that no longer uses what was replaced.

    It draws no random number, and leaves nothing behind.
    """
    _expect(torch.cuda.device_count() == machine.count, "torch does not count them")
    gpus = list(range(min(machine.count, 2)))
    model = _Scale().cuda()
    output = nn.DataParallel(model, gpus)(torch.ones(2))
    _expect(sorted(model.places) == [(gpu,) * 3 for gpu in gpus], "replicas are misplaced")
    output.sum().backward()
    grad = model.weight.grad
    _expect(grad is not None and grad.is_cuda and grad.item() == 2, "gradients are wrong")
    _expect(_refuses_to_mix(output, torch.ones(2)), "devices can be mixed")


def _refuses_to_mix(on_gpu: Tensor, on_cpu: Tensor) -> bool:
    try:
        torch.add(on_gpu, on_cpu)
    except RuntimeError as error:
        if "same device" in str(error):
            return True
        raise
    return False


def _expect(holds: bool, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"the virtual GPUs fail their self-check: {fault}")
