"""Observes a run that goes by step: a rank, or the original that ranks are compared with."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from dpfix.verify.child.ranks.helper import helper
from dpfix.verify.child.ranks.samples import seed_samples
from dpfix.verify.child.ranks.shared_draws import SharedDraws
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.recording.layers import ModelCalls
from dpfix.verify.child.recording.recorder import Recorder
from dpfix.verify.child.recording.sketches import trace
from dpfix.verify.child.trial import Trial
from dpfix.verify.child.wrapped_calls import BackwardPass, Observer, Perform
from dpfix.verify.protocol import Job, Recipe
from dpfix.verify.virtual.machine import WrappedCall
from dpfix.verify.virtual.placement import tensors_in, unobserved


def step_observers(job: Job, trial: Trial, watcher: Watcher) -> list[Observer]:
    observers: list[Observer] = [_StepLimit(trial, watcher), watcher]
    if job.recipe:
        rank, ranks = (job.rank.number, job.gpus) if job.rank else (0, 1)
        observers.append(_BackwardOnly(StepRecorder(job.recipe, trial, rank, ranks)))
    return observers


class _StepLimit(Observer):
    """Stops at the backward pass after the limit, the one place that every rank gets to."""

    def __init__(self, trial: Trial, watcher: Watcher) -> None:
        self._trial, self._log = trial, watcher.log

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        if backward.inputs is None:
            if self._log.steps == self._trial.limit:
                self._trial.stop()
            self._trial.show_progress(f"step {self._log.steps + 1}")
        return perform()


class _BackwardOnly(Observer):
    """Hides DataParallel calls, which stay on one GPU here, so their models count like others."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        return self._observer.backward(backward, perform)


class StepRecorder(Recorder):
    """Records the calls of models that no DataParallel marks."""

    def __init__(self, recipe: Recipe, trial: Trial, rank: int, ranks: int) -> None:
        self._shared_draws = SharedDraws(recipe, trial.report.recording, rank, ranks)
        super().__init__(recipe, trial, self._shared_draws)
        self._recording.by_step = True
        classes = recipe.reference.models if recipe.reference else None
        self._calls = ModelCalls(self._on_model_call, classes)
        seed_samples(self._shared_draws, self._recording.draws)

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        with self._calls.paused():
            return super().backward(backward, perform)

    def _on_model_call(self, name: str, model: nn.Module, inputs: Any, perform: Perform) -> Any:
        self._shared_draws.begin()
        return self.call(WrappedCall(model, [0], 0, *inputs), perform)

    def _series_of(self, model: str, call: WrappedCall) -> str:
        """Count calls by step and mode, so that an evaluation on rank 0 alone shifts no others."""
        mode = (len(self._recording.steps), call.module.training, torch.is_grad_enabled())
        return "-".join([model, *(str(int(part)) for part in mode)])

    def _intercept(self, func: Any, args: Any, kwargs: Any, run: Any) -> Any:
        if helper.is_rehearsing:
            return run(func, args, kwargs)
        result = super()._intercept(func, args, kwargs, run)
        if len(self._recording.steps) + 1 == self._recipe.traced_step:
            with unobserved():
                feeds_a_loss = any(t.grad_fn is not None for t in tensors_in([result]))
            if feeds_a_loss:
                visit = self._layers.current
                trace(self._recording.trace, visit.name if visit else "", func, result)
        return result
