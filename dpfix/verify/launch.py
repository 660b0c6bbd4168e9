"""Runs a job in a child process, and brings back its report."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from dpfix.verify.processes import processes_for, start
from dpfix.verify.progress import Progress
from dpfix.verify.protocol import (
    JOB_FILE,
    LOG_FILE,
    PROGRESS_FILE,
    QUESTION_FILE,
    REPORT_FILE,
    SCRATCH_FOLDER,
    Job,
    Report,
)
from dpfix.verify.scratch.temporary import remove_temporary_files

_POLL_SECONDS = 0.2
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def run_attached(python: str, job: Job) -> int:
    """Runs the job on this terminal, and returns its exit status as a shell would."""
    with TemporaryDirectory(prefix="dpfix-") as folder:
        job.save(Path(folder, JOB_FILE))
        child = start(python, folder)
        # The terminal sends Ctrl-C to the child as well, and the script decides what it means.
        with _on([signal.SIGINT], lambda number: None), _on(_ENDING_SIGNALS, child.send_signal):
            status = child.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """A closed terminal or a `kill` unwinds dpfix, which ends the children and tidies up."""
    with _on(_ENDING_SIGNALS, lambda number: sys.exit(128 + number)):
        yield


class Launcher:
    """Runs jobs out of sight, each with a time limit. Use it in a `with` block."""

    def __init__(self, python: str, timeout: float, progress: Progress) -> None:
        self.timeout = timeout
        self.progress = progress
        self._processes = processes_for(python)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._processes.close()

    def __call__(self, job: Job) -> Report:
        with TemporaryDirectory(dir=job.workspace, ignore_cleanup_errors=True) as name:
            folder = Path(name)
            status = self._run(job, folder)
            if status is None:
                advice = "a longer --timeout" if job.steps else "--steps or a longer --timeout"
                if _text_of(folder / QUESTION_FILE) is not None:
                    return Report("untested", "the script is still waiting for input")
                return Report("untested", f"still running after {self.timeout:g} s; use {advice}")
            log = (folder / LOG_FILE).read_text(errors="replace")
            last_words = log.strip().rpartition("\n")[2]
            if not (folder / REPORT_FILE).exists():
                death = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
                return Report("untested", f"the process ended early ({death}) {last_words}".strip())
            report = Report.load(folder / REPORT_FILE)
            self._processes.learn(report)
            if report.error == "SystemExit: 2" and ": error: " in last_words:
                report.status, report.error = "untested", last_words  # argparse refused ARGS.
            return report

    def _run(self, job: Job, folder: Path) -> int | None:
        job.save(folder / JOB_FILE)
        try:
            self._processes.begin(folder)
            self.progress.begin(job.title)
            return self._wait_for(folder, min(self.timeout, job.seconds))
        finally:
            self._processes.end()
            remove_temporary_files(str(folder / SCRATCH_FOLDER))
            with suppress(OSError):  # The terminal may be gone.
                self.progress.clear()

    def _wait_for(self, folder: Path, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (status := self._processes.wait(_POLL_SECONDS)) is not None:
                return status
            if (prompt := _text_of(folder / QUESTION_FILE)) is not None:
                self.progress.ask(prompt)
            else:
                self.progress.update(_text_of(folder / PROGRESS_FILE) or "")
        return None


def _text_of(path: Path) -> str | None:
    with suppress(FileNotFoundError):
        return os.fsdecode(path.read_bytes())
    return None


@contextmanager
def _on(numbers: list[signal.Signals], action: Callable[[int], object]) -> Iterator[None]:
    # An ignored signal stays ignored, as `nohup` asks.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda got, _: action(got)) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
