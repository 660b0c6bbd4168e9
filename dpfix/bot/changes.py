"""A file that a pull request changes, as GitHub lists it."""

import io
from dataclasses import dataclass
from functools import cached_property

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchSet


@dataclass(frozen=True)
class ChangedFile:
    filename: str
    status: str
    changes: int = 0
    patch: str | None = None
    """Left out when the change is large or binary, and when only the name changes."""
    previous_filename: str | None = None

    @cached_property
    def hunks(self) -> list[Hunk]:
        """The hunks of the patch, or none if it cannot be read."""
        if not self.patch:
            return []
        # GitHub sends hunks with no file header and no final newline.
        text = "--- a\n+++ b\n" + self.patch.removesuffix("\n") + "\n"
        try:
            return list(PatchSet(text)[0])
        except UnidiffParseError:
            return []

    @cached_property
    def added_lines(self) -> frozenset[int]:
        lines = (line for hunk in self.hunks for line in hunk)
        return frozenset(n for line in lines if line.is_added and (n := line.target_line_no))

    @property
    def old_path(self) -> str | None:
        """Where the file was before the change. None for a new file."""
        if self.status in ("added", "copied"):
            return None
        return self.previous_filename or self.filename

    @property
    def has_full_patch(self) -> bool:
        """Whether `hunks` hold the whole change to the text, so that lines can be traced back."""
        return bool(self.hunks) or (self.status == "renamed" and not self.changes)

    def shows(self, first: int, last: int) -> bool:
        """Tell whether one hunk holds these lines of the new file, as a review comment requires."""
        return any(
            hunk.target_start <= first <= last < hunk.target_start + hunk.target_length
            for hunk in self.hunks
        )

    def old_line(self, line: int) -> int:
        """Return the number that a line had before the change, if the change did not add it."""
        old = line - sum(added < line for added in self.added_lines)
        for hunk in self.hunks:
            for removed in hunk:
                if removed.is_removed and (removed.source_line_no or 0) <= old:
                    old += 1
        return old

    def describes(self, content: bytes) -> bool:
        """Tell whether the lines that the patch shows are at their places in `content`."""
        lines = [line.rstrip(b"\r") for line in content.split(b"\n")]
        return all(
            lines[hunk.target_start - 1 :][: hunk.target_length]
            == [line.value.rstrip("\r\n").encode() for line in hunk.target_lines()]
            for hunk in self.hunks
        )

    def revert(self, content: bytes) -> bytes:
        """Return the file before the change. This needs none of the history that CI leaves out."""
        numbered = enumerate(io.BytesIO(content), start=1)
        lines = [line for number, line in numbered if number not in self.added_lines]
        for hunk in self.hunks:
            for line in hunk:
                if line.is_removed and line.source_line_no:
                    lines.insert(line.source_line_no - 1, line.value.encode())
        return b"".join(lines)
