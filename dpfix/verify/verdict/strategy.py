"""What a verification needs to know of one way to use several GPUs."""

from abc import ABC, abstractmethod

from dpfix.verify.protocol import Report
from dpfix.verify.verdict.compare import Comparison, Difference
from dpfix.verify.verdict.pair import Pair
from dpfix.verify.verdict.program import Program

STEPS_AFTER_HARDWARE = 10
"""The numbers are computed on the CPU, where a run that suits real GPUs would take too long."""
SPARE_STEPS = 20
"""With the weights held still, a wait for a low loss is endless. So each recording has a limit."""


class Strategy(ABC):
    """The methods stand in the order in which they are called. Any may raise `StopError`."""

    def __init__(self, program: Program) -> None:
        self.program, self.verdict = program, program.verdict

    @abstractmethod
    def try_original(self) -> Report: ...

    @abstractmethod
    def try_patched(self, before: Report) -> Report:
        """With no hand on its random numbers or its weights."""

    @abstractmethod
    def check_trials(self, before: Report, after: Report) -> None: ...

    @abstractmethod
    def record(self, before: Report, after: Report) -> list[Pair]:
        """All of them must agree. The last is with the original."""

    @abstractmethod
    def explain(self, pair: Pair, difference: Difference) -> Difference | None:
        """With its place and its cause. None if the original does not repeat its numbers."""

    @abstractmethod
    def check_length(self, pair: Pair, after: Report) -> bool:
        """Requires that both runs got far enough. True if both were to take the same steps."""

    @abstractmethod
    def hidden_mixing(self, pair: Pair) -> Comparison | None:
        """Where the runs agree, looks for samples that are mixed all the same."""

    @abstractmethod
    def finish(self, pair: Pair, after: Report) -> None:
        """Makes the last checks, and adds to the verdict the differences that pass."""

    def result_cause(self, pair: Pair) -> str:
        """Why the runs print or write different things."""
        return ""
