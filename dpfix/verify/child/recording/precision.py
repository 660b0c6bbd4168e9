"""Turns mixed precision off: its rounding is larger than what many faults change."""

from __future__ import annotations

from typing import Any

import torch

from dpfix.verify.records import Recording
from dpfix.verify.virtual.patching import before_init


def use_full_precision(recording: Recording, *, keep_autocast: bool) -> None:
    def configure_autocast(options: dict[str, Any]) -> None:
        if options.get("enabled", True):
            recording.asked_for_autocast = True
            recording.half_precision |= keep_autocast
        options["enabled"] = bool(options.get("enabled", True)) and keep_autocast

    before_init(torch.autocast, configure_autocast)
    # A scaler would also hide the loss, and may skip a step in only one of two runs.
    before_init(torch.amp.GradScaler, lambda options: options.update(enabled=False))
