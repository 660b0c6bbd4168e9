"""Finds the calls of models, where no wrapper need mark them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from dpfix.verify.child.recording.layers import Layers
from dpfix.verify.child.wrapped_calls import ModelNames, Perform

OnCall = Callable[[str, nn.Module, Any, Perform], Any]
"""Gets the model's name, the model, its arguments, and a way to run it."""

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class ModelCalls:
    """A model is the outermost module of a call that has weights and is no wrapper."""

    def __init__(self, on_call: OnCall, classes: Collection[str] | None = None) -> None:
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
