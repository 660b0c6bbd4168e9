"""Knows which layer each thread is in, by a name that replicas share with their original."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from dpfix.verify.child.ranks.helper import helper
from dpfix.verify.child.wrapped_calls import Perform

OnCall = Callable[[nn.Module, Any, Any, Perform], Any]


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
