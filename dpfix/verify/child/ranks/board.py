"""The folder in which ranks post their status, logs and reports for their parent process."""

from __future__ import annotations

import os
import pickle
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dpfix.verify.protocol import REPORT_FILE, Report, rank_folder
from dpfix.verify.rank_logs import RankLog

HEARTBEAT_SECONDS = 0.25


@dataclass(frozen=True)
class RankStatus:
    process: int
    ranks: int
    waits: str = ""
    """Where the rank waits for the others, as in "at train.py:7, in barrier"."""
    stuck: bool = False
    """It has done so for too long, or for a rank that is gone."""
    ended: bool = False


class Board:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def post(self, rank: int, message: RankStatus | RankLog) -> None:
        name = f"{type(message).__name__}-{rank}"
        with suppress(FileNotFoundError):  # The run is over, and its folder gone.
            (self.folder / f"new-{name}").write_bytes(pickle.dumps(message, protocol=4))
            os.replace(self.folder / f"new-{name}", self.folder / name)

    def rank_statuses(self) -> list[RankStatus]:
        """Return each rank's status, or nothing until every rank has posted one."""
        first = self._read("RankStatus", 1)
        return self._read("RankStatus", first[0].ranks) if first else []

    def logs(self) -> list[RankLog]:
        """Return each rank's latest log. A rank that has not ended gets a moment to post it."""
        if not all(state.ended for state in self.rank_statuses()):
            time.sleep(2 * HEARTBEAT_SECONDS)
        return self._read("RankLog", len(self.rank_statuses()))

    def hang(self) -> str:
        """Say where each rank is if none can go on, or else return ""."""
        posted = self.rank_statuses()
        if not any(p.stuck for p in posted) or not all(p.stuck or p.ended for p in posted):
            return ""
        places = (
            f"rank {rank} waits {state.waits}" if state.stuck else f"rank {rank} has ended"
            for rank, state in enumerate(posted)
        )
        return f"the ranks hang: {'; '.join(places)}"

    def _read(self, kind: str, ranks: int) -> list[Any]:
        try:
            return [pickle.loads((self.folder / f"{kind}-{r}").read_bytes()) for r in range(ranks)]
        except FileNotFoundError:
            return []


def gather_reports(
    board: Board, ranks: int | None = None, statuses: dict[int, int] | None = None
) -> Report | None:
    """Return the first failure, or rank 0's report with all ranks' in it. None while they run.

    `statuses` are the exit statuses of the processes that have exited.
    """
    hang, posted = board.hang(), board.rank_statuses()
    files = [rank_folder(board.folder, rank) / REPORT_FILE for rank in range(ranks or len(posted))]
    reports = {rank: Report.load(file) for rank, file in enumerate(files) if file.exists()}
    imported = sorted({path for report in reports.values() for path in report.imported})
    stuck = {rank for rank, state in enumerate(board.rank_statuses()) if state.stuck}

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
    ended = {rank for rank, state in enumerate(posted) if state.ended}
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
