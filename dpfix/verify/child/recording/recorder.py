"""Fills a `Recording` as the script runs."""

from __future__ import annotations

import math
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dpfix.verify.child.locations import current_location
from dpfix.verify.child.recording import state
from dpfix.verify.child.recording.batch_norm import BATCH_NORM, INSTANCE_NORM, FrozenStatistics
from dpfix.verify.child.recording.draws import Draws, Scope
from dpfix.verify.child.recording.layers import Layers
from dpfix.verify.child.recording.precision import use_full_precision
from dpfix.verify.child.recording.python_draws import control_python_draws, stream_restorer
from dpfix.verify.child.recording.shared_gradients import SharedGradients
from dpfix.verify.child.recording.sketches import real_numbers, sketch_output, trace
from dpfix.verify.child.recording.state import Members
from dpfix.verify.child.recording.torch_draws import ControlledKernels
from dpfix.verify.child.recording.weights import Weights
from dpfix.verify.child.trial import Trial
from dpfix.verify.child.usage_counter import is_custom, when_trained
from dpfix.verify.child.wrapped_calls import (
    BackwardPass,
    Observer,
    Perform,
    Replica,
    named_tensors,
    rows_of,
)
from dpfix.verify.protocol import Recipe
from dpfix.verify.records import CallRecord, StepRecord
from dpfix.verify.virtual.cuda.randomness import RANDOM_FUNCTIONS, generator_for
from dpfix.verify.virtual.machine import WrappedCall, active_calls, machine
from dpfix.verify.virtual.placement import unobserved

_READERS = {Tensor.item, Tensor.__float__, Tensor.__format__}
_MOST_SCALARS_READ = 8


@dataclass
class _OpenCall:
    record: CallRecord
    scope: Scope
    before: state.Snapshot
    restore_streams: Callable[[], None]
    is_traced: bool
    rows: dict[int, int]


class Recorder(Observer):
    def __init__(self, recipe: Recipe, trial: Trial, draws: Draws | None = None) -> None:
        self._recipe = recipe
        self._trial = trial
        self._recording = trial.report.recording
        self._home = (os.getpid(), threading.get_ident())
        self._calls_of: Counter[str] = Counter()
        self._open: _OpenCall | None = None
        self._last_scope: Scope | None = None
        self._draws = draws or Draws(recipe.controls)
        self._statistics = FrozenStatistics(recipe)
        self._weights = Weights(recipe, self._recording)
        self._shared = SharedGradients(recipe, self._recording, self._weights)
        self._terms = 0.0
        self._uncalled: list[WrappedCall] = []
        self._layers = Layers(self._on_module_call)
        self._readers = state.Readers(self._recording.state_uses, self._in_forward)
        control_python_draws(self._draws)
        use_full_precision(self._recording, keep_autocast=recipe.controls.autocast)
        machine.interceptor = self._intercept

    def wrap(self, wrapper: nn.DataParallel[Any]) -> None:
        self._uncalled.append(WrappedCall(wrapper, wrapper.device_ids, 0, (), {}))

    def call(self, call: WrappedCall, perform: Perform) -> Any:
        self._uncalled = [other for other in self._uncalled if other.module is not call.module]
        if self._open:
            return perform()
        calls, steps = len(self._recording.calls), len(self._recording.steps)
        most = self._recipe.overrun
        if calls == self._recipe.calls or (most and calls >= most.calls and steps > most.steps):
            self._trial.stop()
        opened = self._open = self._begin(call)
        try:
            with self._draws.within(opened.scope):
                output = perform()
        finally:
            self._open = None
        self._end(opened, call, output)
        return output

    def replica(self, replica: Replica, perform: Perform) -> Any:
        opened = self._open
        assert opened is not None
        record = opened.record
        opened.rows[replica.index] = replica.rows
        self._layers.names.update(Members(replica.module, record.model).modules)
        opened.restore_streams()
        first_row = replica.index * math.ceil(opened.scope.rows / len(replica.call.gpus))
        scope = replace(
            opened.scope,
            rows=replica.rows,
            first_row=first_row,
            replica=replica.index,
            summaries={},
        )
        record.draws[replica.index] = scope.summaries
        with self._draws.within(scope):
            output = perform()
        if replica.index == 0:
            members = Members(replica.module, record.model)
            record.changed_in_replica = state.changes(opened.before, members)
        return output

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        scope = self._last_scope and replace(self._last_scope, in_backward=True, summaries={})
        with self._draws.within(scope):
            result = perform()
        with unobserved():
            self._name_models_trained_bare()
            if backward.inputs is None:
                pairs = [(weight, weight.grad) for _, weight in self._trial.parameters()]
            else:
                asked = enumerate(backward.inputs)
                pairs = [(w, result[index]) for index, w in asked if self._weights.knows(w)]
            if pairs or backward.inputs is None:  # A gradient of the input only feeds the loss.
                gradients = self._weights.gradients(pairs)
                step = StepRecord(_loss(backward), current_location(), gradients, self._terms)
                self._recording.steps.append(step)
            self._terms = 0.0
            self._shared.share(backward, result)
        return result

    def _name_models_trained_bare(self) -> None:
        """Name the weights of an original that trains through a method, and not its wrapper."""
        for unused in [] if self._recipe.reference or self._recording.calls else self._uncalled:
            if any(weight.grad is not None for weight in unused.module.parameters()):
                self._recording.trains_past_wrapper = True
                name = self._trial.name_of(unused)
                self._weights.name_all(Members(unused.module, name).leaves())

    def _series_of(self, model: str, call: WrappedCall) -> str:
        """Return the series in which a call is counted. Two runs pair their calls by that count."""
        return model

    def _begin(self, call: WrappedCall) -> _OpenCall:
        name = self._trial.name_of(call)
        series = self._series_of(name, call)
        self._calls_of[series] += 1
        rows = rows_of([call.args, call.kwargs], call.dim)
        scope = self._last_scope = Scope(f"{series}-{self._calls_of[series]}", call.dim, rows)
        step = len(self._recording.steps) + 1
        record = CallRecord(name, step, call.dim, scope.call, custom=is_custom(call))
        record.draws[0] = scope.summaries
        members = Members(call.module, name)
        self._layers.names.update(members.modules)
        self._weights.name_all(members.leaves())
        self._statistics.begin_call(scope.call)
        return _OpenCall(
            record,
            scope,
            state.snapshot(members),
            stream_restorer(leaf for _, leaf in members.leaves()),
            is_traced=len(self._recording.calls) == self._recipe.traced_call,
            rows={},
        )

    def _end(self, opened: _OpenCall, call: WrappedCall, output: Any) -> None:
        record = opened.record
        by_gpu = tuple(rows for _, rows in sorted(opened.rows.items()))
        record.rows = by_gpu or (opened.scope.rows,)
        for path, tensor in named_tensors(output, "output"):
            has_dim = -tensor.dim() <= call.dim < tensor.dim()
            record.outputs[path] = sketch_output(tensor, len(by_gpu) if has_dim else 1, call.dim)
            self._recording.half_precision |= tensor.dtype in (torch.float16, torch.bfloat16)
            self._measure_terms(tensor)
        when_trained(output, lambda: setattr(record, "trained", True))
        members = Members(call.module, record.model)
        self._weights.name_all(members.leaves())
        record.changed = state.changes(opened.before, members)
        if self._recipe.reference is None:
            self._readers.note(members, record.changed)
        self._statistics.end_call(opened.scope.call)
        record.batch_norms = set(self._statistics.used)
        record.instance_norms = set(self._statistics.tracked)
        self._recording.calls.append(record)

    def _measure_terms(self, output: Tensor) -> None:
        def add(values: Tensor, place: int, gradients: Any) -> None:
            with unobserved():
                if gradients[place] is not None:
                    terms = real_numbers(gradients[place]) * real_numbers(values)
                    self._terms += float(terms.nan_to_num(0, 0, 0).abs().sum())

        with unobserved():
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(partial(add, output.detach(), output.output_nr))

    def _on_module_call(self, module: nn.Module, args: Any, kwargs: Any, perform: Perform) -> Any:
        """Record the bare call of a model that only the other side of the comparison wraps."""
        dim = self._recipe.bare.batch_dims.get(type(module).__name__)
        if dim is None or self._open or active_calls() or self._draws.scope:
            return perform()
        is_parent = any(isinstance(layer, nn.DataParallel) for layer in module.modules())
        if is_parent or (os.getpid(), threading.get_ident()) != self._home:
            return perform()
        limit, has_trained = (
            self._trial.limit,
            len(self._recording.steps) >= self._recipe.bare.steps,
        )
        if limit and len(self._recording.calls) >= limit and has_trained:
            if not self._trial.report.usage.wrapped:
                self._trial.stop()
        return self.call(WrappedCall(module, [0], dim, args, kwargs), perform)

    def _in_forward(self) -> bool:
        return self._layers.current is not None or self._draws.scope is not None

    def _intercept(self, func: Any, args: Any, kwargs: Any, run: Any) -> Any:
        scope, visit, opened = self._draws.scope, self._layers.current, self._open
        if scope is None and func in _READERS:
            self._note_scalar_read(args[0])
        name = getattr(func, "__name__", "").strip("_")
        if scope and func is BATCH_NORM and visit:
            result = self._statistics.normalise(visit, not scope.in_backward, args, kwargs, run)
        elif scope and func is INSTANCE_NORM and visit:
            result = self._statistics.track(visit, not scope.in_backward, args, kwargs, run)
        elif name in RANDOM_FUNCTIONS and self._draws.are_controlled:
            self._draws.generator = generator_for(args, kwargs)
            with ControlledKernels(self._draws, name):
                result = run(func, args, kwargs)
        else:
            result = run(func, args, kwargs)
        if scope and opened and opened.is_traced and visit and visit.name:
            trace(opened.record.trace.setdefault(scope.replica, []), visit.name, func, result)
        return result

    def _note_scalar_read(self, tensor: Tensor) -> None:
        calls = self._recording.calls
        if calls and len(calls[-1].scalars_read) < _MOST_SCALARS_READ:
            if tensor.numel() == 1 and tensor.is_floating_point():
                calls[-1].scalars_read.append(tensor.item())


def _loss(backward: BackwardPass) -> float:
    """Return the number whose gradient the pass computes, also for `losses.backward(weights)`."""
    total = 0.0
    for index, output in enumerate(backward.outputs):
        gradient = backward.output_gradients[index]
        if isinstance(output, Tensor):
            weighted = output.detach() if gradient is None else output.detach() * gradient.detach()
            total += float(weighted.real.double().sum())
    return total
