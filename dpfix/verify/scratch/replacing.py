"""Puts one function or class in the place of another, wherever it has been imported."""

from __future__ import annotations

import functools
import os
import sys
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

# These keep functions of `os` in their classes and in default arguments.
_MODULES_THAT_HOARD = ("pathlib", "glob", "tempfile")


class Replacement:
    """Behaves as the built-in function or class that it replaces, apart from being called.

    Unlike a plain function, it does not become a method when it is stored in a class.
    """

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._call = original, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: object) -> Any:
        return self._original | other

    def __ror__(self, other: object) -> Any:
        return other | self._original


class StandsFor(ABCMeta):
    """For a subclass that replaces its base, whose instances must still pass `isinstance`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        base = cls.__mro__[1]
        return type.__subclasscheck__(cls if isinstance(base, StandsFor) else base, subclass)


def replace_everywhere(replacements: list[tuple[Any, Any]]) -> None:
    by_id = {id(original): new for original, new in replacements}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name.startswith(f"{__package__}."):
            continue
        names = object.__getattribute__(module, "__dict__")  # Does not wake a lazy module.
        for key, value in list(names.items()):
            if id(value) in by_id:
                names[key] = by_id[id(value)]
            elif name.partition(".")[0] in _MODULES_THAT_HOARD and isinstance(value, type):
                _replace_in_class(value, by_id)
    for supported in (
        os.supports_dir_fd,
        os.supports_effective_ids,
        os.supports_fd,
        os.supports_follow_symlinks,
    ):
        supported.update([by_id[id(function)] for function in supported if id(function) in by_id])


def _replace_in_class(owner: type, by_id: dict[int, Any]) -> None:
    for key, value in list(vars(owner).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in by_id:
            setattr(owner, key, by_id[id(function)])
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(by_id.get(id(v), v) for v in function.__defaults__)
