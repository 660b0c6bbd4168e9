"""Random file operations give the same results through the view as on a real copy.

The tests run this file as a script: python FILE TREES SEEDS [SCRATCH [large]].
"""

import io
import os
import random
import shutil
import stat
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "d", "e", "f", "to_d", "to_f", "dangling"]
STEPS = 120


def plant(root):
    for folder in ("d/d/e", "d/e", "e"):
        (root / folder).mkdir(parents=True)
    for file in ("a", "f", "d/a", "d/f", "d/d/a", "d/d/f", "d/d/e/f"):
        (root / file).write_text(f"content of {file}\n")
    (root / "to_d").symlink_to("d/d")
    (root / "to_f").symlink_to(root / "d/f")
    (root / "d/to_f").symlink_to("d/f")
    (root / "dangling").symlink_to("e/b")


def snapshot(root):
    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink, content

    return {path: describe(path) for path in [root, *root.rglob("*")]}


def summary(status):
    return oct(status.st_mode), status.st_size if stat.S_ISREG(status.st_mode) else None


def use(path, mode, text):
    with open(path, mode) as file:
        if mode != "r":
            file.write(text)
        if file.readable():
            file.seek(0)
            return file.name, file.mode, file.read()
        return file.name, file.mode


def use_descriptor(path, flags):
    descriptor = os.open(path, flags, 0o640)
    try:
        if flags & (os.O_WRONLY | os.O_RDWR):
            os.write(descriptor, b"raw")
        return summary(os.stat(path))
    finally:
        os.close(descriptor)


def within(folder, action):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def visit(folder, action):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return os.getcwd(), action(), sorted(os.listdir())
    finally:
        os.chdir(before)


def scan(path):
    with os.scandir(path) as entries:
        listed = sorted(entries, key=lambda entry: entry.name)
    return [(e.path, e.is_symlink(), e.is_dir(), e.is_file()) for e in listed]


def set_time(path):
    os.stat(path)  # Whether utime's error names the path depends on the version of Python.
    os.utime(path, (5, 7))
    return os.stat(path).st_mtime


def everything():
    found = []
    for folder, folders, files, descriptor in os.fwalk("."):
        for name in folders + files:
            path, status = Path(folder, name), os.lstat(name, dir_fd=descriptor)
            content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
            found.append((str(path), summary(status), content))
    return sorted(found)


def play(seed, root):
    rng = random.Random(seed)

    def any_path():
        known = sorted(os.path.join(top, n) for top, ds, fs in os.walk(".") for n in ds + fs)
        path = rng.choice(known) if known and rng.random() < 0.8 else rng.choice(NAMES)
        path += rng.choice([""] * 8 + ["/", "/.", *[f"/{rng.choice(NAMES)}"] * 5])
        if rng.random() < 0.1 and os.path.realpath(path) != root:
            path += f"/../{rng.choice(NAMES)}"
        path = rng.choice([path, path, os.path.join(root, path)])
        return rng.choice([str, str, os.fsencode, Path])(path)

    def step():
        p, q, name, text = any_path(), any_path(), rng.choice(NAMES), str(rng.random())
        mode = rng.choice(["r", "w", "a", "x", "r+", "w+", "a+"])
        flags = rng.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR])
        for flag in (os.O_CREAT, os.O_EXCL, os.O_APPEND, os.O_NOFOLLOW):
            flags |= flag * (rng.random() < 0.3)
        actions = {
            f"open {mode}": lambda: use(p, mode, text),
            "write": lambda: use(p, "w", text),
            f"os.open {flags}": lambda: use_descriptor(p, flags),
            "FileIO": lambda: io.FileIO(p, "a").close(),
            "mkdir": lambda: os.mkdir(p),
            "makedirs": lambda: os.makedirs(p),
            "remove": lambda: os.remove(p),
            "rmdir": lambda: os.rmdir(p),
            "rename": lambda: os.rename(p, q),
            "replace": lambda: os.replace(p, name),
            "link": lambda: os.path.islink(p) or os.link(p, q),
            "symlink": lambda: os.symlink(name, p),
            "readlink": lambda: os.readlink(p),
            "realpath": lambda: os.path.realpath(p),
            "truncate": lambda: os.truncate(p, seed % 3 * 4),
            "chmod": lambda: os.chmod(p, 0o750),
            "fchmod": lambda: within(p, lambda fd: os.fchmod(fd, 0o710)),
            "utime": lambda: set_time(p),
            "stat": lambda: summary(os.stat(p)),
            "lstat": lambda: summary(os.lstat(p)),
            "access": lambda: os.access(p, os.X_OK),
            "listdir": lambda: sorted(os.listdir(p)),
            "scandir": lambda: scan(p),
            "rmtree": lambda: rng.random() < 0.3 and shutil.rmtree(os.fsdecode(p), True),
            "copy": lambda: shutil.copy2(os.fsdecode(p), os.fsdecode(q)),
            "touch": lambda: Path(os.fsdecode(p)).touch(),
            "chdir": lambda: visit(p, lambda: use(name, "a", text)),
            "mkdir at": lambda: within(p, lambda fd: os.mkdir(name, dir_fd=fd)),
            "rename at": lambda: within(p, lambda fd: os.rename(name, q, src_dir_fd=fd)),
        }
        label = rng.choice(list(actions))
        try:
            return label, p, q, name, actions[label]()
        except OSError as error:
            return label, p, q, name, type(error).__name__, str(error)

    os.chdir(root)
    for _ in range(STEPS):
        print(seed, step())
    print(seed, everything())


def run(trees, seeds, *scratch):
    """Plants the trees and plays in them. Returns the log, and whether they are unchanged."""
    for seed in range(seeds):
        plant(trees / str(seed))
    before = snapshot(trees)
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, __file__, trees, str(seeds), *scratch]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    unchanged = snapshot(trees) == before
    shutil.rmtree(trees)
    return done.stdout.splitlines(), unchanged


def check(tmp_path, *options, seeds=25):
    (tmp_path / "scratch").mkdir()
    expected, unchanged = run(tmp_path / "trees", seeds)
    assert not unchanged
    actual, unchanged = run(tmp_path / "trees", seeds, tmp_path / "scratch", *options)
    assert unchanged
    assert len(actual) == len(expected) == seeds * (STEPS + 1)
    for number, line in enumerate(expected):
        assert actual[number] == line


def test_the_view_behaves_as_the_disk_does(tmp_path):
    check(tmp_path)


def test_it_does_so_when_every_file_counts_as_large(tmp_path):
    check(tmp_path, "large")


if __name__ == "__main__":
    if sys.argv[3:]:
        from dpfix.verify.scratch import copies, redirect

        if sys.argv[4:]:
            copies.ALWAYS_CHEAP = copies.BUDGET = 0
        redirect.redirect_writes(sys.argv[3], [])
    for seed in range(int(sys.argv[2])):
        play(seed, os.path.join(sys.argv[1], str(seed)))
