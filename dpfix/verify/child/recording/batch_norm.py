"""Freezes batch norm, for each call, at the statistics of the reference's whole batch.

The running statistics would do for the comparison, but at the start of training they normalise
nothing, and a deep network's numbers then vanish or overflow.

Instance norm's result does not depend on the split. Only its running statistics do.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpfix.verify.child.recording.layers import LayerCall
from dpfix.verify.child.recording.store import Store
from dpfix.verify.protocol import Recipe
from dpfix.verify.virtual.machine import Perform
from dpfix.verify.virtual.patching import bind
from dpfix.verify.virtual.placement import placed, placement_of

BATCH_NORM = F.batch_norm
INSTANCE_NORM = F.instance_norm


class FrozenStatistics:
    def __init__(self, recipe: Recipe) -> None:
        self._store = Store(recipe.folder)
        self._is_reference = recipe.reference is None
        self._free = recipe.controls.free_batch_norms
        self._frees_all = recipe.controls.frees_all_batch_norms
        self._latest: dict[str, Tensor] = {}
        """Kept after the call, because checkpointed blocks run again in the backward pass."""
        self._of_this_call: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self.tracked: set[str] = set()
        """The instance norms that were given the reference's running statistics in this call."""

    def begin_call(self, call: str) -> None:
        self.used, self.tracked = set(), set()
        self._of_this_call = {} if self._is_reference else self._store.get(f"norms-{call}") or {}
        self._latest.update(self._of_this_call)

    def end_call(self, call: str) -> None:
        if self._is_reference and self._of_this_call:
            self._store.put(f"norms-{call}", self._of_this_call)

    def normalise(
        self, visit: LayerCall, in_call: bool, args: Any, kwargs: Any, run: Perform
    ) -> Any:
        bound = _bound(BATCH_NORM, args, kwargs)
        arguments = bound.arguments
        if not arguments["training"]:
            return run(BATCH_NORM, args, kwargs)
        key = _next_key(visit)
        if self._frees_all or key in self._free:
            return run(BATCH_NORM, args, kwargs)
        batch = arguments["input"]
        # A batch of one is a loop over samples, or instance norm in disguise. No split changes it.
        if self._is_reference and in_call and key not in self._of_this_call and len(batch) > 1:
            self._latest[key] = self._of_this_call[key] = _statistics(batch)
        statistics = (self._of_this_call if in_call else self._latest).get(key)
        running = (arguments["running_mean"], arguments["running_var"])
        arguments.update(running_mean=None, running_var=None)
        if statistics is not None and statistics.size(1) == batch.size(1):
            if in_call:
                self.used.add(key)
            like = next((t for t in (arguments["weight"], running[0]) if t is not None), batch)
            mean, variance = (
                placed(row.to(like.dtype, copy=True), placement_of(batch)) for row in statistics
            )
            arguments.update(running_mean=mean, running_var=variance, training=False)
            for buffer, value in zip(running, statistics):
                if buffer is not None:
                    buffer.data.copy_(value)
        return run(BATCH_NORM, bound.args, bound.kwargs)

    def track(self, visit: LayerCall, in_call: bool, args: Any, kwargs: Any, run: Perform) -> Any:
        """Run an instance norm, and leave it with the reference's running statistics."""
        bound = _bound(INSTANCE_NORM, args, kwargs)
        arguments = bound.arguments
        running = [arguments["running_mean"], arguments["running_var"]]
        is_tracked = arguments["use_input_stats"] and all(buffer is not None for buffer in running)
        if self._frees_all or not is_tracked:
            return run(INSTANCE_NORM, args, kwargs)
        if not in_call:  # A checkpointed block runs again, and must not move them apart.
            arguments.update(running_mean=None, running_var=None)
            return run(INSTANCE_NORM, bound.args, bound.kwargs)
        key, result = _next_key(visit), run(INSTANCE_NORM, args, kwargs)
        if self._is_reference:
            self._of_this_call[key] = torch.stack(running)
        elif (whole := self._of_this_call.get(key)) is not None:
            if whole.shape[1:] == running[0].shape:
                self.tracked.add(key)
                for buffer, value in zip(running, whole):
                    buffer.data.copy_(value)
        return result


def _bound(norm: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    bound = bind(norm, args, kwargs)
    bound.apply_defaults()
    return bound


def _next_key(visit: LayerCall) -> str:
    visit.norms += 1
    return visit.name + (f"#{visit.norms}" if visit.norms > 1 else "")


def _statistics(batch: Tensor) -> Tensor:
    values = batch.detach().to(torch.promote_types(batch.dtype, torch.float32))
    variance, mean = torch.var_mean(values, [0, *range(2, batch.dim())], correction=0)
    return torch.stack([mean, variance])
