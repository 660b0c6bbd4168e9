"""Finds the lines that apply a wrapped model's weights in training, past its wrapper."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.verify.child.usage_counter import when_trained
from dpfix.verify.protocol import Line
from dpfix.verify.virtual.calls import active_calls
from dpfix.verify.virtual.machine import Perform, machine
from dpfix.verify.virtual.placement import tensors_in, unobserved, user_frames


class BypassWatch:
    def __init__(self) -> None:
        self.lines: set[Line] = set()
        self._weights: dict[int, Tensor] = {}
        machine.interceptor = self._intercept

    def watch(self, wrapper: nn.DataParallel[Any]) -> None:
        self._weights.update((id(weight), weight) for weight in wrapper.parameters())

    def _intercept(self, func: Any, args: Any, kwargs: Any, perform: Perform) -> Any:
        result = perform(func, args, kwargs)
        if self._weights and not active_calls() and torch.is_grad_enabled():
            with unobserved():
                if self._applies_a_weight(tensors_in((*args, *kwargs.values()))):
                    self._note(result)
        return result

    def _applies_a_weight(self, operands: list[Tensor]) -> bool:
        """Return whether a weight meets a batch. A penalty on the weights alone has none."""
        is_weight = [id(t) in self._weights or id(t._base) in self._weights for t in operands]
        shapes = [t.shape for t, found in zip(operands, is_weight) if found and t.dim()]
        others = (t for t, found in zip(operands, is_weight) if not found)
        return bool(shapes) and any(t.dim() and t.shape not in shapes for t in others)

    def _note(self, output: Any) -> None:
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames()]
        when_trained(
            output, lambda: self.lines.update((os.path.realpath(file), at) for file, at in lines)
        )
