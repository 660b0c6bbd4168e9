"""Gives native libraries the path on disk for each path of the view."""

from __future__ import annotations

import functools
import inspect
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dpfix.verify.scratch import opening
from dpfix.verify.scratch.library_table import LIBRARIES, Native
from dpfix.verify.scratch.lookup import Lookup
from dpfix.verify.scratch.native_paths import Access, translated
from dpfix.verify.scratch.on_import import on_import
from dpfix.verify.scratch.replacing import Replacement

_thread = threading.local()


def redirect_libraries(lookup: Lookup) -> None:
    def adapt(name: str, module: ModuleType) -> None:
        for native in LIBRARIES[name]:
            _adapt(lookup, module, native)

    on_import(LIBRARIES, adapt)


def is_too_large(lookup: Lookup, path: str) -> bool:
    """Whether to open read-only a file that a library might change in place."""
    if opening.costly_file(lookup, path) is None:
        return False
    lookup.store.note_escape(f"{path} is too large to copy, so it was opened read-only.")
    return True


def _adapt(lookup: Lookup, module: ModuleType, native: Native) -> None:
    *owner_names, name = native.name.split(".")
    try:
        owner: Any = functools.reduce(getattr, owner_names, module)
        original = getattr(owner, name)
    except AttributeError:
        return
    call = _translating(lookup, native, original)
    if native.parameters.startswith("self ") or inspect.isfunction(original):
        setattr(owner, name, functools.wraps(original)(call))
    else:
        setattr(owner, name, Replacement(original, call))


def _translating(lookup: Lookup, native: Native, original: Any) -> Callable[..., Any]:
    marked = {
        word[0]: (index, word[1:])
        for index, word in enumerate(native.parameters.split())
        if word[0] in "*?"
    }

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = _Arguments(list(args), kwargs, marked)
        given = arguments.get("*")
        if not isinstance(given, (str, bytes, os.PathLike)) or _is_remote(arguments):
            return original(*args, **kwargs)
        path = os.fsdecode(given)
        is_translated = path == getattr(_thread, "location", None)  # One library calls another.
        if is_translated or not path or "://" in path or "\0" in path:
            return original(*args, **kwargs)
        access = native.by_mode.get(arguments.get("?"), native.access)
        if access is Access.UPDATE and native.read_only_mode is not None:
            if is_too_large(lookup, path):
                access = Access.READ
                arguments.set("?", native.read_only_mode)
        with translated(lookup, path, access) as location:
            if location != path:
                arguments.set("*", os.fsencode(location) if isinstance(given, bytes) else location)
            _thread.location = location
            try:
                return original(*arguments.args, **kwargs)
            except Exception as error:
                _name_given_path(error, location, path)
                raise
            finally:
                _thread.location = None

    return call


def _is_remote(arguments: _Arguments) -> bool:
    """pyarrow takes a path within another file system, which may be remote."""
    file_system = arguments.kwargs.get("filesystem")
    return file_system is not None and type(file_system).__name__ != "LocalFileSystem"


def _name_given_path(error: Exception, location: str, path: str) -> None:
    def restore(value: object) -> object:
        if not isinstance(value, str):
            return value
        folder = os.path.dirname(path) or "."
        return value.replace(location, path).replace(os.path.dirname(location), folder)

    if location != path:
        error.args = tuple(map(restore, error.args))
        if isinstance(error, OSError) and error.strerror:
            error.strerror = str(restore(error.strerror))


class _Arguments:
    """Reaches the marked arguments, whether they are passed by position or by name."""

    def __init__(
        self, args: list[Any], kwargs: dict[str, Any], marked: dict[str, tuple[int, str]]
    ) -> None:
        self.args, self.kwargs, self._marked = args, kwargs, marked

    def get(self, mark: str) -> Any:
        if mark not in self._marked:
            return None
        index, name = self._marked[mark]
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def set(self, mark: str, value: object) -> None:
        index, name = self._marked[mark]
        if index < len(self.args):
            self.args[index] = value
        else:
            self.kwargs[name] = value
