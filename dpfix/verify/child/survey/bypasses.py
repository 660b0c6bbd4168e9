"""Finds the lines that train a wrapped model's layers without going through its wrapper."""

from __future__ import annotations

import os
from typing import Any
from weakref import WeakSet

from torch import nn

from dpfix.verify.child.usage_counter import when_trained
from dpfix.verify.protocol import Line
from dpfix.verify.virtual.calls import active_calls
from dpfix.verify.virtual.placement import user_frames


class BypassWatch:
    def __init__(self) -> None:
        self.lines: set[Line] = set()
        self._layers: WeakSet[nn.Module] = WeakSet()
        stock_call: Any = nn.Module._call_impl

        # Not a hook, which the script could see, copy or save.
        def call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            output = stock_call(layer, *args, **kwargs)
            if not active_calls() and layer in self._layers:
                self._note(output)
            return output

        nn.Module._call_impl = call  # type: ignore[assignment,method-assign]

    def watch(self, wrapper: nn.DataParallel[Any]) -> None:
        for layer in wrapper.modules():
            if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
                self._layers.add(layer)

    def _note(self, output: Any) -> None:
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in user_frames()]
        when_trained(
            output, lambda: self.lines.update((os.path.realpath(file), at) for file, at in lines)
        )
