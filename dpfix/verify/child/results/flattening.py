"""Reduces nested data, as from a checkpoint, to a sketch or a text for each path in it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from dpfix.verify.child.recording.sketches import sketch
from dpfix.verify.child.recording.state import summary
from dpfix.verify.child.results.unpickling import Instance
from dpfix.verify.records import Contents, Sketch

_MOST_LEAVES, _DEPTH = 200_000, 40
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_PYTHON_STATE_WORDS = 625
_TORCH_GENERATOR_BYTES = (16, 5056)


def flatten(value: Any) -> Contents:
    return dict(islice(_leaves(value, "", set()), _MOST_LEAVES))


def _leaves(value: Any, path: str, around: set[int]) -> Iterator[tuple[str, Sketch | str]]:
    if id(value) in around or len(around) > _DEPTH or _is_random_state(value):
        return
    if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "S", "V"):
        value = value.tolist()
    if isinstance(value, Instance):
        value = _members(value)
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    if isinstance(value, (list, tuple, deque)):
        if len(value) > 8 and all(isinstance(item, (int, float)) for item in value):
            yield path, sketch(torch.tensor([float(item) for item in value], dtype=torch.float64))
            return
        items: Any = enumerate(value)
    elif isinstance(value, dict):
        items = value.items()
    else:
        yield path, repr(value[:100]) if isinstance(value, bytes) else summary(value)
        return
    for key, item in items:
        name = type(key).__name__ if isinstance(key, Instance) else key
        yield from _leaves(item, f"{path}.{name}" if path else str(name), around | {id(value)})


def _members(instance: Instance) -> dict[Any, Any]:
    """A module counts by its tensors, under the names that they have if they are registered."""
    parts = instance.parts
    if not all(isinstance(parts.get(name), dict) for name in _REGISTRIES):
        return parts
    return {key: item for name in _REGISTRIES for key, item in parts[name].items()}


def _is_random_state(value: Any) -> bool:
    """Each GPU has a stream of its own."""
    if isinstance(value, torch.Tensor):
        is_bytes = value.dtype == torch.uint8 and value.dim() == 1
        return is_bytes and len(value) in _TORCH_GENERATOR_BYTES
    if not isinstance(value, tuple) or len(value) < 3:
        return False
    is_pythons = isinstance(value[1], tuple) and len(value[1]) == _PYTHON_STATE_WORDS
    return is_pythons or (isinstance(value[0], str) and value[0] == "MT19937")
