"""Replaces parts of torch."""

from __future__ import annotations

import sys
from typing import Any

import torch


def replace_in_cuda(**replacements: Any) -> None:
    """Also replaces the copies in torch.cuda's submodules. Skips what this torch does not have."""
    modules = [m for name, m in sys.modules.items() if name.startswith("torch.cuda.")]
    for name, replacement in replacements.items():
        if not hasattr(torch.cuda, name):
            continue
        original = getattr(torch.cuda, name)
        setattr(torch.cuda, name, replacement)
        for module in modules:
            if callable(original) and vars(module).get(name) is original:
                setattr(module, name, replacement)


def replace_native(**replacements: Any) -> None:
    """Sets functions of `torch._C`, also those that a build without CUDA lacks."""
    vars(torch._C).update(replacements)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
