"""Supervises one of verify's runs: its limit, its progress, and what its models hold."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from dpfix.verify.child.failures import Failure, describe_failure
from dpfix.verify.child.wrapped_calls import BackwardPass, ModelNames, Observer, Perform
from dpfix.verify.protocol import Report, without_wrappers
from dpfix.verify.virtual.machine import WrappedCall
from dpfix.verify.virtual.placement import unobserved

_PROGRESS_SECONDS = 0.2


class Trial(Observer):
    def __init__(
        self, report: Report, limit: int | None, progress: Path, stop: Callable[[], None]
    ) -> None:
        self.report = report
        self.limit = limit
        self.stop = stop
        self.fault: Failure | None = None
        """The first multi-GPU error of a wrapped call, whether or not the script caught it."""
        self._progress = progress
        self._last_progress = 0.0
        self._started_calls = 0
        self._names = ModelNames()
        self._trained: set[str] = set()

    def call(self, call: WrappedCall, perform: Perform) -> Any:
        if self._started_calls == self.limit:
            self.stop()  # Not sooner, so that the last call gets its backward pass.
        self._started_calls += 1
        self.show_progress(f"call {self._started_calls}")
        self.name_of(call)
        try:
            return perform()
        except Exception as error:
            # Training loops often catch everything, to get past a batch that is too large.
            if self.fault is None and (failure := describe_failure(error)).is_about_gpus:
                self.fault = failure
            raise

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        result = perform()
        if backward.inputs is None and self._names.models:
            with unobserved():
                gradients = {name: weight.grad for name, weight in self.parameters()}
                for name, gradient in gradients.items():
                    # DataParallel gives zeros, not None, to a parameter that forward does not use.
                    if name not in self._trained and gradient is not None:
                        if gradient.to_dense().any():
                            self._trained.add(name)
            self.report.without_gradient = [name for name in gradients if name not in self._trained]
        return result

    def name_of(self, call: WrappedCall) -> str:
        """Return the model's name, and note its `state_dict` keys the first time."""
        name = self._names(call.module)
        if name not in self.report.state_keys:
            self.report.state_keys[name] = list(call.model.state_dict(keep_vars=True))
        return name

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the trainable parameters of every model that has been called."""
        for model_name, module in self._names.models.items():
            for name, parameter in module.named_parameters():
                if parameter.requires_grad:
                    yield f"{model_name}.{without_wrappers(name)}", parameter

    def show_progress(self, text: str) -> None:
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self._progress.write_text(text)
