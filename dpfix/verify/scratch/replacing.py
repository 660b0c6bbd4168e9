"""Puts one function or class in the place of another, wherever it has been imported."""

from __future__ import annotations

import functools
import gc
import os
import sys
from abc import ABCMeta
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from dpfix.verify.scratch import real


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
    """Modules imported earlier keep these in globals, tables, classes and default arguments."""
    by_id = {id(original): new for original, new in replacements}
    own = {id(vars(real)), *(id(vars(new)) for _, new in replacements)}
    modules = [m for m in sys.modules.values() if issubclass(type(m), ModuleType)]
    # Modules are listed too, because gc.freeze() hides them from the search.
    holders = [object.__getattribute__(module, "__dict__") for module in modules]
    found = gc.get_referrers(*(original for original, _ in replacements))
    for owner in gc.get_referrers(*found):
        if issubclass(type(owner), type):  # Through setattr, since classes cache their attributes.
            for key, value in list(vars(owner).items()):
                if id(value) in by_id:
                    setattr(owner, key, by_id[id(value)])
        elif type(owner) is FunctionType and owner.__defaults__:
            owner.__defaults__ = tuple(by_id.get(id(value), value) for value in owner.__defaults__)
    for holder in holders + found:
        if type(holder) is dict and id(holder) not in own:
            holder.update({k: by_id[id(v)] for k, v in list(holder.items()) if id(v) in by_id})
        elif type(holder) is staticmethod:
            staticmethod.__init__(holder, by_id.get(id(holder.__func__), holder.__func__))
    for supported in (
        os.supports_dir_fd,
        os.supports_effective_ids,
        os.supports_fd,
        os.supports_follow_symlinks,
    ):
        supported.update([by_id[id(function)] for function in supported if id(function) in by_id])
