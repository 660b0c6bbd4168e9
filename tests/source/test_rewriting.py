"""`--fix` changes a file's content, and nothing else about it."""

import errno
import os
import struct

import pytest

from dpfix.source import rewriting
from dpfix.source.rewriting import Rewrite, rewrite_together

BEFORE, AFTER = b"x\ndrop()\n", b"x\n"
# The owner and user 1234 may read and write.
_ACL_ENTRIES = [(1, 6, -1), (2, 6, 1234), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in _ACL_ENTRIES)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError):
        pytest.skip(f"this file system has no {name}")


def on_disk(workbench):
    return {path.name: path.read_bytes() for path in workbench.root.iterdir()}


@pytest.fixture
def linked(toy):
    path = toy.write("a.py", BEFORE)
    (toy.root / "twin.txt").hardlink_to(path)
    return path


@pytest.fixture
def fail_halfway(linked, monkeypatch):
    """Makes the next writes into the linked file damage it and raise these errors."""
    errors = []
    write_into = rewriting._write_into

    def failing(path, data):
        if path == linked and errors:
            write_into(path, b"half")
            raise errors.pop()
        write_into(path, data)

    monkeypatch.setattr(rewriting, "_write_into", failing)
    return errors.extend


@pytest.mark.parametrize(("name", "value"), [("system.posix_acl_access", ACL), ("user.tag", b"x")])
def test_attributes_are_kept(toy, name, value):
    path = toy.write("a.py", BEFORE)
    set_attribute(path, name, value)
    mode = path.stat().st_mode
    toy.dpfix("--fix")
    assert (path.read_bytes(), os.getxattr(path, name), path.stat().st_mode) == (AFTER, value, mode)


def test_the_folders_default_acl_is_not_gained(toy):
    path = toy.write("a.py", BEFORE)
    set_attribute(toy.root, "system.posix_acl_default", ACL)
    toy.dpfix("--fix")
    assert path.read_bytes() == AFTER
    assert "system.posix_acl_access" not in os.listxattr(path)


def test_a_colleagues_file_stays_the_same_file(toy, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    path = toy.write("a.py", BEFORE)
    inode = path.stat().st_ino
    monkeypatch.setattr(os, "chown", refuse)
    assert toy.dpfix("--fix").status == 0
    assert (on_disk(toy), path.stat().st_ino) == ({"a.py": AFTER}, inode)


def test_hard_links_stay_one_file_even_if_several_are_targets(toy, linked):
    (toy.root / "b.py").hardlink_to(linked)
    assert toy.dpfix("--fix").status == 0
    assert on_disk(toy) == dict.fromkeys(["a.py", "b.py", "twin.txt"], AFTER)
    assert linked.stat().st_nlink == 3


def test_a_full_disk_leaves_a_linked_file_as_it_was(toy, fail_halfway):
    fail_halfway([OSError(errno.ENOSPC, "No space left on device")])
    assert "a.py: not written: No space left" in toy.dpfix("--fix").err
    assert on_disk(toy) == {"a.py": BEFORE, "twin.txt": BEFORE}


def test_ctrl_c_leaves_a_linked_file_as_it_was(toy, linked, fail_halfway):
    fail_halfway([KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        rewrite_together([Rewrite(linked, BEFORE, AFTER)])
    assert on_disk(toy) == {"a.py": BEFORE, "twin.txt": BEFORE}


def test_a_linked_file_that_cannot_be_put_back_has_its_content_beside_it(toy, fail_halfway):
    fail_halfway([OSError(errno.EIO, "Input/output error")] * 2)
    run = toy.dpfix("--fix")
    (kept,) = toy.root.glob(".dpfix-*")
    assert (run.status, kept.read_bytes()) == (2, BEFORE)
    assert kept.name in run.err
