"""Calls a function as soon as a module has been imported."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[str, ModuleType], None]


def on_import(names: Collection[str], action: Action) -> None:
    sys.meta_path.insert(0, _Finder(names, action))
    for name in names:
        if sys.modules.get(name):
            action(name, sys.modules[name])


class _Finder:
    def __init__(self, names: Collection[str], action: Action) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, action: Action) -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action(self._spec.name, sys.modules.get(self._spec.name, module))
