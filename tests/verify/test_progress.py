import io

import pytest

from dpfix.verify import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    """What a stream holds after an update at each of these times."""

    def run(stream, seconds):
        clock = iter([0, *seconds])
        monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
        line = progress.Progress(stream)
        line.begin("patched")
        for second in seconds:
            line.update(f"call {second}")
        line.clear()
        monkeypatch.undo()
        return stream.getvalue()

    return run


def test_a_terminal_gets_one_line_that_is_erased_at_the_end(shown):
    assert shown(Terminal(), [1, 2]) == "\r\x1b[Kdpfix: run 1, patched: call 2 (2 s)\r\x1b[K"


def test_a_log_gets_a_line_now_and_then(shown):
    assert shown(io.StringIO(), [2, 20, 21]) == "dpfix: run 1, patched: call 20 (20 s)\n"


def test_a_question_is_shown_once():
    stream = Terminal()
    line = progress.Progress(stream)
    line.ask("Continue? ")
    line.ask("Continue? ")
    assert stream.getvalue() == "dpfix: the script is waiting for input: Continue? "
