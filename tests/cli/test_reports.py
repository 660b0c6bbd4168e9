import json

import pytest

from dpfix.report.style import Style


def test_full(toy):
    toy.write("a.py", "if x:\n\t'网'; manual(\n\t\t1)\nrisky()\n")
    assert toy.dpfix().out == (
        "a.py:2:7: DPF912 message of DPF912\n"
        " 2 |     '网'; manual(\n"
        "   |           ^^^^^^^\n"
        " 3 |         1)\n"
        "   |         ^^\n"
        "   = a.py:2: called here\n"
        "   = help: Do it by hand.\n"
        "\n"
        "a.py:4:1: DPF911 (portability) message of DPF911\n"
        " 4 | risky()\n"
        "   | ^^^^^^^\n"
        "   = unsafe fix: note of DPF911\n"
        "\n"
    )


def test_long_code_is_cut_and_escapes_do_not_reach_the_terminal(toy):
    toy.write("a.py", f"'{'x' * 5000}\x1b[2J'; manual(" + "\n1," * 500 + ")")
    out = toy.dpfix().out
    assert len(out) < 400
    assert "manual(" in out
    assert "\x1b" not in out


def test_concise(toy):
    toy.write("a.py", "pin(1)\nmanual()\n")
    assert toy.dpfix("--output-format", "concise").out == (
        "a.py:1:1: DPF901 [*] message of DPF901\n"
        "a.py:2:1: DPF912 message of DPF912. Do it by hand.\n"
    )


def test_json(toy):
    toy.write("a.py", "risky()\nmanual()\n")
    report = json.loads(toy.dpfix("--output-format", "json", "a.py", "b.py").out)
    edit = {"line": 1, "column": 1, "end_line": 1, "end_column": 6, "content": "careful"}
    assert report == {
        "version": 1,
        "findings": [
            {
                "code": "DPF911",
                "severity": "portability",
                "message": "message of DPF911",
                "path": "a.py",
                "line": 1,
                "column": 1,
                "end_line": 1,
                "end_column": 8,
                "related": [],
                "fix": {"safety": "unsafe", "note": "note of DPF911", "edits": [edit]},
            },
            {
                "code": "DPF912",
                "severity": "error",
                "message": "message of DPF912. Do it by hand.",
                "path": "a.py",
                "line": 2,
                "column": 1,
                "end_line": 2,
                "end_column": 9,
                "related": [{"path": "a.py", "line": 2, "message": "called here"}],
                "fix": None,
            },
        ],
        "skipped": [{"path": "b.py", "reason": "cannot be read: No such file or directory"}],
    }


def test_statistics(toy):
    toy.write("a.py", "pin(1)\nmanual()\nmanual()\n")
    rows = [line.split() for line in toy.dpfix("--statistics").out.splitlines()]
    assert rows == [
        ["2", "DPF912", "manual", "0", "fixable"],
        ["1", "DPF901", "pinned", "1", "fixable"],
    ]


@pytest.mark.parametrize("arguments", [[], ["--diff"]])
def test_a_terminal_gets_colour(toy, monkeypatch, arguments):
    toy.write("a.py", "pin(1)\n")
    assert "\x1b[" not in toy.dpfix(*arguments).out
    monkeypatch.setattr(Style, "of", lambda stream: Style(coloured=True))
    assert "31m" in toy.dpfix(*arguments).out


def test_no_color_is_respected(monkeypatch):
    class Terminal:
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert Style.of(Terminal()).coloured
    monkeypatch.setenv("NO_COLOR", "1")
    assert not Style.of(Terminal()).coloured
