"""Turns mixed precision off: its rounding is larger than what many faults change."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from dpfix.verify.records import Recording


def use_full_precision(recording: Recording, *, keep_autocast: bool) -> None:
    def on_autocast() -> bool:
        recording.asked_for_autocast = True
        recording.half_precision |= keep_autocast
        return keep_autocast

    _decide_enabled(torch.autocast, on_autocast)
    # A scaler would also hide the loss, and may skip a step in only one of two runs.
    _decide_enabled(torch.amp.GradScaler, lambda: False)


def _decide_enabled(cls: Any, decide: Callable[[], bool]) -> None:
    real_init = cls.__init__
    signature = inspect.signature(real_init)

    @wraps(real_init)
    def initialise(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.arguments["enabled"] = bool(bound.arguments.get("enabled", True)) and decide()
        real_init(*bound.args, **bound.kwargs)

    cls.__init__ = initialise
