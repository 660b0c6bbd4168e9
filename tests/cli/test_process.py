"""dpfix as a program of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import dpfix
from dpfix.transforms import all_rules

PACKAGE = Path(dpfix.__file__).parent


def python(*arguments, cwd=PACKAGE.parent, **environment):
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent), **environment}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_version():
    assert python("-m", "dpfix", "--version").stdout == f"dpfix {dpfix.__version__}\n"


def test_the_entry_point_starts_the_program():
    run = python("-c", "from dpfix.cli import main; main()", "--version")
    assert (run.returncode, run.stdout) == (0, f"dpfix {dpfix.__version__}\n")


@pytest.mark.parametrize("command", ["explain", "run", "verify", "batch", "bot"])
def test_each_command_is_listed_and_has_help(workbench, command):
    assert f"dpfix {command} " in workbench.dpfix("--help").out
    run = workbench.dpfix(command, "--help")
    assert run.status == 0
    assert command in run.out


def test_checking_a_clean_file_imports_nothing_heavy(workbench):
    workbench.write("a.py", "import torch\nx = torch.zeros(1)\n")
    run = python("-X", "importtime", "-m", "dpfix", "--diff", "a.py", cwd=workbench.root)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "dpfix.engine.api" in imported) == (0, True)
    assert not imported & {"httpx", "libcst", "rich", "torch"}


def test_a_terminal_that_cannot_show_a_name_gets_no_traceback(workbench):
    workbench.write("网.py", "def f(:")
    run = python("-m", "dpfix", cwd=workbench.root, PYTHONIOENCODING="ascii")
    assert run.returncode == 2
    assert run.stderr.startswith("dpfix: \\u7f51.py: syntax error")


def test_a_closed_pipe_gets_no_traceback(workbench):
    reader, writer = os.pipe()
    os.close(reader)
    workbench.write("a.py", all_rules()["DPF101"].before)
    command = [sys.executable, "-m", "dpfix", workbench.root]
    run = subprocess.run(command, cwd=PACKAGE.parent, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (1, b"")


def test_the_source_never_imports_difflib():
    users = [path for path in PACKAGE.rglob("*.py") if "difflib" in path.read_text("utf-8")]
    assert users == []


def test_the_public_api(workbench):
    workbench.write("a.py", "x = 1")
    result = dpfix.check(["a.py"], dpfix.Settings(unsafe_fixes=True), cwd=workbench.root)
    assert (result.findings, result.patch, result.skipped) == ([], b"", ())
    assert dpfix.__all__ == ["Settings", "check"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_one_line_and_exit_2():
    command = [sys.executable, "-m", "dpfix", "--diff", "corpus/fix/card.py"]
    with open("/dev/full", "w") as full:
        run = subprocess.run(command, cwd=PACKAGE.parent, stdout=full, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (2, b"dpfix: [Errno 28] No space left on device\n")


def test_a_dead_link_is_named_as_it_was_typed(workbench):
    (workbench.root / "dead.py").symlink_to("nowhere")
    assert "dead.py: cannot be read" in workbench.dpfix("dead.py").err


def test_json_beside_a_patch_stays_valid_when_a_file_is_skipped(workbench):
    run = workbench.dpfix("--diff", "--output-format", "json", "gone.py")
    assert [file["path"] for file in json.loads(run.err)["skipped"]] == ["gone.py"]
