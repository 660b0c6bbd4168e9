"""What a repair ends with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dpfix.engine.api import Result
from dpfix.engine.findings import Finding, MadeFix
from dpfix.engine.projects.paths import display_path, real_path
from dpfix.verify.repair import evidence
from dpfix.verify.repair.advice import what_to_change
from dpfix.verify.repair.attempts import Attempt
from dpfix.verify.repair.limits import LimitError
from dpfix.verify.verdict.verdict import Verdict

Reason = Literal["not needed", "unproved", "does harm", "bypasses the wrapper"]


@dataclass(frozen=True)
class KeptFix:
    finding: Finding
    path: str
    line: int
    """The line of its edit nearest to the finding, in the patched file."""
    others: tuple[tuple[str, int], ...]
    """Where its other edits start."""
    coverage: evidence.Coverage


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    result: Result
    kept: list[KeptFix]
    left_out: list[tuple[Finding, Reason]]
    advice: list[str]
    runs: int


def outcome_of(attempt: Attempt, verdict: Verdict, reasons: dict[str, Reason]) -> Outcome:
    remaining = attempt.result.remaining_and_notes
    withheld = attempt.guidance.withheld
    left_out = [
        (f, reasons[f.fingerprint]) for f in remaining if f.fingerprint in withheld & {*reasons}
    ]
    verdict.findings = [f for f in remaining if (f, "not needed") not in left_out]
    distinct = {(fix.finding.code, fix.ranges): fix for fix in attempt.fixes}.values()
    kept = sorted((_kept(attempt, fix) for fix in distinct), key=lambda k: (k.path, k.line))
    bypassing = [finding for finding, reason in left_out if reason == "bypasses the wrapper"]
    has_failed = verdict.status == "failed"
    advice = what_to_change(verdict, attempt.session.own, bypassing) if has_failed else []
    return Outcome(verdict, attempt.result, kept, left_out, advice, attempt.session.launch.runs)


def _kept(attempt: Attempt, fix: MadeFix) -> KeptFix:
    finding, cwd = fix.finding, real_path(Path())
    lines = [
        (display_path(Path(path), cwd), at) for path, at in evidence.edited_lines(attempt, fix)
    ]
    places = lines or [(finding.path, finding.line)]
    path, line = min(places, key=lambda at: (at[0] != finding.path, abs(at[1] - finding.line)))
    others = tuple(at for at in places if at != (path, line) and (at[0], at[1] - 1) not in places)
    try:
        return KeptFix(finding, path, line, others, evidence.coverage(attempt, fix))
    except LimitError:
        return KeptFix(finding, path, line, others, "not executed")
