"""Runs git, and reads commits without touching a working tree."""

import io
import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

# A git hook sets these, and they would point every command at the hook's repository.
_REDIRECTING_VARIABLES = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"}
_REGULAR_MODES = ("100644", "100755")


class GitError(Exception):
    """A failed git command. The message is git's own reason, on one line."""


@dataclass(frozen=True)
class Blob:
    mode: str
    sha: str


class Git:
    def __init__(self, folder: Path, variables: Mapping[str, str] | None = None) -> None:
        self._folder = folder
        self._environment = {
            **{k: v for k, v in os.environ.items() if k not in _REDIRECTING_VARIABLES},
            "GIT_TERMINAL_PROMPT": "0",
            **(variables or {}),
        }

    def run(self, *arguments: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self._output(arguments, stdin)).removesuffix("\n")

    def query(self, *arguments: str) -> str | None:
        """Run git, and return None if it fails, as it does to answer no to some questions."""
        try:
            return self.run(*arguments)
        except GitError:
            return None

    def files(self, commit: str) -> dict[str, Blob]:
        """List the regular files of a commit. A symlink could lead out of the repository."""
        files = {}
        listing = self.run("ls-tree", "-r", "-z", "--full-tree", commit)
        for entry in filter(None, listing.split("\0")):
            header, _, path = entry.partition("\t")
            mode, _, sha = header.split()
            if mode in _REGULAR_MODES and is_inside_repository(path):
                files[path] = Blob(mode, sha)
        return files

    def export(self, commit: str, destination: Path, wanted: Callable[[str], bool]) -> None:
        """Write files as they are stored: no filter, hook or line-end conversion runs."""
        files = {path: blob for path, blob in self.files(commit).items() if wanted(path)}
        request = "".join(f"{blob.sha}\n" for blob in files.values()).encode()
        stream = io.BytesIO(self._output(("cat-file", "--batch"), request))
        for path in files:
            size = stream.readline().split()[-1]
            if not size.isdigit():
                raise GitError(f"the repository lacks the content of {path}")
            (destination / path).parent.mkdir(parents=True, exist_ok=True)
            (destination / path).write_bytes(stream.read(int(size)))
            stream.readline()

    def _output(self, arguments: tuple[str, ...], stdin: bytes) -> bytes:
        try:
            done = subprocess.run(
                ["git", "-C", self._folder, *arguments],
                input=stdin,
                capture_output=True,
                env=self._environment,
                check=False,
            )
        except FileNotFoundError:
            raise GitError("git is not installed") from None
        if done.returncode:
            raise GitError(_reason(done.stderr) or f"git {arguments[0]} failed")
        return done.stdout


def is_inside_repository(path: str) -> bool:
    return not {"", ".", "..", ".git"} & set(path.split("/"))


def _reason(stderr: bytes) -> str:
    lines = stderr.decode(errors="replace").strip().splitlines()
    errors = [line.partition(": ")[2] for line in lines if line.startswith(("fatal: ", "error: "))]
    reason = next(iter(errors or lines), "")
    remedy = next((line.strip() for line in lines if "--add safe.directory" in line), None)
    return f"{reason}; if you trust it, run: {remedy}" if remedy else reason
