"""The record that each rule's file defines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dpfix.transforms.diagnostic import Diagnostic, Severity
from dpfix.transforms.target import Target


@dataclass(frozen=True)
class Rule:
    """A rule's code, documentation and check. `before` and `after` are run as tests."""

    code: str
    name: str
    summary: str
    why: str
    fix_safety: str
    check: Callable[[Target], Iterable[Diagnostic]]
    before: str = ""
    after: str = ""
    severity: Severity = "error"
