"""Describes a live value in terms that the analysis knows, without running any code of its own."""

from __future__ import annotations

import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Container, Iterable
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.observations import OWN_DEVICE, Definition, Kind, Seen
from dpfix.verify.virtual.placement import placement_of

_MOST_MEMBERS = 16
_OTHER = Seen("other")
_PLAIN: dict[type, Kind] = {bool: "number", int: "number", float: "number", type(None): "none"}
_CONTAINERS: dict[type, Kind] = {list: "list", tuple: "tuple", dict: "dict", OrderedDict: "dict"}
_PUBLIC_PACKAGES = (torch.nn, torch.nn.functional, torch.optim, torch)


class Describer:
    def __init__(self, own_files: Container[str]) -> None:
        self._own_files = own_files
        self._real_paths: dict[str | None, str] = {}

    def describe(self, value: Any, home: int | None, depth: int = 2) -> Seen:
        """Describe a value. `home` is the GPU of the replica in which it is seen."""
        kind = type(value)
        if kind in _PLAIN:
            return Seen(_PLAIN[kind])
        if issubclass(kind, Tensor):
            device = _relative(placement_of(value).device_name, home)
            is_weight = issubclass(kind, nn.Parameter)
            return Seen(
                "parameter" if is_weight else "tensor", device=device, shape=(*value.shape,)
            )
        if kind is torch.device:
            return Seen("device", device=_relative(str(value), home))
        if kind is str:
            is_a_gpu = value.partition(":")[0] == "cuda"
            return Seen("text", device=_relative(value, home) if is_a_gpu else "")
        if kind in _CONTAINERS and depth:
            items = value.items() if isinstance(value, dict) else (("", item) for item in value)
            return Seen(_CONTAINERS[kind], members=self._members(items, home, depth))
        if issubclass(kind, nn.Module):
            return self._module(value, home, depth)
        if kind is MethodType:
            owner = self.describe(value.__self__, home, 0)
            return Seen("function", self.definition(value.__func__), members=(("", owner),))
        if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
            return Seen("class" if issubclass(kind, type) else "function", self.definition(value))
        if kind is ModuleType:
            path = self._own(vars(value).get("__file__"))
            return Seen("namespace", Definition(path, "" if path else value.__name__))
        return self._object(value, home, depth)

    def definition(self, thing: Any) -> Definition:
        """Return where a class or function is defined. It is empty for a tensor's method, say."""
        if type(thing) is FunctionType:
            thing = inspect.unwrap(thing)
        name = getattr(thing, "__qualname__", "").replace(".<locals>", "")
        if path := next(filter(None, map(self._own, _files_of(thing))), ""):
            return Definition(path, name)
        short = name.rpartition(".")[2]
        for package in _PUBLIC_PACKAGES:
            if vars(package).get(short) is thing:
                return Definition("", f"{package.__name__}.{short}")
        package_name = getattr(thing, "__module__", None)
        return Definition("", f"{package_name}.{name}" if package_name and name == short else "")

    def _module(self, module: nn.Module, home: int | None, depth: int) -> Seen:
        if isinstance(module, nn.DataParallel):
            inner = self.describe(module._modules.get("module"), home, depth)
            return Seen("wrapper", members=(("module", inner),))
        if home is not None and not vars(module).get("_is_replica"):
            return _OTHER  # It is the original's. How forward got hold of it is what matters.
        weights = (
            weight
            for part in (nn.Module.modules(module) if "_modules" in vars(module) else ())
            for weight in part._parameters.values()
            if weight is not None
        )
        weight = next(weights, None)
        device = "" if weight is None else placement_of(weight).device_name
        return Seen("module", self.definition(type(module)), device)

    def _object(self, value: Any, home: int | None, depth: int) -> Seen:
        definition = self.definition(type(value))
        if definition.name == "numpy.ndarray":
            return Seen("array")
        fields = {}
        if definition.path and depth and type(value).__dictoffset__:
            fields = object.__getattribute__(value, "__dict__")
        return Seen("object", definition, members=self._members(fields.items(), home, depth))

    def _members(
        self, items: Iterable[tuple[Any, Any]], home: int | None, depth: int
    ) -> tuple[tuple[str, Seen], ...]:
        return tuple(
            (key if type(key) is str else "", self.describe(item, home, depth - 1))
            for key, item in islice(items, _MOST_MEMBERS)
        )

    def _own(self, file: str | None) -> str:
        if file not in self._real_paths:
            self._real_paths[file] = os.path.realpath(file) if file else ""
        path = self._real_paths[file]
        return path if path in self._own_files else ""


def _files_of(thing: Any) -> Iterable[str | None]:
    """Yield the files that may define a thing. A class in no known module has its methods'."""
    if type(thing) is FunctionType:
        yield thing.__code__.co_filename
    elif isinstance(thing, type):
        if module := sys.modules.get(thing.__module__):
            yield vars(module).get("__file__")
        else:
            methods = (member for member in vars(thing).values() if type(member) is FunctionType)
            yield from (method.__code__.co_filename for method in methods)


def _relative(device: str, home: int | None) -> str:
    return OWN_DEVICE if home is not None and device == f"cuda:{home}" else device
