"""Carries out one job."""

from __future__ import annotations

import itertools
import os
import random
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from dpfix.verify.child import one_model
from dpfix.verify.child.answers import replay_answers
from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.gpus import gpu_warnings, provide_gpus
from dpfix.verify.child.ranks.board import Board
from dpfix.verify.child.ranks.steps import step_observers
from dpfix.verify.child.ranks.torchrun import closing_lines
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.ranks.workers import end_a_hang, share_gpus_with_workers, watch_as_rank
from dpfix.verify.child.recording.one_gpu import leave_models_bare, see_through_wrappers
from dpfix.verify.child.recording.recorder import Recorder
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.survey.surveyor import Surveyor
from dpfix.verify.child.torch_version import supported_torch
from dpfix.verify.child.trial import Trial
from dpfix.verify.child.usage_counter import UsageCounter
from dpfix.verify.child.wrapped_calls import Observer, watch_wrapped_calls
from dpfix.verify.protocol import (
    PROGRESS_FILE,
    QUESTION_FILE,
    REPORT_FILE,
    SCRATCH_FOLDER,
    GpuKind,
    Job,
    Report,
    describe_gpus,
)
from dpfix.verify.scratch.redirect import escapes, join_view, redirect_writes
from dpfix.verify.usage import Usage, count
from dpfix.verify.virtual import loopback

_NOT_ABOUT_GPUS = (ImportError, SyntaxError, OSError, EOFError)


def execute(job: Job, folder: Path) -> None:
    kind = provide_gpus(job.gpu_kind, job.gpus, allow_mixing=job.role == "record-whole")
    if job.rank and kind == "real":
        loopback.install()
    if job.role == "run":
        _run(job, kind, folder)
    else:
        _run_and_report(job, kind, folder)


def _run(job: Job, kind: GpuKind, folder: Path) -> None:
    # The script may replace or close `sys.stderr`.
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    process, usage, failed = os.getpid(), Usage(), True

    def say(text: str) -> None:
        _flush_output()
        print(text, file=terminal)

    is_first = job.rank is None or job.rank.number == 0
    if is_first:
        ranks = f"{count(job.gpus, 'rank')} " if job.rank else ""
        say(f"dpfix: running {ranks}on {describe_gpus(job.gpus, kind)}")
    observers: list[Observer] = [UsageCounter(usage, lambda text: say(f"dpfix: warning: {text}"))]
    board = Board(job.rank.folder if job.rank else str(folder))
    with supported_torch():
        watch_wrapped_calls(observers)
        share_gpus_with_workers(kind, job.gpus, "" if job.rank else str(folder))
        if job.rank:
            observers.append(Watcher(board, job.rank.number, job.gpus))
        else:
            watch_as_rank(board, observers)
            end_a_hang(board, say)

    def end_watch(error: Exception | None = None) -> bool:
        """True if the error only means that this rank waits for one that is gone."""
        watchers = [observer for observer in observers if isinstance(observer, Watcher)]
        for watcher in watchers:
            watcher.end(error)
        return any(watcher.heart.is_stuck for watcher in watchers)

    try:
        Sources({}).run(job)
        failed = False
    except SetupError:
        raise
    except SystemExit as error:
        failed = error.code not in (None, 0)
        raise
    except Exception as error:
        if end_watch(error) and job.rank:
            sys.exit(1)
        failure = describe_failure(error)
        say(failure.traceback.rstrip("\n"))
        if kind == "real" and "device" in failure.message:
            say("dpfix: --gpu-kind virtual-cpu can name the stray tensor")
        sys.exit(1)
    finally:
        if os.getpid() == process:
            end_watch()
            has_ranks = job.rank or board.pulses()
            if usage.calls and not has_ranks:
                say(f"dpfix: {usage.summary()}")
            for line in [] if job.rank or failed else closing_lines(board):
                say(f"dpfix: {line}")
            unused = [] if failed or has_ranks else usage.warnings()
            for warning in gpu_warnings() + unused if is_first else []:
                say(f"dpfix: warning: {warning}")


def _run_and_report(job: Job, kind: GpuKind, folder: Path) -> NoReturn:
    with supported_torch():
        surveyor = Surveyor(job.surveyed) if job.surveyed else None
    sources = Sources(job.patched, surveyor)
    report = Report("passed", gpu_kind=kind, imported=sources.imported)
    process, rank = os.getpid(), job.rank.number if job.rank else 0
    shared = Path(job.rank.folder) if job.rank else folder
    watcher: Watcher | None = None

    def finish(*, stopped: bool = True, error: Exception | None = None) -> NoReturn:
        if watcher:
            watcher.end(error)
            report.logs = [watcher.log]
        if trial.fault and report.status == "passed":
            report.status, report.location = "failed", trial.fault.location
            report.error = f"{trial.fault.message} (the script caught this)"
            report.traceback = trial.fault.traceback
        report.stopped = stopped
        if surveyor:
            report.survey = surveyor.result()
        report.warnings += gpu_warnings() + escapes()
        if os.getpid() == process:
            report.save(folder / REPORT_FILE)
        _flush_output()
        while job.rank and os.getpid() == process:
            time.sleep(1)  # The other ranks may still need its sockets.
        os._exit(0)  # No `except:` or waiting thread in the script can hold this up.

    trial = Trial(report, job.steps, shared / PROGRESS_FILE, stop=finish)
    observers: list[Observer] = [trial, UsageCounter(report.usage, report.warnings.append)]
    # With --model, the calls that the file makes as it is imported do not count.
    watching = observers if job.model is None else []
    with supported_torch():
        if surveyor:
            observers.append(surveyor)
        if job.by_step:
            watcher = Watcher(Board(str(shared)), rank, job.gpus if job.rank else 1, job.workspace)
            observers[:] = step_observers(job, trial, watcher)
        elif job.recipe:
            observers.append(Recorder(job.recipe, trial))
        if job.role == "record-whole":
            see_through_wrappers()
        if job.unwrapped:
            leave_models_bare()
        watch_wrapped_calls(watching, split=bool(job.rank) or not _is_whole(job))
    _seed_everything(rank)
    sys.dont_write_bytecode = True
    sources.intercept_imports()
    if job.workspace:
        replay_answers(Path(job.workspace, "answers"), shared / QUESTION_FILE)
        (shared / SCRATCH_FOLDER).mkdir(exist_ok=True)
        redirect = join_view if job.rank else redirect_writes
        redirect(str(shared / SCRATCH_FOLDER), [job.workspace])
    try:
        if job.model is None:
            sources.run(job)
        else:
            model, inputs = one_model.build(job, sources)
            watching += observers
            one_model.train(job, model, inputs)
    except SetupError as error:
        report.status, report.error = "untested", str(error)
    except SystemExit as error:
        if error.code not in (None, 0):
            report.status, report.error = "failed", f"SystemExit: {error.code}"
    except Exception as error:
        failure = describe_failure(error)
        report.status = "untested" if isinstance(error, _NOT_ABOUT_GPUS) else "failed"
        report.error, report.location = failure.message, failure.location
        report.traceback = failure.traceback
        finish(stopped=False, error=error)
    finish(stopped=False)


def _is_whole(job: Job) -> bool:
    return job.role == "record-whole" or job.by_step


def _flush_output() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # It may be the script's own object.
            stream.flush()  # type: ignore[union-attr]


def _seed_everything(seed: int) -> None:
    """Each rank gets another seed, as under torchrun."""
    random.seed(seed)
    torch.manual_seed(seed)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(seed)
        real_generator, seeds = numpy.random.default_rng, itertools.count(seed << 32)

        def default_rng(seed: Any = None) -> Any:
            return real_generator(next(seeds) if seed is None else seed)

        numpy.random.default_rng = default_rng
