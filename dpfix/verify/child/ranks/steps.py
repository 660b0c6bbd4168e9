"""The observers of a run that goes by step: a rank, or the original that ranks are held to."""

from __future__ import annotations

from typing import Any

from dpfix.verify.child.ranks.step_recorder import StepRecorder
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.trial import Trial
from dpfix.verify.child.wrapped_calls import BackwardPass, Observer, Perform
from dpfix.verify.protocol import Job


def step_observers(job: Job, trial: Trial, watcher: Watcher) -> list[Observer]:
    observers: list[Observer] = [_StepLimit(trial, watcher), watcher]
    if job.recipe:
        rank, ranks = (job.rank.number, job.gpus) if job.rank else (0, 1)
        observers.append(_BackwardOnly(StepRecorder(job.recipe, trial, rank, ranks)))
    return observers


class _StepLimit(Observer):
    """Stops at the next backward pass, as that is the one place which every rank gets to."""

    def __init__(self, trial: Trial, watcher: Watcher) -> None:
        self._trial, self._log = trial, watcher.log

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        if backward.inputs is None:
            if self._log.steps == self._trial.limit:
                self._trial.stop()
            self._trial.show_progress(f"step {self._log.steps + 1}")
        return perform()


class _BackwardOnly(Observer):
    """A DataParallel here stays on one GPU, and its model counts like any other."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        return self._observer.backward(backward, perform)
