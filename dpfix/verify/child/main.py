"""Checks that torch is there, before anything that needs it is imported."""

from __future__ import annotations

import sys
from pathlib import Path

from dpfix.verify.child.errors import SetupError
from dpfix.verify.protocol import Job, Report

_OLDEST_TORCH = "2.4"


def main(job_path: str) -> None:
    job = Job.load(Path(job_path))
    try:
        _require_torch()
        from dpfix.verify.child.execute import execute

        execute(job)
    except SetupError as error:
        if job.role == "run":
            print(f"dpfix: {error}", file=sys.stderr)
            sys.exit(2)
        Report("untested", str(error)).save(Path(job.report_path))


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
