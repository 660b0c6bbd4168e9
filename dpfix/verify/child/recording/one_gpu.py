"""Lets the reference get past faults that come only from its wrapper, to show its numbers."""

from __future__ import annotations

import dis
import sys
from typing import Any
from weakref import WeakSet

from torch import nn

from dpfix.verify.protocol import without_wrappers
from dpfix.verify.virtual.patching import replaces


def see_through_wrappers() -> None:
    def get_attribute(wrapper: nn.DataParallel[Any], name: str) -> Any:
        try:
            return nn.Module.__getattr__(wrapper, name)
        except AttributeError:
            # `hasattr` and `getattr` may be asking on purpose, and must get the true answer.
            frame = sys._getframe(1)
            operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            is_own = frame.f_locals.get("self") is wrapper or name.startswith("_")
            if is_own or operation not in ("LOAD_ATTR", "LOAD_METHOD"):
                raise
            return getattr(wrapper.module, name)

    @replaces(nn.Module, "load_state_dict")
    def load_state_dict(real: Any, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(module, state_dict, *args, **kwargs)
        except RuntimeError:
            keys = {without_wrappers(key): key for key in module.state_dict()}
            renamed = {keys.get(without_wrappers(k), k): value for k, value in state_dict.items()}
            return real(module, renamed, *args, **kwargs)

    wrapper_class: Any = nn.DataParallel
    wrapper_class.__getattr__ = get_attribute


def leave_models_bare() -> None:
    """Make `DataParallel(model)` return the model, which then stands in for its `.module`."""
    models: WeakSet[nn.Module] = WeakSet()
    real_get_attribute = nn.Module.__getattr__

    def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("module")
        if cls is not nn.DataParallel or not isinstance(model, nn.Module):
            return object.__new__(cls)
        models.add(model)
        return model

    def get_attribute(module: nn.Module, name: str) -> Any:
        if name == "module" and module in models and name not in module._modules:
            return module
        return real_get_attribute(module, name)

    nn.DataParallel.__new__ = staticmethod(construct)  # type: ignore[assignment,method-assign]
    nn.Module.__getattr__ = get_attribute  # type: ignore[method-assign]
