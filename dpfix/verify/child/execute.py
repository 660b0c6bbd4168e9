"""Carries out one job."""

from __future__ import annotations

import os
from pathlib import Path

from dpfix.verify.child.attached import run_attached
from dpfix.verify.child.gpu_choice import provide_gpus
from dpfix.verify.child.ranks.helper import allow_restart
from dpfix.verify.child.reporting import run_and_report
from dpfix.verify.child.results.reading import read_file
from dpfix.verify.protocol import REPORT_FILE, Job, Report
from dpfix.verify.results import Results
from dpfix.verify.virtual.distributed import loopback


def execute(job: Job, folder: Path) -> None:
    if job.role == "read-files":
        files = {name: read_file(path) for name, path in job.files.items()}
        Report("passed", results=Results(files=files)).save(folder / REPORT_FILE)
        os._exit(0)
    kind = provide_gpus(job.gpu_kind, job.gpus, allow_mixing=job.role == "record-whole")
    if job.rank and kind == "real":
        loopback.install()
    if job.rank:
        allow_restart(job, folder)
    if job.role == "run":
        run_attached(job, kind, folder)
    else:
        run_and_report(job, kind, folder)
