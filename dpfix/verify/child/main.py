"""Checks that torch is there, before anything that needs it is imported."""

from __future__ import annotations

import sys
from pathlib import Path

from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.torch_version import supported_torch
from dpfix.verify.protocol import Job, Report


def main(job_path: str) -> None:
    job = Job.load(Path(job_path))
    try:
        with supported_torch():
            from dpfix.verify.child.execute import execute
        execute(job)
    except SetupError as error:
        if job.role == "run":
            print(f"dpfix: {error}", file=sys.stderr)
            sys.exit(2)
        Report("untested", str(error)).save(Path(job.report_path))
