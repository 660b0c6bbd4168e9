"""The project's code at a pull request's head and before it, whatever CI has checked out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dpfix.bot.changes import ChangedFile
from dpfix.bot.errors import BotError, Refused
from dpfix.bot.pull import PullRequest
from dpfix.engine.projects.discovery import SUFFIXES
from dpfix.engine.projects.git import Git, is_inside_repository
from dpfix.engine.projects.paths import real_path
from dpfix.engine.projects.snapshot import copy_commit, copy_folder, empty_snapshot, is_input


class Trees:
    def __init__(self, pull: PullRequest, folder: Path) -> None:
        self._pull = pull
        self._git = Git(folder)
        self._checkout = real_path(Path(self._git.query("rev-parse", "--show-toplevel") or folder))
        self._changes = [
            change
            for change in pull.changes.values()
            if is_inside_repository(change.filename)
            and is_inside_repository(change.old_path or change.filename)
        ]

    @contextmanager
    def head(self) -> Iterator[Path]:
        """Yield a temporary copy of the code at the head."""
        sha = self._pull.details.head.sha
        kind = re.fullmatch("[0-9a-f]+", sha) and self._git.query("cat-file", "-t", sha)
        with empty_snapshot() as tree:
            if kind == "commit":
                copy_commit(self._git, sha, tree)
            else:
                # The default checkout is a shallow test merge, whose line numbers can differ.
                copy_folder(self._checkout, tree)
                self._overlay_head(tree)
            yield tree

    @contextmanager
    def base(self, head: Path) -> Iterator[Path]:
        """Yield a copy of the head with its changes to code undone, but with its settings."""
        with empty_snapshot() as tree:
            copy_folder(head, tree)
            for change in self._changes:
                if change.filename.endswith(SUFFIXES):
                    (tree / change.filename).unlink(missing_ok=True)
            for change in self._changes:
                if change.old_path and change.old_path.endswith(SUFFIXES):
                    # Without its old text the file counts as new, so nothing in it is hidden.
                    with suppress(Refused, OSError):
                        _write(tree / change.old_path, self._old_content(change, head))
            yield tree

    def _overlay_head(self, tree: Path) -> None:
        for change in self._changes:
            if change.status in ("removed", "renamed") and change.old_path:
                (tree / change.old_path).unlink(missing_ok=True)
        for change in self._changes:
            if change.status != "removed" and is_input(change.filename):
                _write(tree / change.filename, self._new_content(change))

    def _new_content(self, change: ChangedFile) -> bytes:
        path = self._checkout / change.filename
        local = path.read_bytes() if path.is_file() and real_path(path) == path else None
        if local is not None and change.hunks and change.describes(local):
            return local
        try:
            return self._pull.download(self._pull.details.head.sha, change.filename)
        except Refused as error:
            if local is not None and not change.hunks:
                return local  # With no patch it gets no inline comment, so lines may be off.
            raise BotError(
                f"the checkout is not the head of the pull request, and {error}"
            ) from None

    def _old_content(self, change: ChangedFile, head: Path) -> bytes:
        if change.has_full_patch:
            removed = change.status == "removed"
            return change.revert(b"" if removed else (head / change.filename).read_bytes())
        return self._pull.download(self._pull.merge_base, change.old_path or change.filename)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
