"""Repairs PyTorch code that runs on one GPU and breaks on several."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpfix.engine.api import Settings, check

__version__ = "0.3.0"
__all__ = ["Settings", "check"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that a command pays only for the modules that it needs.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dpfix.engine import api

    return getattr(api, name)
