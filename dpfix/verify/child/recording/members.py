"""Finds all that a model holds, registered or not, under the names it would have if registered."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn

from dpfix.verify.virtual.placement import is_user_file

_DEPTH = 4
_ITEMS_OF_A_CONTAINER = 100
_LEAVES_OF_AN_ATTRIBUTE = 1000
_INTERNALS = {
    *vars(nn.Module()),
    *("_is_replica", "_former_parameters", "_flat_weights", "_flat_weight_refs"),
    *("_flat_weights_names", "_all_weights"),
}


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
