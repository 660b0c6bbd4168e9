import errno
import os

import pytest

from dpfix.source.errors import SourceError
from dpfix.source.parsing import MAX_NESTING
from dpfix.source.rewriting import Rewrite, rewrite_together, write_atomically
from dpfix.source.storage import MAX_CODE_SIZE


def test_fixing_keeps_the_mode(toy):
    path = toy.write("a.py", "drop()\n")
    path.chmod(0o751)
    assert toy.dpfix("--fix").status == 0
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"", 0o751)


def test_fixing_a_link_changes_its_target(toy):
    toy.write("real.py", "x\ndrop()\n")
    (toy.root / "link.py").symlink_to("real.py")
    assert "--- a/real.py" in toy.dpfix("--diff", "link.py").out
    toy.dpfix("--fix", "link.py", "real.py")
    assert (toy.root / "link.py").is_symlink()
    assert toy.read("real.py") == b"x\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may write a file whose mode forbids it")
def test_root_fixes_a_read_only_file_and_keeps_its_mode(toy):
    path = toy.write("a.py", "drop()\n")
    path.chmod(0o444)
    assert toy.dpfix("--fix").status == 0
    assert (toy.read("a.py"), path.stat().st_mode & 0o777) == (b"", 0o444)


def test_a_read_only_file_is_reported_and_the_rest_are_fixed(toy, monkeypatch):
    toy.write("a.py", "drop()\n").chmod(0o444)
    # As for any user but root.
    monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    toy.write("b.py", "drop()\n")
    run = toy.dpfix("--fix")
    assert run.status == 2
    assert "dpfix: a.py: not written: it is read-only\n" in run.err
    assert "DPF902" in run.out
    assert (toy.read("a.py"), toy.read("b.py")) == (b"drop()\n", b"")


def test_a_full_disk_loses_nothing(workbench, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = workbench.write("a.py", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SourceError, match="No space left"):
        write_atomically(path, b"new")
    assert [(file.name, file.read_text()) for file in workbench.root.iterdir()] == [("a.py", "old")]


def test_an_edit_made_meanwhile_is_not_overwritten(workbench):
    path = workbench.write("a.py", "edited")
    problems = rewrite_together([Rewrite(path, b"old", b"new")])
    assert problems == {path: "not written: it changed while dpfix ran"}
    assert path.read_text() == "edited"


BAD_FILES = {
    "syntax error at line 2": lambda path: path.write_text("x = 1\ndef f(:\n"),
    "No such file": lambda path: None,
    "null bytes": lambda path: path.write_bytes(b"\x7fELF\0"),
    "save it as UTF-8": lambda path: path.write_text("x = 1", "utf-16"),
    "not a regular file": os.mkfifo,
    "symbolic links": lambda path: path.symlink_to(path.name),
    "too large (the limit is 10 MB)": lambda path: path.write_text("#" * (MAX_CODE_SIZE + 1)),
    "nested too deeply": lambda path: path.write_text("x = 1" + " + 1" * MAX_NESTING),
    "the limit is 2,000 levels": lambda path: path.write_text("x = a" + ".b" * 200_000),
    "too many nested parentheses": lambda path: path.write_text("(" * 500 + ")" * 500),
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_a_bad_file_gets_one_line_and_the_others_are_done(toy, reason):
    BAD_FILES[reason](toy.root / "bad.py")
    toy.write("good.py", "drop()\n")
    run = toy.dpfix("--fix", "-q", "bad.py", "good.py")
    (line,) = run.err.splitlines()
    assert run.status == 2
    assert line.startswith("dpfix: bad.py: ")
    assert reason in line
    assert toy.read("good.py") == b""


def test_long_sums_and_elif_chains_are_within_the_limit(toy):
    code = "x = 1" + " + 1" * 900 + "\nif x: pass\n" + "elif x: pass\n" * 400
    assert toy.fixed("a.py", code + "drop()\n") == code.encode()
