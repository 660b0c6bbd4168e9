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
    entry_points.install()
    copies.install()
    checkpoints.install()
    process_groups.install()
    sync_batch_norm.install()
    backward.install(mode)
    threads.install(mode)
    torchscript.install(mode)
    replaces(torch.nn.Module, "__setattr__")(_set_attribute)
    mode.__enter__()  # type: ignore[no-untyped-call]
    self_check.run()

    machine.allow_mixing = allow_mixing
    machine.started = False  # What counts is the script's first use of a GPU.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=machine.note_fork)


def _set_attribute(real: Any, module: torch.nn.Module, name: str, value: Any) -> None:
    """Place a tensor as it becomes an attribute, so that a `from_numpy` one has the right line."""
    if isinstance(value, torch.Tensor):
        placement_of(value)
    real(module, name, value)
