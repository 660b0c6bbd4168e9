"""Starts a job. Nothing here imports torch before it is known to be there."""

from __future__ import annotations

import sys
from pathlib import Path

from dpfix.verify.child.errors import SetupError
from dpfix.verify.child.torch_version import supported_torch
from dpfix.verify.child.watchdog import end_with_dpfix
from dpfix.verify.protocol import JOB_FILE, REPORT_FILE, Job, Report


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    job = Job.load(folder / JOB_FILE)
    end_with_dpfix(job, folder)
    try:
        with supported_torch():
            from dpfix.verify.child.execute import execute
            from dpfix.verify.child.ranks.torchrun import start_ranks
        if job.torchrun and job.rank is None:
            folder = start_ranks(job, folder)
            job = Job.load(folder / JOB_FILE)
            end_with_dpfix(job, folder)
        execute(job, folder)
    except SetupError as error:
        if job.role == "run":
            print(f"dpfix: {error}", file=sys.stderr)
            sys.exit(2)
        Report("untested", str(error)).save(folder / REPORT_FILE)
