"""Carries out one job."""

from __future__ import annotations

import itertools
import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from dpfix.verify.child import one_model
from dpfix.verify.child.answers import replay_answers
from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.gpus import gpu_warnings, provide_gpus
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
from dpfix.verify.scratch.redirect import escapes, redirect_writes
from dpfix.verify.usage import Usage

_NOT_ABOUT_GPUS = (ImportError, SyntaxError, OSError, EOFError)


def execute(job: Job, folder: Path) -> None:
    kind = provide_gpus(job.gpu_kind, job.gpus, allow_mixing=job.role == "record-whole")
    if job.role == "run":
        _run(job, kind)
    else:
        _run_and_report(job, kind, folder)


def _run(job: Job, kind: GpuKind) -> None:
    # The script may replace or close `sys.stderr`.
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    process, usage, failed = os.getpid(), Usage(), True

    def say(text: str) -> None:
        _flush_output()
        print(text, file=terminal)

    say(f"dpfix: running on {describe_gpus(job.gpus, kind)}")
    with supported_torch():
        watch_wrapped_calls(
            [UsageCounter(usage, lambda warning: say(f"dpfix: warning: {warning}"))]
        )
    try:
        Sources({}).run(job)
        failed = False
    except SetupError:
        raise
    except SystemExit as error:
        failed = error.code not in (None, 0)
        raise
    except Exception as error:
        failure = describe_failure(error)
        say(failure.traceback.rstrip("\n"))
        if kind == "real" and "device" in failure.message:
            say("dpfix: --gpu-kind virtual-cpu can name the stray tensor")
        sys.exit(1)
    finally:
        if os.getpid() == process:
            if usage.calls:
                say(f"dpfix: {usage.summary()}")
            for warning in gpu_warnings() + ([] if failed else usage.warnings()):
                say(f"dpfix: warning: {warning}")


def _run_and_report(job: Job, kind: GpuKind, folder: Path) -> NoReturn:
    with supported_torch():
        surveyor = Surveyor(job.surveyed) if job.surveyed else None
    sources = Sources(job.patched, surveyor)
    report = Report("passed", gpu_kind=kind, imported=sources.imported)
    process = os.getpid()

    def finish(*, stopped: bool = True) -> NoReturn:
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
        os._exit(0)  # No `except:` or waiting thread in the script can hold this up.

    trial = Trial(report, job.steps, folder / PROGRESS_FILE, stop=finish)
    observers: list[Observer] = [trial, UsageCounter(report.usage, report.warnings.append)]
    # With --model, the calls that the file makes as it is imported do not count.
    watching = observers if job.model is None else []
    with supported_torch():
        if surveyor:
            observers.append(surveyor)
        if job.recipe:
            observers.append(Recorder(job.recipe, trial))
        if job.role == "record-whole":
            see_through_wrappers()
        if job.unwrapped:
            leave_models_bare()
        watch_wrapped_calls(watching, split=job.role != "record-whole")
    _seed_everything()
    sys.dont_write_bytecode = True
    sources.intercept_imports()
    if job.workspace:
        replay_answers(Path(job.workspace, "answers"), folder / QUESTION_FILE)
        (folder / SCRATCH_FOLDER).mkdir()
        redirect_writes(str(folder / SCRATCH_FOLDER), untouched=[job.workspace])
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
    finish(stopped=False)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # It may be the script's own object.
            stream.flush()  # type: ignore[union-attr]


def _seed_everything() -> None:
    random.seed(0)
    torch.manual_seed(0)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(0)
        real_generator, seeds = numpy.random.default_rng, itertools.count()

        def default_rng(seed: Any = None) -> Any:
            return real_generator(next(seeds) if seed is None else seed)

        numpy.random.default_rng = default_rng
