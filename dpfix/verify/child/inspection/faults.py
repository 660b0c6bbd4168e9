"""The faults that an inspected run notes: device mismatches, and training past the wrapper."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.observations import StrayOperand
from dpfix.verify.child.inspection.probes import Probe
from dpfix.verify.child.usage_counter import when_trained
from dpfix.verify.protocol import Line, Mismatch
from dpfix.verify.virtual.machine import Perform, active_calls, machine
from dpfix.verify.virtual.placement import gpu_of, placement_of, tensors_in, unobserved, user_frames

_MOST_OCCURRENCES = 8


class MismatchLog:
    """Records each device mismatch, with the operand that a move would mend."""

    def __init__(self, probes: dict[str, list[Probe]]) -> None:
        self._probes = probes
        self._anchors: dict[StrayOperand, list[str]] = {}
        self._occurrences: dict[object, int] = {}
        self.found: set[Mismatch] = set()

    @property
    def strays(self) -> Iterator[StrayOperand]:
        """The stray operands, each with a tensor that was on the right device every time."""
        for stray, anchors in self._anchors.items():
            if anchors:
                yield replace(stray, anchor=anchors[0])

    def __call__(self, stray: Tensor, other: Tensor) -> None:
        frames = list(user_frames())
        made, needed = placement_of(stray), placement_of(other)
        key = (*((frame.f_code, frame.f_lasti) for frame in frames), made.file, made.line)
        self._occurrences[key] = self._occurrences.get(key, 0) + 1
        if self._occurrences[key] > _MOST_OCCURRENCES:
            return
        lines = [(os.path.realpath(frame.f_code.co_filename), frame.f_lineno) for frame in frames]
        self.found.add(Mismatch(tuple(lines), (os.path.realpath(made.file), made.line)))
        # Only the innermost: further out, the tensor has other uses that may need it where it is.
        own = (pair for pair in zip(frames, lines) if pair[1][0] in self._probes)
        for frame, (path, line) in islice(own, 1):
            near = [probe for probe in self._probes[path] if line in probe.holder_lines]
            operand = _operand(near, stray)
            if operand and operand.holder and not operand.is_written:
                devices = made.device_name, needed.device_name
                found = StrayOperand(operand.holder, operand.position, "", *devices)
                anchors = list(_anchors(frame, near, needed.gpu))
                self._anchors[found] = [
                    a for a in self._anchors.get(found, anchors) if a in anchors
                ]


def _operand(probes: list[Probe], stray: Tensor) -> Probe | None:
    """Return the latest expression that gave the tensor, or else one that it is computed from."""
    latest_first = sorted(probes, key=lambda probe: -probe.time)
    tensors = [(probe, probe.tensor()) for probe in latest_first]
    same = (probe for probe, tensor in tensors if tensor is stray)
    related = (
        probe
        for probe, tensor in tensors
        if tensor is not None and placement_of(tensor) is placement_of(stray)
    )
    return next(same, None) or next(related, None)


def _anchors(frame: FrameType, probes: list[Probe], gpu: int | None) -> Iterator[str]:
    """Yield code for the tensors in scope on a GPU: arguments, operands, and then the rest."""

    def fits(value: object) -> bool:
        return isinstance(value, Tensor) and gpu_of(value) == gpu

    code, names = frame.f_code, dict(frame.f_locals)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    yield from (name for name in parameters if name.isidentifier() and fits(names.get(name)))
    yield from (probe.name for probe in probes if probe.name and fits(probe.tensor()))
    yield from (name for name, value in names.items() if name.isidentifier() and fits(value))
    if isinstance(module := names.get("self"), nn.Module):
        for prefix, part in module.named_modules(prefix="self"):
            weights = {**vars(part).get("_former_parameters", {}), **part._buffers}
            for path in (f"{prefix}.{name}" for name, weight in weights.items() if fits(weight)):
                if all(map(str.isidentifier, path.split("."))):
                    yield path


class BypassWatch:
    """Finds the lines that apply a wrapped model's weights in training, past its wrapper."""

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
