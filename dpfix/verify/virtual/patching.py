"""Replaces parts of torch."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch

Replacement = Callable[..., Any]
"""Gets the function that it replaces, and then the arguments of the call."""

_signature = cache(inspect.signature)


def wrapped(real: Any, replacement: Replacement) -> Any:
    """Return a function that looks like `real` and calls `replacement`."""

    @wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(real, *args, **kwargs)

    return function


def replaces(owner: Any, name: str) -> Callable[[Replacement], None]:
    """Return a decorator that puts a `Replacement` in place of `owner.name`."""
    return lambda replacement: setattr(owner, name, wrapped(getattr(owner, name), replacement))


def after_init(cls: type, action: Callable[[Any], object]) -> None:
    """Call `action` with each new instance of a class."""

    @replaces(cls, "__init__")
    def initialise(real: Any, instance: Any, /, *args: Any, **kwargs: Any) -> None:
        real(instance, *args, **kwargs)
        action(instance)


def before_init(cls: type, edit: Callable[[dict[str, Any]], object]) -> None:
    """Let `edit` change the arguments, by name, of each new instance of a class."""

    @replaces(cls, "__init__")
    def initialise(real: Any, /, *args: Any, **kwargs: Any) -> None:
        call = bind(real, args, kwargs)
        edit(call.arguments)
        real(*call.args, **call.kwargs)


def bind(function: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    return _signature(function).bind(*args, **kwargs)


def replace_in(package: ModuleType, **replacements: Any) -> None:
    """Replace a package's members, and its submodules' copies. Skip what this torch lacks."""
    prefix = f"{package.__name__}."
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    for name, replacement in replacements.items():
        if not hasattr(package, name):
            continue
        original = getattr(package, name)
        setattr(package, name, replacement)
        for module in modules:
            if callable(original) and vars(module).get(name) is original:
                setattr(module, name, replacement)


def replace_native(**replacements: Any) -> None:
    """Set functions of `torch._C`, also those that a build without CUDA lacks."""
    vars(torch._C).update(replacements)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
