"""How `verify --repair` steers a check: what runs saw, and which fixes to leave out."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from dpfix import transforms
from dpfix.engine.fix_loop import by_hand
from dpfix.observations import Observations
from dpfix.source.files import SourceFile
from dpfix.transforms.diagnostic import Diagnostic, FileEdits

_MIGRATION = "DPF701"
"""It may edit protected code: it only wraps it, and its verdict checks that work is divided."""


@dataclass(frozen=True)
class Guidance:
    observations: Observations = Observations()  # noqa: RUF009 (it is frozen)
    withheld: frozenset[str] = frozenset()
    """The fingerprints of findings whose fixes are not made."""
    portability: bool = False
    """Whether to fix what works under DataParallel, but is tied to the current GPU."""

    def wants(self, fingerprint: str, diagnostic: Diagnostic) -> bool:
        is_an_error = transforms.all_rules()[diagnostic.code].severity == "error"
        return (is_an_error or self.portability) and fingerprint not in self.withheld


def protect_checks(diagnostic: Diagnostic, source: SourceFile) -> Diagnostic:
    """Turn a fix into advice if it edits an assertion or `device_ids`.

    A run proves nothing about a fix that changes what it checks, or the GPUs that it uses.
    """
    fix = diagnostic.fix
    if fix is None or diagnostic.code == _MIGRATION:
        return diagnostic
    for file in (FileEdits(source, fix.edits), *fix.elsewhere):
        for node, what in _protected(file.source):
            start, end = file.source.span(node)
            # What is inserted at its end, such as `.item()`, becomes a part of it.
            added = (e for e in file.edits if not e.text.startswith(("\n", ",", ")")))
            if any(start < e.end and e.start < end for e in file.edits) or any(
                edit.start == end for edit in added
            ):
                return by_hand(diagnostic, fix, f"--repair never changes {what}")
    return diagnostic


def _protected(source: SourceFile) -> Iterator[tuple[ast.stmt | ast.keyword, str]]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Assert):
            yield node, "an assertion"
        elif isinstance(node, ast.keyword) and node.arg == "device_ids":
            yield node, "`device_ids`"
