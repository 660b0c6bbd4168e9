"""What a check returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Self

from dpfix.engine.findings import Finding, MadeFix, Skipped
from dpfix.source.rewriting import Rewrite
from dpfix.transforms.diagnostic import NewFile


@dataclass(frozen=True)
class FileResult:
    """One file that was analysed."""

    path: str
    """Relative to the working folder, with forward slashes."""
    absolute_path: Path
    findings: tuple[Finding, ...] = ()
    """What is wrong with the file as it is stored."""
    fixed: tuple[Finding, ...] = ()
    """Those of `findings` that the patch repairs."""
    remaining: tuple[Finding, ...] = ()
    """What is wrong after the patch, at its place in the patched file."""
    original: bytes = b""
    patched: bytes = b""
    """`original` and `patched` are kept only for a file with findings, or a linked one."""
    patch: bytes = b""
    """A unified diff from `original` to `patched`, in the file's own encoding. May be empty."""
    linked: tuple[Path, ...] = ()
    """The files, this one among them, whose patches hold only together. Empty if it has none."""
    needs: frozenset[Path] = frozenset()
    """The other files that its fixes change, or would change if they might."""
    is_wrapped: bool | None = None
    """Whether a wrapper is near its models, or is assumed. None if it has no model."""
    is_to_migrate: bool = False
    """Whether it was checked under the `to` setting."""
    made: tuple[MadeFix, ...] = ()
    """The fixes of every pass. Kept only for a check with guidance."""
    created: tuple[NewFile, ...] = ()
    """The files that its patch needs, and adds."""
    is_new: bool = False

    @property
    def rewrite(self) -> Rewrite:
        return Rewrite(self.absolute_path, None if self.is_new else self.original, self.patched)

    @property
    def unfixed(self) -> tuple[Finding, ...]:
        """Those of `findings` that the patch leaves."""
        fixed = {finding.fingerprint for finding in self.fixed}
        return tuple(finding for finding in self.findings if finding.fingerprint not in fixed)


@dataclass(frozen=True)
class Result:
    """The outcome of a check. Every target is in `files` or in `skipped`, sorted by path."""

    files: tuple[FileResult, ...]
    skipped: tuple[Skipped, ...]

    @classmethod
    def of(cls, files: Iterable[FileResult], skipped: Iterable[Skipped]) -> Self:
        by_path = attrgetter("path")
        return cls(tuple(sorted(files, key=by_path)), tuple(sorted(skipped, key=by_path)))

    @property
    def findings(self) -> list[Finding]:
        """All but the notes, since scripts take any finding for a failure."""
        return [finding for finding in self.findings_and_notes if not finding.is_note]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings_and_notes if finding.is_note]

    @property
    def findings_and_notes(self) -> list[Finding]:
        return [finding for file in self.files for finding in file.findings]

    @property
    def fixed(self) -> list[Finding]:
        return [finding for file in self.files for finding in file.fixed]

    @property
    def unfixed(self) -> list[Finding]:
        return [finding for file in self.files for finding in file.unfixed]

    @property
    def remaining(self) -> list[Finding]:
        return [finding for finding in self.remaining_and_notes if not finding.is_note]

    @property
    def remaining_and_notes(self) -> list[Finding]:
        return [finding for file in self.files for finding in file.remaining]

    @property
    def groups(self) -> list[list[FileResult]]:
        """The files, with linked ones together. Each group's patch is applied whole or not."""
        groups: dict[tuple[Path, ...], list[FileResult]] = {}
        for file in self.files:
            groups.setdefault(file.linked or (file.absolute_path,), []).append(file)
        return list(groups.values())

    @property
    def patch(self) -> bytes:
        """The patch for all files. It applies in the working folder."""
        return b"".join(file.patch for file in self.files)
