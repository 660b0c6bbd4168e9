"""Reduces nested data, as from a checkpoint, to a sketch or a text for each path in it."""

from __future__ import annotations

import hashlib
import random
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import torch

from dpfix.verify.child.recording.sketches import sketch
from dpfix.verify.child.recording.state import summary
from dpfix.verify.child.results.unpickling import Instance
from dpfix.verify.records import Contents, Sketch
from dpfix.verify.results import CUT_OFF, LONG_BYTES, RANDOM_STATE

_MOST_LEAVES, _DEPTH, _MOST_BYTES = 200_000, 40, 100
_REGISTRIES = ("_parameters", "_buffers", "_modules")


def flatten(value: Any) -> Contents:
    """Return each leaf by its path. `CUT_OFF` stands for what is too much or too deep."""
    found: Contents = {}
    seen: Counter[str] = Counter()
    for place, (path, leaf) in enumerate(_leaves(value, "", set())):
        if place == _MOST_LEAVES:
            return {**found, f"what follows its first {place:,} values": CUT_OFF}
        seen[path] += 1  # Two keys may be spelled alike.
        found[path if seen[path] == 1 else f"{path} ({seen[path]})"] = leaf
    return found


def _leaves(value: Any, path: str, around: set[int]) -> Iterator[tuple[str, Sketch | str]]:
    if id(value) in around or len(around) > _DEPTH:
        yield path, "a cycle" if id(value) in around else CUT_OFF
        return
    if _is_random_state(value):
        yield path, RANDOM_STATE
        return
    around = around | {id(value)}
    if getattr(getattr(value, "dtype", None), "kind", "") in ("O", "U", "S", "V", "M", "m"):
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
        yield path, _leaf(value)
        return
    for key, item in items:
        name = type(key).__name__ if isinstance(key, Instance) else key
        yield from _leaves(item, f"{path}.{name}" if path else str(name), around)


def _leaf(value: Any) -> Sketch | str:
    if isinstance(value, (bytes, bytearray)) and len(value) > _MOST_BYTES:
        return LONG_BYTES + hashlib.sha256(value).hexdigest()
    if isinstance(value, complex) or getattr(getattr(value, "dtype", None), "kind", "") == "c":
        value = torch.atleast_1d(torch.tensor(value))  # type: ignore[no-untyped-call]
    if isinstance(value, torch.device):
        value = str(value)
    found = summary(value)
    return repr(value) if found == type(value).__name__ else found


def _members(instance: Instance) -> dict[Any, Any]:
    """Return an object's fields. For a module, those are its registered tensors and children."""
    parts = instance.parts
    if not all(isinstance(parts.get(name), dict) for name in _REGISTRIES):
        return parts
    return {key: item for name in _REGISTRIES for key, item in parts[name].items()}


def _is_random_state(value: Any) -> bool:
    """Return whether a value is the state of a generator of torch, NumPy or `random`."""
    if isinstance(value, dict):
        return isinstance(value.get("bit_generator"), str) and "state" in value
    try:
        if isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.dim() == 1:
            # Recorded runs are on the CPU, so their GPUs' states have its form too.
            return torch.equal(torch.Generator().set_state(value.clone()).get_state(), value)
        if isinstance(value, tuple) and len(value) == 3 and isinstance(value[1], tuple):
            random.Random(0).setstate(value)
            return True
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return False
    is_like_numpys = isinstance(value, tuple) and len(value) == 5 and isinstance(value[0], str)
    return is_like_numpys and bool(value[0] == "MT19937")
