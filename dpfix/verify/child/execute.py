"""Carries out one job, and follows the workers that the script starts."""

from __future__ import annotations

import _thread
import multiprocessing.util
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from torch.nn.modules.module import register_module_parameter_registration_hook

from dpfix.verify.child import one_model
from dpfix.verify.child.answers import replay_answers
from dpfix.verify.child.attached import run_attached
from dpfix.verify.child.gpu_choice import provide_gpus
from dpfix.verify.child.inspection.inspector import Inspector
from dpfix.verify.child.observed_run import ObservedRun
from dpfix.verify.child.ranks.helper import allow_restart
from dpfix.verify.child.ranks.workers import on_joining_a_group, prepare_spawned_workers
from dpfix.verify.child.results import shutdown
from dpfix.verify.child.results.reading import read_file
from dpfix.verify.child.scratch import adapt_to_scratch_tree
from dpfix.verify.child.seeds import hash_seed, seed_everything
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.startup import supported_torch
from dpfix.verify.protocol import (
    JOB_FILE,
    QUESTION_FILE,
    REPORT_FILE,
    GpuKind,
    Job,
    Rank,
    Report,
    rank_folder,
)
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
        _run_and_report(job, kind, folder)


def _run_and_report(job: Job, kind: GpuKind, folder: Path) -> NoReturn:
    with supported_torch():
        sources = Sources(job.patched, Inspector(job.inspected) if job.inspected else None)
        job = adapt_to_scratch_tree(job)
        run = ObservedRun(job, kind, folder, sources)
        _follow_workers(job, kind, folder)
    seed_everything(job.rank.number if job.rank else 0)
    sys.dont_write_bytecode = True
    sources.intercept_imports()
    if job.workspace:
        replay_answers(Path(job.workspace, "answers"), run.shared_folder / QUESTION_FILE)
    if job.by_step and not job.rank:
        _thread.start_new_thread(run.end_with_spawned_ranks, ())
    shutdown.forget_exit_handlers()
    try:
        if job.model is None:
            sources.run(job)
        else:
            model, inputs = one_model.build(job, sources)
            run.begin_watching()
            one_model.train(job, model, inputs)
    except (Exception, SystemExit) as error:
        run.note(error)
    if run.report.status == "passed":
        shutdown.run_exit_handlers()
    run.end(stopped=False)


def _follow_workers(job: Job, kind: GpuKind, folder: Path) -> None:
    process = os.getpid()

    def seed_of(worker: int) -> str | None:
        return hash_seed(job, worker) if job.by_step and not job.rank else None

    def refuse_a_fork() -> None:
        if os.getpid() != process:
            _refuse_to_be_a_rank(job, folder)

    prepare_spawned_workers(join, (str(folder), kind), seed_of)
    if job.by_step:
        on_joining_a_group(before=refuse_a_fork)


def join(worker: int, folder_name: str, kind: GpuKind, may_be_a_rank: bool = True) -> None:
    """Set up a process that the script has spawned, before it loads any of the user's code."""
    folder = Path(folder_name)
    job = adapt_to_scratch_tree(Job.load(folder / JOB_FILE))
    sources = Sources(job.patched)
    sources.intercept_imports()
    sources.intercept_main()
    prepare_spawned_workers(join, (folder_name, kind, False))
    if not job.by_step:
        return
    provide_gpus(kind, job.gpus, allow_mixing=job.role == "record-whole")
    if not may_be_a_rank:
        return
    if job.rank:
        on_joining_a_group(before=lambda: _refuse_to_be_a_rank(job, folder))
        return
    if kind == "real":
        loopback.install()
    seed_everything(worker)

    def become_a_rank(rank: int, ranks: int) -> None:
        own = rank_folder(folder, rank)
        if own.exists():  # It is one already.
            return
        own.mkdir()
        ranked = replace(job, rank=Rank(rank, folder_name), gpus=ranks)
        run = ObservedRun(ranked, kind, own, sources)

        def end() -> None:
            if error := sys.exc_info()[1]:
                run.note(error)
            run.save_report()

        multiprocessing.util.Finalize(None, end, exitpriority=0)

    def become_the_only_rank(*registered: object) -> None:
        if not multiprocessing.current_process().daemon:  # A loader's worker is one.
            become_a_rank(0, 1)

    on_joining_a_group(after=become_a_rank)
    if job.gpus == 1:  # A lone worker need not join a group. It shows itself by making a weight.
        register_module_parameter_registration_hook(become_the_only_rank)


def _refuse_to_be_a_rank(job: Job, folder: Path) -> None:
    """End the run as untested, from an unobserved worker that is about to join a group."""
    reason = "the script forks its ranks, and verify follows only spawned ones"
    report = Report("untested", reason, starts_ranks=True)
    report.save(Path(job.rank.folder if job.rank else folder, REPORT_FILE))
    threading.Event().wait()
