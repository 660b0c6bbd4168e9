"""Follows the calls of layers and models, by names that replicas share with their original."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from dpfix.verify.child.ranks.helper import helper
from dpfix.verify.child.wrapped_calls import ModelNames, Perform

OnCall = Callable[[nn.Module, Any, Any, Perform], Any]
OnModelCall = Callable[[str, nn.Module, Any, Perform], Any]
"""Gets the model's name, the model, its arguments, and a way to run it."""

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass
class LayerCall:
    """One call of a layer."""

    name: str
    norms: int = 0


class Layers:
    def __init__(self, on_call: OnCall) -> None:
        """Call `on_call` with each module that is called, its arguments, and a way to run it."""
        self.names: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
        self._thread = threading.local()
        real_call: Any = nn.Module._call_impl

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if helper.is_rehearsing:
                return real_call(module, *args, **kwargs)
            perform = partial(self._visit, module, partial(real_call, module, *args, **kwargs))
            return on_call(module, args, kwargs, perform)

        nn.Module._call_impl = call  # type: ignore[assignment,method-assign]

    @property
    def current(self) -> LayerCall | None:
        return getattr(self._thread, "visit", None)

    def _visit(self, module: nn.Module, perform: Perform) -> Any:
        outer = self.current
        name = self.names.get(module) if isinstance(module, Hashable) else None
        self._thread.visit = LayerCall(name) if name else outer or LayerCall("")
        try:
            return perform()
        finally:
            self._thread.visit = outer


class ModelCalls:
    """Finds the calls of models: the outermost modules that have weights and are no wrappers."""

    def __init__(self, on_call: OnModelCall, classes: Collection[str] | None = None) -> None:
        """Given `classes`, treat a module of any other class, such as an adapter, as a wrapper."""
        Layers(self._on_module_call)
        self._on_call, self._classes = on_call, classes
        self._home = (os.getpid(), threading.get_ident())
        self._name_of = ModelNames()
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore calls inside a model, or in a backward pass that repeats checkpointed ones."""
        outer, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = outer

    def _on_module_call(self, module: nn.Module, args: Any, kwargs: Any, perform: Perform) -> Any:
        is_home = (os.getpid(), threading.get_ident()) == self._home
        if self._is_paused or not is_home or not self._is_model(module):
            return perform()
        with self.paused():
            return self._on_call(self._name_of(module), module, [args, kwargs], perform)

    def _is_model(self, module: nn.Module) -> bool:
        if self._classes is not None and type(module).__name__ not in self._classes:
            return False
        return not isinstance(module, _WRAPPERS) and next(module.parameters(), None) is not None
