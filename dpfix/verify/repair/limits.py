"""Holds a repair to its number of runs and its time, and makes no trial twice."""

import time
from dataclasses import replace

from dpfix.verify.protocol import Job, Report
from dpfix.verify.verdict.program import Launch
from dpfix.verify.wording import count


class LimitError(Exception):
    """The message names the limit."""


class LimitedLaunch:
    def __init__(self, launch: Launch, most_runs: int, seconds: float) -> None:
        self.runs = 0
        self._launch = launch
        self._most_runs = most_runs
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._trials: dict[object, Report] = {}

    def __call__(self, job: Job) -> Report:
        if job.role != "trial":
            return self._run(job)
        if (report := self.earlier(job)) is None:
            report = self._trials[_key(job)] = self._run(job)
        return report

    def earlier(self, trial: Job) -> Report | None:
        return self._trials.get(_key(trial))

    def _run(self, job: Job) -> Report:
        if self.runs == self._most_runs:
            raise LimitError(f"{count(self.runs, 'run')} (--max-runs)")
        report = self._launch(replace(job, seconds=self._seconds_left()))
        self.runs += 1
        if report.status == "untested":
            self._seconds_left()
        return report

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise LimitError(f"{self._seconds:g} s (--time-limit)")
        return left


def _key(trial: Job) -> object:
    kind = (trial.gpus, trial.torchrun, trial.separate_files, trial.inspected)
    return kind, frozenset(trial.patched.items())
