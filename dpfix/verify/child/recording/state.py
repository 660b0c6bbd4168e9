"""Finds all that a model holds, notes what forward changes in it, and who then looks at that."""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.verify.child.recording.sketches import sketch
from dpfix.verify.records import Change, Contents, Sketch, StateUse
from dpfix.verify.virtual.placement import is_user_file, unobserved

_DEPTH = 4
_ITEMS_OF_A_CONTAINER = 100
_LEAVES_OF_AN_ATTRIBUTE = 1000
_INTERNALS = {
    *vars(nn.Module()),
    *("_is_replica", "_former_parameters", "_flat_weights", "_flat_weight_refs"),
    *("_flat_weights_names", "_all_weights"),
}
Snapshot = dict[str, Contents]


@dataclass(frozen=True)
class Attribute:
    owner: nn.Module
    name: str
    leaves: dict[str, Any]
    """What is in it apart from modules, by the path within it."""

    @property
    def is_buffer(self) -> bool:
        return self.name in self.owner._buffers

    @property
    def is_saved(self) -> bool:
        if self.is_buffer:
            return self.name not in self.owner._non_persistent_buffers_set
        return self.name in self.owner._parameters


class Members:
    """All that a model holds, under the names that it would have if it were registered."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.attributes: dict[str, Attribute] = {}
        self._waiting: deque[nn.Module] = deque()
        self._add_registered(model, name)
        while self._waiting:
            self._add_attributes(self._waiting.popleft())

    def leaves(self) -> Iterator[tuple[str, Any]]:
        for path, attribute in self.attributes.items():
            yield from ((path + rest, leaf) for rest, leaf in attribute.leaves.items())

    def _add_registered(self, module: nn.Module, path: str) -> None:
        if isinstance(module, nn.DataParallel):
            self._add_registered(module.module, path)
        elif module not in self.modules:
            self.modules[module] = path
            self._waiting.append(module)
            for name, child in module.named_children():
                self._add_registered(child, f"{path}.{name}")

    def _add_attributes(self, module: nn.Module) -> None:
        plain = {name: value for name, value in vars(module).items() if name not in _INTERNALS}
        for name, value in [*module._parameters.items(), *module._buffers.items(), *plain.items()]:
            path = f"{self.modules[module]}.{name}"
            leaves = islice(self._leaves(value, path, "", _DEPTH), _LEAVES_OF_AN_ATTRIBUTE)
            self.attributes[path] = Attribute(module, name, dict(leaves))

    def _leaves(self, value: Any, path: str, rest: str, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, nn.Module):
            self._add_registered(value, path + rest)
            return
        if isinstance(value, (list, tuple, deque)):
            yield f"{rest}.length", len(value)
            items: Any = enumerate(value)
        elif isinstance(value, dict):
            items = value.items()
        elif _is_users_object(value):
            items = vars(value).items()
        else:
            yield rest, value
            return
        for key, item in list(islice(items, _ITEMS_OF_A_CONTAINER if depth else 0)):
            yield from self._leaves(item, path, f"{rest}.{key}", depth - 1)


def _is_users_object(value: Any) -> bool:
    if isinstance(value, Tensor) or not hasattr(type(value), "__weakref__"):
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return bool(file and is_user_file(file) and hasattr(value, "__dict__"))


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
