import os
import signal
from contextlib import suppress

import pytest

import dpfix
from dpfix.report import progress


@pytest.fixture
def on_terminal(monkeypatch):
    """Runs work under a progress line, and returns what reached the terminal."""
    monkeypatch.setenv("TERM", "xterm")

    def run(work, patience):
        monkeypatch.setattr(progress, "PATIENCE", patience)
        screen, terminal = os.openpty()
        shown = b""
        with open(terminal, "w") as stream, progress.progress_line(stream) as update:
            work(update)
        with open(screen, "rb", buffering=0) as output, suppress(OSError):
            while chunk := output.read(1000):
                shown += chunk
        return shown.decode()

    return run


def test_a_long_check_shows_its_count_and_erases_it(on_terminal):
    shown = on_terminal(lambda update: update(2, 1500), patience=0)
    assert "dpfix: checked 2 of 1,500" in shown
    assert shown.endswith("\r\x1b[K")


def test_a_short_check_shows_nothing(on_terminal):
    assert on_terminal(lambda update: update(1, 1), patience=3600) == ""
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_the_timer_draws_while_no_file_ends(on_terminal):
    shown = on_terminal(lambda update: signal.raise_signal(signal.SIGALRM), patience=3600)
    assert "dpfix: finding files" in shown


def test_a_file_or_pipe_gets_no_progress(tmp_path):
    with open(tmp_path / "log", "w") as stream, progress.progress_line(stream) as update:
        assert update is None


@pytest.mark.parametrize("jobs", [1, 2])
def test_each_file_is_counted(workbench, jobs):
    workbench.write("a.py")
    workbench.write("b.py")
    counts = []
    dpfix.check(".", cwd=workbench.root, jobs=jobs, progress=lambda *count: counts.append(count))
    assert counts == [(0, 2), (1, 2), (2, 2)]
