"""The calls that mark, profile and monitor a GPU. They work, and measure no GPU."""

from __future__ import annotations

import itertools
import threading
from types import SimpleNamespace
from typing import Any

import torch

from dpfix.verify.virtual.machine import machine
from dpfix.verify.virtual.patching import after_init, do_nothing, replace_in, replace_native

_GAUGES = (
    *("utilization", "memory_usage", "device_memory_used"),
    *("temperature", "power_draw", "clock_rate"),
)


class _Ranges(threading.local):
    """Stands in for the NVTX library. Pushing and popping return the range's level."""

    depth = 0
    _ids = itertools.count(1)

    def rangePushA(self, message: str) -> int:
        self.depth += 1
        return self.depth - 1

    def rangePop(self) -> int:
        level = self.depth - 1
        self.depth = max(level, 0)
        return level

    def rangeStartA(self, message: str) -> int:
        return next(self._ids)

    rangeEnd = markA = do_nothing


def install() -> None:
    runtime = SimpleNamespace(
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
        cudaError=SimpleNamespace(success=0),
    )
    vars(torch.cuda.nvtx).update(_nvtx=_Ranges())
    replace_in(
        torch.cuda,
        _cudart=runtime,
        list_gpu_processes=lambda device=None: f"GPU:{machine.gpu_named(device)} is virtual",
        **dict.fromkeys(_GAUGES, _read_gauge),
    )
    debug = {"mode": 0}
    replace_native(
        _cuda_set_sync_debug_mode=lambda mode: debug.update(mode=mode),
        _cuda_get_sync_debug_mode=lambda: debug["mode"],
    )
    profiler: Any = torch.autograd.profiler
    profiler.emit_nvtx.__enter__ = lambda self: self
    profiler.emit_nvtx.__exit__ = do_nothing
    if machine.backing.type == "cpu":
        _profile_only_the_cpu(profiler)


def _profile_only_the_cpu(profiler: Any) -> None:
    """Keep the profiler off CUDA, or torch prints a stack trace for each operator."""

    def configure(profile: Any) -> None:
        profile.profiler_kind = profiler.ProfilerState.KINETO
        profile.kineto_activities = {profiler.ProfilerActivity.CPU}

    after_init(profiler.profile, configure)


def _read_gauge(device: Any = None) -> int:
    machine.gpu_named(device)
    return 0
