"""Makes one report of those of all ranks."""

from __future__ import annotations

import signal
from dataclasses import replace

from dpfix.verify.child.ranks.board import Board
from dpfix.verify.protocol import REPORT_FILE, Report, rank_folder


def gather_reports(
    board: Board, ranks: int | None = None, statuses: dict[int, int] | None = None
) -> Report | None:
    """Rank 0's, with those of all ranks in it, or the first failure. None while they run.

    `statuses` are those of the processes that have exited.
    """
    hang, pulses = board.hang(), board.pulses()
    files = [rank_folder(board.folder, rank) / REPORT_FILE for rank in range(ranks or len(pulses))]
    reports = {rank: Report.load(file) for rank, file in enumerate(files) if file.exists()}
    imported = sorted({path for report in reports.values() for path in report.imported})
    stuck = {rank for rank, pulse in enumerate(board.pulses()) if pulse.stuck}

    def failure(report: Report) -> Report:
        return replace(report, imported=imported, logs=board.logs())

    for rank, report in reports.items():
        if report.status != "passed" and rank not in stuck:
            return failure(
                replace(report, error=report.error + f" (rank {rank})" * (len(files) > 1))
            )
    for rank, status in (statuses or {}).items():
        if rank not in reports:
            aborted = status == -signal.SIGABRT  # gloo does so when collectives do not match.
            error = f"rank {rank} ended early, with {describe_death(status)}"
            return failure(Report("failed" if aborted else "untested", error))
    ended = {rank for rank, pulse in enumerate(pulses) if pulse.ended}
    if hang and ended <= reports.keys():  # Not sooner, as a rank that has ended may have failed.
        return failure(Report("failed", hang))
    everyone = list(reports.values())
    if not files or len(reports) < len(files) or any(r.status != "passed" for r in everyone):
        return None
    warnings = list(dict.fromkeys(text for report in everyone for text in report.warnings))
    logs = [report.logs[0] for report in everyone]
    return replace(reports[0], imported=imported, warnings=warnings, ranks=everyone, logs=logs)


def describe_death(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"exit status {status}"
