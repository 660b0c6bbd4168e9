"""Carries out one job."""

from __future__ import annotations

import os
import random
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from dpfix.verify.child import one_model
from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.gpus import provide_gpus
from dpfix.verify.child.recorder import Recorder
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.steady import undo_optimizer_steps
from dpfix.verify.child.wrapped_calls import watch_wrapped_calls
from dpfix.verify.protocol import GpuKind, Job, Report, describe_gpus

_NOT_ABOUT_GPUS = (ImportError, SyntaxError, OSError)


def execute(job: Job) -> None:
    kind = provide_gpus(job.gpu_kind, job.gpus, allow_mixing=job.role == "record-whole")
    if job.role == "run":
        _run(job, kind)
    else:
        _run_and_report(job, kind)


def _run(job: Job, kind: GpuKind) -> None:
    print(f"dpfix: running on {describe_gpus(job.gpus, kind)}", file=sys.stderr, flush=True)
    watch_wrapped_calls()
    try:
        Sources({}).run_script(job.script, job.args)
    except Exception as error:
        failure = describe_failure(error)
        sys.stdout.flush()
        sys.stderr.write(failure.traceback)
        if kind == "real" and "device" in failure.message:
            print("dpfix: --gpu-kind virtual-cpu can name the stray tensor", file=sys.stderr)
        sys.exit(1)


def _run_and_report(job: Job, kind: GpuKind) -> NoReturn:
    sources = Sources(job.patched)
    report = Report("passed", gpu_kind=kind, imported=sources.imported)

    def finish() -> NoReturn:
        if recorder.fault and report.status == "passed":
            report.status, report.location = "failed", recorder.fault.location
            report.error = f"{recorder.fault.message} (the script caught this)"
            report.traceback = recorder.fault.traceback
        report.save(Path(job.report_path))
        sys.stdout.flush()
        os._exit(0)  # No `except:` or waiting thread in the script can hold this up.

    recorder = Recorder(job, report, stop=finish)
    watch_wrapped_calls(recorder.observe, split=job.role != "record-whole")
    if job.role != "trial":
        undo_optimizer_steps()
    _seed_everything()
    sys.dont_write_bytecode = True
    sources.intercept_imports()
    try:
        if job.model is None:
            sources.run_script(job.script, job.args)
        else:
            recorder.enabled = False
            model, inputs = one_model.build(job, sources)
            recorder.enabled = True
            one_model.train_one_step(model, inputs)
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
    finish()


def _seed_everything() -> None:
    random.seed(0)
    torch.manual_seed(0)
    with suppress(ImportError):
        import numpy

        numpy.random.seed(0)
