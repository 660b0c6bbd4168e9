"""Observes one process of one of `verify`'s runs, and saves its report."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from dpfix.verify.child.failures import Failure, describe_exit, describe_failure
from dpfix.verify.child.gpu_choice import gpu_warnings
from dpfix.verify.child.ranks.board import Board, gather_reports
from dpfix.verify.child.ranks.helper import follow_helper
from dpfix.verify.child.ranks.steps import step_observers
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.ranks.workers import on_joining_a_group
from dpfix.verify.child.recording.one_gpu import leave_models_bare, see_through_wrappers
from dpfix.verify.child.recording.recorder import Recorder
from dpfix.verify.child.results import shutdown
from dpfix.verify.child.results.clock import skew_clocks
from dpfix.verify.child.results.milestones import Milestones
from dpfix.verify.child.results.transcript import Transcript
from dpfix.verify.child.scratch import explain_refusal
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.startup import SetupError
from dpfix.verify.child.trial import Trial
from dpfix.verify.child.usage_counter import UsageCounter
from dpfix.verify.child.wrapped_calls import Observer, watch_wrapped_calls
from dpfix.verify.protocol import (
    PROGRESS_FILE,
    REPORT_FILE,
    GpuKind,
    Job,
    Report,
)

_NOT_ABOUT_GPUS = (ImportError, SyntaxError, OSError, EOFError)
_POLL_SECONDS = 0.1


class ObservedRun:
    def __init__(self, job: Job, kind: GpuKind, folder: Path, sources: Sources) -> None:
        self.report = report = Report("passed", gpu_kind=kind, imported=sources.imported)
        self.shared_folder = shared = Path(job.rank.folder) if job.rank else folder
        self._job, self._folder, self._inspector = job, folder, sources.inspector
        self._process, rank = os.getpid(), job.rank.number if job.rank else 0
        self._error: BaseException | None = None
        self._trial = trial = Trial(report, job.limit, shared / PROGRESS_FILE, stop=self.end)
        self._watcher = None
        observers: list[Observer] = [trial, UsageCounter(report.usage, report.warnings.append)]
        if self._inspector:
            observers.append(self._inspector)
        if job.by_step:
            # Without a rank of its own, this process leaves the board to those that it starts.
            board = Board(str(shared if job.rank else shared / "alone"))
            self._watcher = Watcher(board, rank, job.gpus if job.rank else 1, job.workspace)
            observers = step_observers(job, trial, self._watcher)
            log, apart = self._watcher.log, job.separate_files
            on_joining_a_group(
                before=lambda: follow_helper(log, log.warnings.append, has_own_files=apart)
            )
        elif job.recipe:
            observers.append(Recorder(job.recipe, trial))
        if job.recipe:
            observers.append(Milestones(report, Transcript(shared, rank)))
            if job.recipe.skewed_clock:
                skew_clocks(job.project)
        if job.role == "record-whole":
            see_through_wrappers()
        if job.unwrapped:
            leave_models_bare()
        self._observers, self._watching = observers, list(observers if job.model is None else [])
        is_whole = job.role == "record-whole" or job.by_step
        watch_wrapped_calls(self._watching, split=bool(job.rank) or not is_whole)

    def begin_watching(self) -> None:
        """Start observing a --model job, whose calls during the import do not count."""
        self._watching += self._observers

    def note(self, error: BaseException) -> None:
        """Put the exception that ended the script in the report."""
        if isinstance(error, SetupError):
            self.report.status, self.report.error = "untested", str(error)
            return
        if not isinstance(error, SystemExit):
            self._error, failure = error, describe_failure(error)
        elif error.code not in (None, 0):
            self._error, failure = error.__context__, describe_exit(error)
        else:
            return
        self._fail(failure)
        if refusal := explain_refusal(self._error, self._job):
            self.report.status, self.report.traceback = "untested", ""
            self.report.error += f"; {refusal}"
        elif isinstance(self._error, _NOT_ABOUT_GPUS):
            self.report.status = "untested"

    def save_report(self, *, stopped: bool = False) -> None:
        if os.getpid() != self._process:
            return
        report = self.report
        if self._job.recipe:
            shutdown.flush_files()
        if self._watcher:
            self._watcher.end(self._error)
            report.logs = [self._watcher.log]
        if (fault := self._trial.fault) and report.status == "passed":
            self._fail(replace(fault, message=f"{fault.message} (the script caught this)"))
        report.stopped = stopped
        if self._inspector:
            report.inspection = self._inspector.result()
        report.warnings += gpu_warnings()
        if self._job.by_step and not self._job.rank:
            report = self._with_spawned_ranks(report)
        report.save(self._folder / REPORT_FILE)

    def end(self, *, stopped: bool = True) -> NoReturn:
        self.save_report(stopped=stopped)
        while self._job.rank and os.getpid() == self._process:
            time.sleep(1)  # The other ranks may still need its sockets.
        os._exit(0)  # No `except:` or waiting thread in the script can hold this up.

    def end_with_spawned_ranks(self) -> None:
        """End the run once its spawned ranks fail, hang or stop: the script would wait for ever."""
        while True:
            time.sleep(_POLL_SECONDS)
            ranks = gather_reports(Board(str(self._folder)))
            if ranks and (ranks.stopped or ranks.status != "passed"):
                self.end()

    def _with_spawned_ranks(self, own: Report) -> Report:
        board = Board(str(self._folder))
        ranks = gather_reports(board)
        if ranks is None or (ranks.status == "passed" and own.status != "passed"):
            return replace(own, starts_ranks=bool(board.rank_statuses()))
        return replace(ranks, imported=own.imported + ranks.imported, starts_ranks=True)

    def _fail(self, failure: Failure) -> None:
        report = self.report
        report.status, report.error = "failed", failure.message
        report.location, report.traceback = failure.location, failure.traceback
