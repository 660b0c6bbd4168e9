"""Notes where set-up ends, what a run gets to after that, and which line writes each file."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from torch import nn

from dpfix.verify.child.loaders import watch_loaders
from dpfix.verify.child.locations import own_location
from dpfix.verify.child.recording.layers import Layers
from dpfix.verify.child.results.transcript import Transcript
from dpfix.verify.child.wrapped_calls import BackwardPass, Observer, Perform
from dpfix.verify.child.writes import Write, on_write
from dpfix.verify.protocol import Report
from dpfix.verify.results import EPOCH_END, EVALUATION

_LONGEST_SETUP = 2**20


class Milestones(Observer):
    def __init__(self, report: Report, transcript: Transcript) -> None:
        self._results, self._steps = report.results, report.recording.steps
        self._transcript = transcript
        self._is_setup = True
        self._setup_files: dict[str, str] = {}
        self._trained: set[int] = set()
        self._layers = Layers(self._on_module_call)
        transcript.position = self._position
        on_write(self._on_write)
        watch_loaders(self._on_pass)

    def backward(self, backward: BackwardPass, perform: Perform) -> Any:
        self._end_setup()
        return perform()

    def _position(self) -> dict[str, object]:
        return {"step": len(self._steps), "in_forward": self._layers.current is not None}

    def _on_module_call(self, module: nn.Module, args: Any, kwargs: Any, perform: Perform) -> Any:
        if self._layers.current is None and next(module.parameters(), None) is not None:
            self._end_setup()
            weights = id(next(module.parameters()))  # The same with and without a wrapper.
            if module.training:
                self._trained.add(weights)
            elif weights in self._trained and self._steps:
                self._results.reached.add(EVALUATION)
        return perform()

    def _end_setup(self) -> None:
        if self._is_setup:
            self._is_setup = False
            self._transcript.end_setup()
            for name, path in self._setup_files.items():
                if os.path.isfile(path):
                    with suppress(OSError), open(path, "rb") as file:
                        self._results.setup[name] = file.read(_LONGEST_SETUP)
            _print_what_wandb_logs()

    def _on_write(self, write: Write) -> None:
        if write.kind == "entry":
            return
        name = write.name
        self._results.writers[name] = own_location()
        if self._is_setup:
            self._setup_files[name] = write.path
        elif write.is_checkpoint:
            self._results.setup.pop(name, None)

    def _on_pass(self, iterator: Any) -> _Pass:
        return _Pass(self._steps, self._results.reached)


class _Pass:
    def __init__(self, steps: list[Any], reached: set[str]) -> None:
        self._steps, self._first_step, self._reached = steps, len(steps), reached

    def asked_for(self, indexes: Any) -> None:
        pass

    def went_on(self, *, has_ended: bool) -> None:
        if has_ended and len(self._steps) > self._first_step:
            self._reached.add(EPOCH_END)


def _print_what_wandb_logs() -> None:
    """Print the numbers given to `wandb.log`, which reach no file that could be compared."""
    wandb = sys.modules.get("wandb")
    run = getattr(wandb, "run", None)

    def printing(real: Any) -> Any:
        def log(data: Any = None, *args: Any, **kwargs: Any) -> Any:
            for name, value in dict(data or {}).items():
                if isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0:
                    print(f"wandb.log {name} {float(value):.7g}", file=sys.__stdout__)
            return real(data, *args, **kwargs)

        return log

    for owner in (wandb, run) if run else ():
        with suppress(Exception):
            owner.log = printing(owner.log)  # type: ignore[union-attr]
