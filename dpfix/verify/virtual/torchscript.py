"""Compiled code bypasses torch function modes, so each call to it counts as one operator."""

from __future__ import annotations

from typing import Any

import torch
from torch.jit._fuser import optimized_execution

from dpfix.verify.virtual.mode import VirtualGpuMode
from dpfix.verify.virtual.placement import unobserved


def install(mode: VirtualGpuMode) -> None:
    for compiled in (torch._C.ScriptMethod, torch._C.ScriptFunction):
        _observe_calls(compiled, mode)


def _observe_calls(compiled: Any, mode: VirtualGpuMode) -> None:
    real_call = compiled.__call__

    def call(*args: Any, **kwargs: Any) -> Any:
        # An optimized graph has a backward pass of its own, which would miss autocast's casts.
        with unobserved(), optimized_execution(False):
            return mode.operate(real_call, args, kwargs, opaque=True)

    compiled.__call__ = call
