"""Turns the virtual GPUs on, for the rest of the process."""

from __future__ import annotations

import os
from typing import Any

import torch

from dpfix.verify.virtual import (
    backward,
    checkpoints,
    copies,
    entry_points,
    legacy_types,
    self_check,
    threads,
    torchscript,
)
from dpfix.verify.virtual.cuda import api
from dpfix.verify.virtual.cuda.randomness import Streams
from dpfix.verify.virtual.distributed import process_groups, sync_batch_norm
from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.mode import VirtualGpuMode
from dpfix.verify.virtual.placement import placement_of


def install(count: int, *, on_gpu: bool = False, allow_mixing: bool = False) -> None:
    """Provides `count` virtual GPUs, backed by the CPU or by the first real GPU."""
    if on_gpu:
        torch.cuda.init()  # type: ignore[no-untyped-call]
        machine.backing = torch.device("cuda", 0)
    machine.count = count
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # torch.compile would trace the simulation itself.

    streams = Streams()
    mode = VirtualGpuMode(streams)
    api.install(streams)
    legacy_types.install()
    entry_points.install()
    copies.install()
    checkpoints.install()
    process_groups.install()
    sync_batch_norm.install()
    backward.install(mode)
    threads.install(mode)
    torchscript.install(mode)
    _note_attribute_origins()
    mode.__enter__()  # type: ignore[no-untyped-call]
    self_check.run()

    machine.allow_mixing = allow_mixing
    machine.started = False  # What counts is the script's first use of a GPU.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=machine.note_fork)


def _note_attribute_origins() -> None:
    """`self.w = torch.from_numpy(a)` is otherwise first seen where forward uses it."""
    real_setattr = torch.nn.Module.__setattr__

    def set_attribute(module: torch.nn.Module, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            placement_of(value)
        real_setattr(module, name, value)

    torch.nn.Module.__setattr__ = set_attribute  # type: ignore[assignment,method-assign]
