"""Turns a device mismatch into an error that names the stray tensor and the rule behind it."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from dpfix.verify.virtual.kernels import ConflictError
from dpfix.verify.virtual.machine import active_calls, home_gpu
from dpfix.verify.virtual.placement import (
    Placement,
    gpu_of,
    known_placement,
    placement_of,
    user_frames,
)

_REASONS = {
    "DPF101": "the device is fixed, so it does not follow the replica",
    "DPF102": "the current device is not the one that the model is on",
    "DPF103": "a tensor made on the CPU in forward meets a GPU tensor",
    "DPF201": "what a plain container holds is neither moved nor replicated",
    "DPF202": "a plain container still points at the original's layers in every replica",
    "DPF203": "a bound method, lambda or hook still points at the original module",
    "DPF301": "a plain tensor attribute is neither moved nor replicated",
    "DPF302": "moving a Parameter gives a plain tensor, which is not replicated",
    "DPF401": "the model is wrapped in DataParallel twice",
    "DPF501": "DataParallel splits only tensors, lists, tuples and dicts, not other objects",
}
_BARE_CUDA = re.compile(r"""\.cuda\(\)|["']cuda["']|torch\.cuda\.\w+Tensor""")
_SEARCH_DEPTH = 5


@dataclass(frozen=True)
class _AccessPath:
    """A way to reach a tensor from a module or an argument."""

    path: str
    tensor: Tensor
    registered: bool
    """True if every step is one that DataParallel replicates."""


def mismatch_error(operator: str, operands: list[Tensor], conflict: ConflictError) -> RuntimeError:
    stray, other = stray_and_other(operands, conflict)
    first, second = (placement_of(t).device_name for t in (conflict.first, conflict.second))
    if conflict.indexing:
        problem = (
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({first}), but are on {second}"
        )
    else:
        problem = f"Expected all tensors to be on the same device, but found {first} and {second}"
    lines = [f"{problem} (in {operator})", f"stray: {describe(stray)}"]
    placement = placement_of(stray)
    access, code = _diagnose(stray)
    if access:
        verb = "held by" if access.tensor is stray else "computed from"
        lines.append(f"       {verb} {access.path}")
    if placement.file:
        lines.append(f"       created at {_origin(placement)}")
    lines.append(f"meets: {describe(other)}")
    if code:
        lines.append(f"cause: {_REASONS[code]} (dpfix explain {code})")
    return RuntimeError("\n  ".join(lines))


def describe(tensor: Tensor) -> str:
    """Describe a tensor, as in `h0, float32 [1, 4, 6] on cuda:0`."""
    names = (
        f"{name}, "
        for frame in user_frames()
        for name, value in frame.f_locals.items()
        if value is tensor
    )
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{next(names, '')}{dtype} {list(tensor.shape)} on {placement_of(tensor).device_name}"


def _as_passed(tensor: Tensor, operands: list[Tensor]) -> Tensor:
    """Return the caller's own tensor, where the kernel got a view or an intermediate result."""
    related = [operand for operand in operands if placement_of(operand) is placement_of(tensor)]
    return related[0] if related and all(t is not tensor for t in related) else tensor


def stray_and_other(operands: list[Tensor], conflict: ConflictError) -> tuple[Tensor, Tensor]:
    first, second = (_as_passed(tensor, operands) for tensor in (conflict.first, conflict.second))
    if gpu_of(first) is None or gpu_of(second) == home_gpu():
        return first, second
    return second, first


def _source_line(placement: Placement) -> str:
    return linecache.getline(placement.file, placement.line).strip()


def _origin(placement: Placement) -> str:
    name = placement.file.removeprefix(os.getcwd() + os.sep)
    return f"{name}:{placement.line}: {_source_line(placement)}".rstrip(": ")


def _diagnose(stray: Tensor) -> tuple[_AccessPath | None, str | None]:
    """Return the attribute that the stray tensor came from, and the rule that explains it."""
    placement = placement_of(stray)
    calls = active_calls()
    paths = _paths_to(stray, _modules_in_use())
    plain = next((access for access in paths if not access.registered), None)
    registered = next((access for access in paths if access.registered), None)
    if sum(len(call.gpus) > 1 for call in calls) > 1:
        return None, "DPF401"
    if placement.in_forward and not registered:
        if placement.gpu is None:
            return plain, "DPF103"
        return plain, "DPF102" if _BARE_CUDA.search(_source_line(placement)) else "DPF101"
    if plain and registered:
        return plain, "DPF202"
    if plain:
        return plain, _rule_for_attribute(plain.tensor)
    if registered:
        return registered, "DPF203" if calls else None
    arguments = [(f"inputs[{n}]", arg) for call in calls for n, arg in enumerate(call.args)]
    arguments += [item for call in calls for item in call.kwargs.items()]
    passed = _paths_to(stray, arguments)
    return (passed[0], "DPF501") if passed else (None, None)


def _rule_for_attribute(tensor: Tensor) -> str:
    if isinstance(tensor, nn.Parameter):
        return "DPF201"
    node: Any = tensor.grad_fn
    source = getattr(node.next_functions[0][0], "variable", None) if node else None
    return "DPF302" if isinstance(source, nn.Parameter) else "DPF301"


def _modules_in_use() -> list[tuple[str, Any]]:
    candidates = [frame.f_locals.get("self") for frame in user_frames()]
    candidates += [call.module for call in active_calls()]
    return [(type(m).__name__, m) for m in candidates if isinstance(m, nn.Module)]


def _paths_to(stray: Tensor, roots: list[tuple[str, Any]]) -> list[_AccessPath]:
    placement = placement_of(stray)
    found = [
        access
        for name, root in roots
        for access in _search(root, name, True, _SEARCH_DEPTH, set())
        if known_placement(access.tensor) is placement
    ]
    return sorted(found, key=lambda access: access.tensor is not stray)


def _search(
    value: Any, path: str, registered: bool, depth: int, seen: set[tuple[int, bool]]
) -> Iterator[_AccessPath]:
    if isinstance(value, Tensor):
        yield _AccessPath(path, value, registered)
    elif depth and (id(value), registered) not in seen:
        seen.add((id(value), registered))
        for step, member, replicated in _members(value):
            remaining = depth if replicated else depth - 1
            yield from _search(member, path + step, registered and replicated, remaining, seen)


def _members(value: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield what `value` holds: its spelling, the member, and whether it is replicated."""
    if isinstance(value, (list, tuple)):
        yield from ((f"[{index}]", item, False) for index, item in enumerate(value))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item, False) for key, item in value.items())
    elif isinstance(value, nn.Module):
        former = vars(value).get("_former_parameters", {})
        known = {**value._parameters, **former, **value._buffers, **value._modules}
        yield from ((f".{name}", member, True) for name, member in known.items())
        for name, member in vars(value).items():
            if name not in known and name not in _MODULE_INTERNALS:
                yield f".{name}", member, False
    elif not callable(value) and not isinstance(value, type(os)):
        attributes = getattr(value, "__dict__", {})
        yield from ((f".{name}", member, False) for name, member in attributes.items())


_MODULE_INTERNALS = {*vars(nn.Module()), "_former_parameters", "_flat_weights"}
