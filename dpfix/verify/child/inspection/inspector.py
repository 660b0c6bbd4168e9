"""Keeps what the project's expressions evaluate to, and which of them ran."""

from __future__ import annotations

import builtins
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from dpfix.observations import Definition, Observations, Seen, Spot
from dpfix.verify.child.inspection.describing import Describer
from dpfix.verify.child.inspection.faults import BypassWatch, MismatchLog
from dpfix.verify.child.inspection.probes import WATCHER, Probe, compile_watched
from dpfix.verify.child.wrapped_calls import Observer, Perform, named_tensors
from dpfix.verify.protocol import Inspection, Position, is_within
from dpfix.verify.virtual.machine import WrappedCall, active_calls, home_gpu, machine
from dpfix.verify.virtual.placement import unobserved

_MOST_DESCRIPTIONS = 3
"""How many values of one type are described, for each expression and each GPU."""


class Inspector(Observer):
    def __init__(self, root: str) -> None:
        self._root = Path(root)
        self._probes: list[Probe] = []
        self._by_file: dict[str, list[Probe]] = {}
        self._describer = Describer(self._by_file)
        self._clock = count(1)
        self._values: set[tuple[Spot, bool, Seen]] = set()
        self._forwards: set[tuple[Definition, Definition]] = set()
        self._wrapped: set[Definition] = set()
        self._time_major: set[Definition] = set()
        self._known_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._mismatches = machine.on_mismatch = MismatchLog(self._by_file)
        self._bypasses = BypassWatch()
        setattr(builtins, WATCHER, self._watch)

    def covers(self, real_path: str) -> bool:
        return is_within(Path(real_path), self._root)

    def compile(self, source: bytes, path: str, real_path: str) -> CodeType:
        first = len(self._probes)
        try:
            code = compile_watched(source, path, real_path, self._probes)
        except (RecursionError, SyntaxError):  # Python may still take it as it is.
            return compile(source, path, "exec", dont_inherit=True)
        self._by_file.setdefault(real_path, []).extend(self._probes[first:])
        return code

    def wrap(self, wrapper: nn.DataParallel[Any]) -> None:
        self._bypasses.watch(wrapper)

    def call(self, call: WrappedCall, perform: Perform) -> Any:
        if call.module not in self._known_models:
            self._known_models.add(call.module)
            definition = self._describer.definition
            if call.dim == 0 and len(call.gpus) > 1:
                self._wrapped.add(definition(type(call.module)))
                if _agree_in_dim_1(call):
                    self._time_major.add(definition(type(call.module)))
            for module in call.module.modules():
                forward = vars(module).get("forward", type(module).forward)
                function = getattr(forward, "__func__", forward)
                self._forwards.add((definition(type(module)), definition(function)))
        return perform()

    def result(self) -> Inspection:
        observations = Observations(
            frozenset(self._values),
            frozenset(pair for pair in self._forwards if pair[0].path),
            frozenset(definition for definition in self._wrapped if definition.path),
            frozenset(self._mismatches.strays),
            frozenset(self._time_major),
        )
        ran = {path: _spans_that_ran(probes) for path, probes in self._by_file.items()}
        reached = {probe.spot for probe in self._probes if probe.ran}
        unreached = {probe.spot for probe in self._probes} - reached
        log = self._mismatches
        return Inspection(observations, ran, reached, unreached, log.found, self._bypasses.lines)

    def _watch(self, number: int, value: Any) -> Any:
        probe, kind = self._probes[number], type(value)
        probe.ran = True
        if issubclass(kind, Tensor):
            probe.tensor, probe.time = weakref.ref(value), next(self._clock)
        home = home_gpu() if active_calls() else None
        key = (_sort_of(value), home)
        if probe.counts.get(key, 0) < _MOST_DESCRIPTIONS:
            probe.counts[key] = probe.counts.get(key, 0) + 1
            # A half-built or unusual object must not stop the script.
            with unobserved(), suppress(Exception):
                seen = self._describer.describe(value, home)
                self._values.add((probe.spot, home is not None, seen))
        return value


def _agree_in_dim_1(call: WrappedCall) -> bool:
    tensors = named_tensors([call.args, call.kwargs], "")
    sizes = {tensor.size(1) for _, tensor in tensors if tensor.dim() > 1}
    return len(sizes) == 1 and sizes != {1}


def _sort_of(value: Any) -> object:
    """Return a key for a value's type. Each class and each function counts as its own type."""
    kind = type(value)
    if kind is MethodType:
        return id(value.__func__)
    if kind is FunctionType:
        return value.__code__
    return id(value) if issubclass(kind, type) else id(kind)


def _spans_that_ran(probes: list[Probe]) -> dict[Position, bool]:
    """Say whether each expression ran. A file that is loaded twice has two probes for each."""
    return {probe.span: probe.ran for probe in sorted(probes, key=lambda probe: probe.ran)}
