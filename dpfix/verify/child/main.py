"""Starts a job. Nothing here imports torch before it is known to be there."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from dpfix.verify.child.startup import SetupError, frozen_imports, supported_torch
from dpfix.verify.child.watchdog import end_with_dpfix
from dpfix.verify.isolation.protection import protect
from dpfix.verify.protocol import JOB_FILE, REPORT_FILE, Job, Report


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    job = Job.load(folder / JOB_FILE)
    try:
        protect_files(job, folder)
        end_with_dpfix(job, folder)
        with frozen_imports(), supported_torch():
            from dpfix.verify.child.execute import execute
            from dpfix.verify.child.ranks.torchrun import start_ranks
        if job.torchrun and job.rank is None:
            folder = start_ranks(job, folder)
            job = Job.load(folder / JOB_FILE)
            protect_files(job, folder)
            end_with_dpfix(job, folder)
        execute(job, folder)
    except SetupError as error:
        if job.role == "run":
            print(f"dpfix: {error}", file=sys.stderr)
            sys.exit(2)
        Report("untested", str(error)).save(folder / REPORT_FILE)


def protect_files(job: Job, folder: Path) -> None:
    """Enter a scratch tree. Ranks share their parent's, unless the job separates their files."""
    if job.has_restarted or job.role == "read-files":
        return
    if job.workspace and bool(job.rank) == job.separate_files:
        project = job.project or os.getcwd()
        try:
            protect(job.protection, str(folder), job.workspace, project, job.args)
        except OSError as error:
            raise SetupError(f"cannot protect your files from the script: {error}") from None
