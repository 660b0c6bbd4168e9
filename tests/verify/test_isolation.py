"""Whatever a run does, the real files stay as they were, and the run sees its own changes."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from dpfix.verify.isolation import protection as protections
from dpfix.verify.isolation.protection import UnprotectedError, choose_protection
from dpfix.verify.isolation.tree import TREE_FOLDER, changed_files, remove_folder

NOBODY, OTHER_GROUP = 65534, 4321
START = f"""
import ctypes, os, shutil, socket, subprocess, sys, tempfile
from pathlib import Path
from dpfix.verify.isolation import overlay, protection
kind, folder, user = sys.argv[1:]
if user != str(os.getuid()):
    os.setgroups([{OTHER_GROUP}]); os.setgid(int(user)); os.setuid(int(user))
    ctypes.CDLL(None).prctl(4, 1)  # Or /proc/self would stay root's.
try:
    protection.choose_protection(kind, os.getcwd())
except protection.UnprotectedError:
    sys.exit(99)
protection.protect(kind, folder, folder, os.getcwd())
overlay.allow_folder_renames()
def sh(line): subprocess.run(line, shell=True, check=True)
"""


class Project:
    def __init__(self, base, kind, user):
        self.base, self.root, self.kind, self.user = base, base / "project", kind, user
        for name in ("project/best.pt", "project/logs/log.txt", "project/logs/old/a", "outside/b"):
            (base / name).parent.mkdir(parents=True, exist_ok=True)
            (base / name).write_text("real")

    def run(self, code, group=None, first=""):
        """Returns what the run changed, by name. Its own assertions must hold."""
        self.folder = Path(tempfile.mkdtemp(dir=self.base))
        if self.user != os.getuid():
            for path in (self.base, *self.base.rglob("*")):
                os.chown(path, self.user, group or self.user, follow_symlinks=False)
        before, began = self.snapshot(), time.time() + 1
        arguments = [first + START + textwrap.dedent(code), self.kind, self.folder, str(self.user)]
        done = subprocess.run(
            [sys.executable, "-c", *arguments], cwd=self.root, capture_output=True, text=True
        )
        if done.returncode == 99:
            pytest.skip(f"this machine has no {self.kind}")
        assert done.returncode == 0, done.stderr
        assert self.snapshot() == before
        tree = str(self.folder / TREE_FOLDER)
        changed = changed_files(tree, is_copy=self.kind != "overlay", since=began)
        own = {path: now for path, now in changed.items() if path.startswith(str(self.base))}
        return {os.path.relpath(path, self.root): now for path, now in own.items()}

    def snapshot(self):
        paths = [*self.root.rglob("*"), *(self.base / "outside").rglob("*")]
        small = {path for path in paths if path.is_file() and path.stat().st_size < 1000}
        return {path: path.read_bytes() if path in small else path.stat().st_size for path in paths}


@pytest.fixture(params=["overlay", "landlock", "overlay as nobody", "landlock as nobody"])
def project(request):
    kind, _, user = request.param.partition(" as ")
    if user and os.getuid():
        pytest.skip("only root can become another user")
    base = Path(tempfile.mkdtemp(prefix="a,b:")).resolve()  # An overlay's options must escape it.
    yield Project(base, kind, NOBODY if user else os.getuid())
    remove_folder(base)


def test_other_programs_change_only_what_the_run_sees(project):
    changed = project.run("""
        sh("find logs/old -type f -delete && cd logs && gzip log.txt && echo new | tee ../best.pt")
        sh("/bin/rm -rf $PWD/logs/old; cp best.pt copy.pt")
        assert sorted(os.listdir("logs")) == ["log.txt.gz"]
        assert Path("copy.pt").read_text() == "new\\n"
    """)
    assert {name for name, now in changed.items() if now} == {
        "best.pt",
        "copy.pt",
        "logs/log.txt.gz",
    }
    assert {name for name, now in changed.items() if not now} == {"logs/log.txt", "logs/old"}


def test_no_path_leads_native_code_to_a_real_file(project):
    (project.root / "link").symlink_to(project.base / "outside")
    project.run(f"""
        native = ctypes.CDLL(None)
        for path in ("{project.root}/best.pt", "../outside/b", "link/b"):
            native.truncate(path.encode(), 0)
            native.unlink(path.encode())
            subprocess.run(["rm", "-rf", os.path.realpath(os.path.dirname(path)) + "/logs"])
    """)


def test_a_folder_can_be_renamed_or_made_anew(project):
    changed = project.run("""
        os.rename("logs", "archive")
        os.mkdir("logs")
        assert Path("archive/old/a").read_text() == "real" and not os.listdir("logs")
    """)
    assert changed.keys() == {"archive/log.txt", "archive/old/a", "logs/log.txt", "logs/old"}


def test_large_data_is_read_in_place(project):
    with (project.root / "data.bin").open("wb") as file:
        file.write(b"x" * 2**24)
    changed = project.run("assert Path('data.bin').read_bytes()[-1:] == b'x'")
    stored = sum(path.lstat().st_size for path in project.folder.rglob("data.bin"))
    assert (changed, stored < 1000) == ({}, True)


def test_what_another_program_changes_meanwhile_is_not_the_runs(project):
    project.run("pass")
    (project.root / "best.pt").write_text("newer")
    tree, is_copy = str(project.folder / TREE_FOLDER), project.kind != "overlay"
    assert changed_files(tree, is_copy=is_copy, since=0) == {}


def test_shared_memory_sockets_and_devices_work(project):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(project.base / "socket"))
        server.listen()
        project.run(f"""
            socket.socket(socket.AF_UNIX).connect("{project.base}/socket")
            with tempfile.TemporaryFile(dir="/dev/shm") as file, tempfile.TemporaryFile():
                file.write(b"batch")
            Path("/dev/null").write_text("nothing")
        """)


def test_a_project_of_another_group_is_writable(project):
    changed = project.run("sh('echo more >> logs/log.txt; touch logs/old/new')", OTHER_GROUP)
    assert changed.keys() == {"logs/log.txt", "logs/old/new"}


@pytest.mark.skipif(os.getuid() or not shutil.which("unshare"), reason="only root can mount")
def test_a_project_with_a_mount_in_it(project):
    mount = "assert not ctypes.CDLL(None).unshare(0x20000) or sys.exit(99)\n"
    mount += "os.system('mount --make-rprivate / && mount --bind ../outside logs/old')\n"
    changed = project.run(
        "sh('echo new > best.pt; rm logs/old/b; touch logs/new')",
        first="import ctypes, os, sys\n" + mount,
    )
    assert changed.keys() >= {"best.pt", "logs/new"}


def test_without_any_protection_it_refuses_and_names_the_option(monkeypatch, tmp_path):
    monkeypatch.setattr(protections, "_try", lambda kind, project: "Operation not permitted")
    with pytest.raises(UnprotectedError, match=r"overlay: .*landlock: .*--protect-files none"):
        choose_protection("auto", str(tmp_path))
    assert choose_protection("none", str(tmp_path)) == "none"
