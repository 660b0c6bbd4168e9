"""`dpfix run`: the script on the user's terminal, with warnings about how it uses its GPUs."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from dpfix.verify.child.failures import describe_failure
from dpfix.verify.child.gpu_choice import gpu_warnings
from dpfix.verify.child.ranks.board import Board
from dpfix.verify.child.ranks.helper import follow_helper
from dpfix.verify.child.ranks.watcher import Watcher
from dpfix.verify.child.ranks.workers import (
    end_a_hang,
    on_joining_a_group,
    share_gpus_with_workers,
    watch_as_rank,
)
from dpfix.verify.child.results.shutdown import flush_files
from dpfix.verify.child.results.transcript import flush_output
from dpfix.verify.child.sources import Sources
from dpfix.verify.child.startup import SetupError, supported_torch
from dpfix.verify.child.usage_counter import UsageCounter
from dpfix.verify.child.wrapped_calls import Observer, watch_wrapped_calls
from dpfix.verify.protocol import GpuKind, Job, describe_gpus
from dpfix.verify.rank_faults import closing_lines, drift
from dpfix.verify.usage import Usage
from dpfix.verify.wording import count


def run_attached(job: Job, kind: GpuKind, folder: Path) -> None:
    # The script may replace or close `sys.stderr`.
    terminal = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    process, usage, failed = os.getpid(), Usage(), True

    def say(text: str) -> None:
        flush_output()
        print(text, file=terminal)

    is_first = job.rank is None or job.rank.number == 0
    if is_first and not job.has_restarted:
        ranks = f"{count(job.gpus, 'rank')} " if job.rank else ""
        say(f"dpfix: running {ranks}on {describe_gpus(job.gpus, kind)}")
    observers: list[Observer] = [UsageCounter(usage, lambda text: say(f"dpfix: warning: {text}"))]
    board = Board(job.rank.folder if job.rank else str(folder))
    with supported_torch():
        watch_wrapped_calls(observers)
        share_gpus_with_workers(kind, job.gpus, "" if job.rank else str(folder))
        if job.rank:
            watcher = Watcher(board, job.rank.number, job.gpus)
            observers.append(watcher)
            on_joining_a_group(before=lambda: follow_helper(watcher.log, None))
        else:
            watch_as_rank(board, observers)
            end_a_hang(board, say)

    def end_watch(error: Exception | None = None) -> bool:
        """End the watchers. Return whether the error only means that another rank is gone."""
        watchers = [observer for observer in observers if isinstance(observer, Watcher)]
        for watcher in watchers:
            watcher.end(error)
        return any(watcher.heartbeat.is_stuck for watcher in watchers)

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
            flush_files()  # What dpfix still holds of the script may outlive its files' buffers.
            end_watch()
            has_ranks, logs = job.rank or board.rank_statuses(), [] if job.rank else board.logs()
            if usage.calls and not has_ranks:
                say(f"dpfix: {usage.summary()}")
            for line in closing_lines(logs):
                say(f"dpfix: {line}")
            unused = [] if failed or has_ranks else usage.warnings()
            for warning in gpu_warnings() + unused if is_first else []:
                say(f"dpfix: warning: {warning}")
            if not failed and drift(logs):
                sys.exit(1)
