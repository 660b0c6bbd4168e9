"""Notes what forward changes in a model, and who then looks at it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.verify.child.recording.members import Members
from dpfix.verify.child.recording.sketches import sketch
from dpfix.verify.records import Change, Contents, Sketch, StateUse
from dpfix.verify.virtual.placement import unobserved

Snapshot = dict[str, Contents]


def snapshot(members: Members) -> Snapshot:
    return {
        path: {rest: summary(leaf) for rest, leaf in attribute.leaves.items()}
        for path, attribute in members.attributes.items()
    }


def changes(before: Snapshot, members: Members) -> dict[str, Change]:
    return {
        path: Change(before.get(path, {}), after)
        for path, after in snapshot(members).items()
        if after != before.get(path, {})
    }


def summary(leaf: Any) -> Sketch | str:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(leaf, (numpy.ndarray, numpy.generic)) and leaf.dtype.kind in "biuf":
        with unobserved():
            return sketch(torch.from_numpy(numpy.array(leaf, dtype=float)))
    if isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf):
        return sketch(leaf)
    if isinstance(leaf, (int, float)):
        is_finite = abs(leaf) < sys.float_info.max and not math.isnan(leaf)
        return Sketch((), (float(leaf),)) if is_finite else repr(leaf)
    return repr(leaf) if leaf is None or isinstance(leaf, str) else type(leaf).__name__


class Readers:
    """Notes who reads a changed attribute. One that is always set again first is no state."""

    def __init__(self, uses: dict[str, StateUse], in_forward: Callable[[], bool]) -> None:
        self._uses = uses
        self._in_forward = in_forward
        self._left: dict[tuple[int, str], str] = {}
        self._watching = False

    def note(self, members: Members, changed: dict[str, Change]) -> None:
        for path in changed:
            attribute = members.attributes[path]
            if attribute.is_saved:
                self._uses[path] = "saved"
                continue
            if attribute.is_buffer:
                self._uses.setdefault(path, "next call")
            self._left[id(attribute.owner), attribute.name] = path
        if self._left and not self._watching:
            self._watch()

    def _watch(self) -> None:
        self._watching = True
        left, real_set = self._left, nn.Module.__setattr__

        def get_attribute(module: nn.Module, name: str) -> Any:
            if path := left.get((id(module), name)):
                if self._in_forward():
                    self._uses.setdefault(path, "next call")
                else:
                    self._uses[path] = "caller"
            return object.__getattribute__(module, name)

        def set_attribute(module: nn.Module, name: str, value: Any) -> None:
            left.pop((id(module), name), None)
            real_set(module, name, value)

        module_class: Any = nn.Module
        module_class.__getattribute__ = get_attribute
        module_class.__setattr__ = set_attribute
