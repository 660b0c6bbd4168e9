"""Starts a job. Nothing here imports torch before it is known to be there."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from pathlib import Path

from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.watchdog import when_orphaned
from dpfix.verify.protocol import JOB_FILE, REPORT_FILE, Job, Report

_OLDEST_TORCH = "2.4"


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    job = Job.load(folder / JOB_FILE)
    when_orphaned(lambda: _abandon(job, folder))
    try:
        _require_torch()
        from dpfix.verify.child.execute import execute

        execute(job, folder)
    except SetupError as error:
        if job.role == "run":
            print(f"dpfix: {error}", file=sys.stderr)
            sys.exit(2)
        Report("untested", str(error)).save(folder / REPORT_FILE)


def _abandon(job: Job, folder: Path) -> None:
    shutil.rmtree(job.workspace or folder, ignore_errors=True)
    if job.role == "run":
        os.kill(os.getpid(), signal.SIGTERM)
    elif os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    else:
        os._exit(1)


def _require_torch() -> None:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise SetupError(
            f"{sys.executable} cannot import torch ({error}); "
            "install it, or name another Python with --python"
        ) from None
    if torch.__version__ < _OLDEST_TORCH:  # torch compares versions as versions.
        raise SetupError(f"torch {_OLDEST_TORCH} or newer is needed, not {torch.__version__}")
