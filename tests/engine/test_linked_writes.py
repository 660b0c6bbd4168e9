"""`--fix` writes all the files of a fix, or none."""

import errno
import os
from pathlib import Path

import pytest

from dpfix.engine.api import check, write_fixes
from tests.toy_rules import SPANNING

BEFORE = {"a.py": b'share("b.py", "c.py")', "b.py": b"old", "c.py": b"old", "z.py": b"x\ndrop()\n"}
ONLY_Z_FIXED = BEFORE | {"z.py": b"x\n"}


@pytest.fixture
def project(workbench, use_rules):
    use_rules(SPANNING)
    for name, content in BEFORE.items():
        workbench.write(name, content)
    return workbench


@pytest.fixture
def before_replacing(monkeypatch):
    """Runs an action whenever a file of that name is about to be replaced."""
    actions = {}
    replace = Path.replace

    def hooked(draft, path):
        actions.get(path.name, lambda: None)()
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", hooked)
    return actions.__setitem__


def on_disk(project):
    return {path.name: path.read_bytes() for path in project.root.iterdir()}


def fail():
    raise OSError(errno.EIO, "Input/output error")


def test_a_fix_leaves_no_other_file_behind_and_keeps_modes(project):
    (project.root / "b.py").chmod(0o751)
    assert project.dpfix("--fix").status == 0
    assert on_disk(project).keys() == BEFORE.keys()
    assert (project.read("b.py"), (project.root / "b.py").stat().st_mode & 0o777) == (b"new", 0o751)


def test_a_read_only_file_holds_back_those_linked_to_it(project, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, _: path.name != "c.py")
    run = project.dpfix("--fix")
    assert (run.status, on_disk(project)) == (2, ONLY_Z_FIXED)
    assert "dpfix: c.py: not written: it is read-only\n" in run.err
    assert "dpfix: a.py: not written: a fix links it with c.py, which was not written\n" in run.err
    assert "Fixed 1; 1 left." in run.err


def test_a_file_that_changed_since_the_check_holds_back_the_others(project):
    result = check(["."], cwd=project.root)
    project.write("c.py", "edited")
    written = write_fixes(result)
    assert on_disk(project) == ONLY_Z_FIXED | {"c.py": b"edited"}
    assert [finding.code for finding in written.remaining] == ["DPF921"]
    assert [file.path for file in written.skipped] == ["a.py", "b.py", "c.py"]


def test_a_finding_whose_own_file_needs_no_edit_remains_too(project):
    project.write("a.py", 'watch("b.py")')
    result = check(["a.py", "b.py"], cwd=project.root)
    (project.root / "b.py").unlink()
    written = write_fixes(result)
    assert (written.fixed, len(written.remaining)) == ([], 1)


def test_a_file_that_changes_between_two_writes_is_kept(project, before_replacing):
    before_replacing("b.py", lambda: project.write("c.py", "edited"))
    assert project.dpfix("--fix").status == 2
    assert on_disk(project) == ONLY_Z_FIXED | {"c.py": b"edited"}


def test_files_are_put_back_when_a_later_one_fails(project, before_replacing):
    before_replacing("c.py", fail)
    assert project.dpfix("--fix").status == 2
    assert on_disk(project) == ONLY_Z_FIXED


def test_files_are_put_back_on_ctrl_c(project, before_replacing):
    def interrupt():
        raise KeyboardInterrupt

    before_replacing("c.py", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_fixes(check(["."], cwd=project.root))
    assert on_disk(project) == BEFORE


@pytest.mark.parametrize("is_edited", [True, False])
def test_a_file_that_cannot_be_put_back_loses_nothing(project, before_replacing, is_edited):
    def spoil_b_and_fail():
        if is_edited:
            project.write("b.py", "edited")
        else:
            before_replacing("b.py", fail)
        fail()

    before_replacing("c.py", spoil_b_and_fail)
    run = project.dpfix("--fix")
    (kept,) = project.root.glob(".dpfix-*")
    b = b"edited" if is_edited else b"new"
    assert on_disk(project) == ONLY_Z_FIXED | {"b.py": b, kept.name: b"old"}
    assert "dpfix: b.py: holds part of a fix" in run.err
    assert kept.name in run.err
