"""Runs a job in a child process, and brings back its report."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Self

from dpfix.verify.collecting import collect_results
from dpfix.verify.isolation.tree import remove_folder
from dpfix.verify.processes import Processes, start
from dpfix.verify.progress import Progress
from dpfix.verify.protocol import (
    JOB_FILE,
    LOG_FILE,
    PROGRESS_FILE,
    QUESTION_FILE,
    REPORT_FILE,
    Job,
    Report,
)
from dpfix.verify.results import transcript_name

_POLL_SECONDS = 0.2
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def run_attached(python: str, job: Job) -> int:
    """Run the job on this terminal, and return its exit status as a shell would."""
    with TemporaryDirectory(prefix="dpfix-") as folder:
        job.save(Path(folder, JOB_FILE))
        child = start(python, folder)
        # The terminal sends Ctrl-C to the child as well, and the script decides what it means.
        with _on([signal.SIGINT], lambda number: None), _on(_ENDING_SIGNALS, child.send_signal):
            status = child.wait()
    return status if status >= 0 else 128 - status


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Turn SIGHUP and SIGTERM into an exit, so that dpfix ends its children and tidies up."""
    with _on(_ENDING_SIGNALS, lambda number: sys.exit(128 + number)):
        yield


@contextmanager
def scratch_folder(within: str = "") -> Iterator[str]:
    folder = os.path.realpath(mkdtemp(prefix="" if within else "dpfix-", dir=within or None))
    try:
        yield folder
    finally:
        remove_folder(folder)


class Launcher:
    """Runs jobs with their output hidden, each with a time limit. Use it in a `with` block."""

    def __init__(self, processes: Processes, timeout: float, progress: Progress) -> None:
        self.timeout = timeout
        self.progress = progress
        self._processes = processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._processes.close()

    def __call__(self, job: Job) -> Report:
        with scratch_folder(job.workspace) as name:
            folder, began = Path(name), time.time()
            report = self._report(job, folder)
            if job.workspace and job.role != "read-files":
                written = collect_results(job, folder, report, began)
                if job.recipe and written:
                    self._read_files(job, written, report)
            return report

    def _read_files(self, job: Job, written: dict[str, str], report: Report) -> None:
        reading = Job("", role="read-files", files=written, workspace=job.workspace)
        read = self(replace(reading, title="reading the files that it wrote"))
        report.results.files = read.results.files
        if read.status != "passed":
            report.status, report.error = "untested", f"its files cannot be read: {read.error}"

    def _report(self, job: Job, folder: Path) -> Report:
        status = self._run(job, folder)
        if status is None:
            advice = "a longer --timeout" if job.steps else "--steps or a longer --timeout"
            if _text_of(folder / QUESTION_FILE) is not None:
                return Report("untested", "the script is still waiting for input")
            return Report("untested", f"still running after {self.timeout:g} s; use {advice}")
        log = _text_of(folder / transcript_name("stderr", 0)) or _text_of(folder / LOG_FILE) or ""
        last_words = log.strip().rpartition("\n")[2]
        if not (folder / REPORT_FILE).exists():
            death = f"killed by signal {-status}" if status < 0 else f"exit status {status}"
            return Report("untested", f"the process ended early ({death}) {last_words}".strip())
        report = Report.load(folder / REPORT_FILE)
        self._processes.learn(report)
        if "SystemExit: 2" in report.error and ": error: " in last_words:
            report.status, report.error = "untested", last_words  # argparse refused ARGS.
        return report

    def _run(self, job: Job, folder: Path) -> int | None:
        job.save(folder / JOB_FILE)
        try:
            self._processes.begin(folder, job.workspace)
            self.progress.begin(job.title)
            return self._wait_for(folder, min(self.timeout, job.seconds))
        finally:
            self._processes.end()
            with suppress(OSError):  # The terminal may be gone.
                self.progress.clear()

    def _wait_for(self, folder: Path, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if (status := self._processes.wait(_POLL_SECONDS)) is not None:
                return status
            if (folder / REPORT_FILE).exists():  # A worker may have ended the run.
                return 0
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
