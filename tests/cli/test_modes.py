import json

import pytest

from tests.toy_rules import IMPORT
from tests.workbench import notebook


@pytest.mark.parametrize(
    ("code", "listing", "diff", "fix"),
    [("x = 1", 0, 0, 0), ("pin(1)", 1, 1, 0), ("risky()", 1, 1, 1), ("def f(:", 2, 2, 2)],
)
def test_exit_status(toy, code, listing, diff, fix):
    toy.write("a.py", code)
    assert (toy.dpfix().status, toy.dpfix("--diff").status) == (listing, diff)
    assert toy.dpfix("--exit-zero").status == (2 if listing == 2 else 0)
    assert toy.read("a.py") == code.encode()
    assert toy.dpfix("--fix").status == fix


def test_under_diff_standard_output_is_only_the_patch(toy):
    toy.write("a.py", "drop()\nmanual()\n")
    toy.write("bad.py", "def f(:")
    run = toy.dpfix("--diff")
    assert run.out == "--- a/a.py\n+++ b/a.py\n@@ -1,2 +1,1 @@\n-drop()\n manual()\n"
    assert "a.py:1:1: DPF902 fix: note of DPF902" in run.err
    assert "a.py:2:1: DPF912 message of DPF912" in run.err
    assert "The patch fixes 1 and leaves 1." in run.err


def test_fix_tells_what_it_did_and_what_is_left(toy):
    toy.write("a.py", "drop()\nrisky()\n")
    run = toy.dpfix("--fix", "--output-format", "concise")
    assert run.out == "a.py:1:1: DPF911 (portability) message of DPF911\n"
    assert "note of DPF902" in run.err
    assert "Fixed 1; 1 left. 1 can be fixed only with --unsafe-fixes." in run.err


def test_quiet_prints_findings_only(toy):
    toy.write("a.py", "drop()\nmanual()\n")
    run = toy.dpfix("-q", "--fix")
    assert ("DPF912" in run.out, run.err) == (True, "")


def test_an_empty_folder_is_not_called_clean(toy):
    run = toy.dpfix()
    assert (run.status, run.err) == (0, "No Python files or notebooks to check.\n")


def test_standard_input(toy):
    toy.write("pkg/a.py", "manual()")
    assert toy.paths("-", stdin=b"pin(1)") == ["-"]
    assert toy.codes("--stdin-filename", "pkg/a.py", stdin=b"pin(1)") == ["DPF901"]
    assert toy.codes("-", "--stdin-filename", "b.ipynb", stdin=notebook("pin(1)")) == ["DPF901"]
    assert "+++ b/b.py" in toy.dpfix("--diff", "--stdin-filename", "b.py", stdin=b"pin(1)").out


@pytest.mark.parametrize(
    ("arguments", "code", "output", "status"),
    [
        ([], "pin(1)", f"{IMPORT}moved(1)", 0),
        ([], "manual()", "manual()", 1),
        ([], "def f(:", "def f(:", 2),
        (["--exclude", "a.py", "--force-exclude"], "pin(1)", "pin(1)", 0),
        (["--baseline", "missing.json"], "pin(1)", "pin(1)", 2),
        (["--select", "DPF777"], "pin(1)", "pin(1)", 2),
    ],
)
def test_fixing_standard_input_always_prints_the_code(toy, arguments, code, output, status):
    toy.write("a.py", "on disk")
    run = toy.dpfix("--fix", "--stdin-filename", "a.py", *arguments, stdin=code.encode())
    assert (run.out, run.status, toy.read("a.py")) == (output, status, b"on disk")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--diff", "--fix"],
        ["--fix", "-", "a.py"],
        ["--fix", ""],
        ["--fix", "--statistics", "--output-format", "json"],
        ["--fix", "--output-format", "xml"],
        ["--fix", "-j", "0"],
        ["--fix", "--no-such-flag"],
    ],
)
def test_usage_errors(toy, arguments):
    toy.write("a.py", "drop()")
    run = toy.dpfix(*arguments)
    assert (run.status, run.out, toy.read("a.py")) == (2, "", b"drop()")
    assert run.err


@pytest.mark.parametrize("name", ["gitlab", "sarif"])
def test_formats_for_other_tools_are_reachable(toy, name):
    toy.write("a.py", "manual()")
    assert "message of DPF912" in json.dumps(json.loads(toy.dpfix("--output-format", name).out))
