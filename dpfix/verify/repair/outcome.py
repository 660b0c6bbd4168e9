"""What a repair ends with: the fixes that stay, those left out, and what to change by hand."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dpfix.engine.api import Result
from dpfix.engine.findings import Finding, MadeFix
from dpfix.engine.projects.paths import display_path, real_path
from dpfix.transforms import all_rules
from dpfix.verify.patching import OwnFiles
from dpfix.verify.protocol import Report
from dpfix.verify.repair import evidence
from dpfix.verify.repair.attempts import Attempt
from dpfix.verify.repair.limits import LimitError
from dpfix.verify.verdict.compare import Difference
from dpfix.verify.verdict.verdict import Verdict

Reason = Literal["not needed", "unproved", "does harm", "bypasses the wrapper"]
_FINDINGS_SHOWN = 3
_LAST_RESORT = "DPF108"
_CALL_THE_WRAPPER = (
    "Through `.module` this would train on one GPU. Do it within forward, and call the wrapper"
)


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
    advice = _what_to_change(verdict, attempt.session.own, bypassing) if has_failed else []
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


def _what_to_change(verdict: Verdict, own: OwnFiles, bypassing: list[Finding]) -> list[str]:
    """Return advice for a failed verdict. The fixes of `bypassing` would train past the wrapper."""

    def advise(finding: Finding) -> str:
        advice = _CALL_THE_WRAPPER if finding in bypassing else _for_finding(finding)
        return f"{finding.path}:{finding.line}: {advice.rstrip('.')}"

    failure = verdict.after if verdict.after and verdict.after.status == "failed" else None
    wrong = failure or verdict.difference
    location = wrong.location if wrong else ""
    path = location.rpartition(":")[0]
    if path and not own.holds(real_path(Path(path))):
        return [
            f"{location} is outside the project, and dpfix does not edit it. Upgrade that "
            "package, or override that code in a class of your own"
        ]
    errors = [finding for finding in verdict.findings if finding.severity == "error"]
    # A move that did not help points at a symptom. Another finding may have the cause.
    errors = [finding for finding in errors if finding.code != _LAST_RESORT] or errors
    if near := [finding for finding in errors if location in _places(finding)]:
        return [advise(finding) for finding in near[:_FINDINGS_SHOWN]]
    if failure:
        own_advice = _for_failure(failure)
    elif verdict.difference:
        own_advice = _for_difference(verdict, verdict.difference, has_findings=bool(errors))
    else:
        own_advice = "Make the number of steps independent of the split"
    at = f"{location}: " if location else ""
    return [*map(advise, errors[: _FINDINGS_SHOWN - 1]), *[at + own_advice] * bool(own_advice)]


def _for_failure(failure: Report) -> str:
    if named := re.findall(r"dpfix explain (DPF\d+)", failure.traceback):
        rule = all_rules()[named[-1]]
        return f"{rule.summary} `dpfix explain {rule.code}` shows how to mend it"
    if "same device" in failure.error:
        return "Make the stray tensor on the other's device, or register it with its module"
    if " in replica " in failure.traceback:
        return (
            "This runs in a replica, which gets only a part of each tensor's rows. Allow for that"
        )
    return "Start from the error above, and check that the script runs on one GPU"


def _for_difference(verdict: Verdict, difference: Difference, *, has_findings: bool) -> str:
    if verdict.keys and verdict.keys.added and difference.step == 1:
        return (
            "The patch registers layers, so code that walks the model, such as its initialisation, "
            "now reaches them. If that is wanted, write it with `dpfix --fix`, and verify again"
        )
    if has_findings:
        return ""
    if difference.kind in ("printed", "file"):
        return "The training agrees. Compute what is printed or saved here for the whole batch"
    if difference.kind == "state":
        return "A replica's changes are lost. Return the value, and store it outside the wrapper"
    if difference.kind == "update":
        return "Give the optimizer the same parameters and settings for any number of GPUs"
    if "from each GPU" in difference.cause:
        return "Return each sample's loss, or a sum and a count, and reduce outside the wrapper"
    if not difference.layer:
        return (
            "No operation in forward was found to differ. Look for what it leaves for this line "
            "outside its result, as a hook or a global does, and return that instead"
        )
    return (
        "The result depends on which samples share a GPU. Compute it for each sample alone, "
        "or for the whole batch outside the wrapper"
    )


def _places(finding: Finding) -> list[str]:
    return [f"{finding.path}:{finding.line}", *(f"{r.path}:{r.line}" for r in finding.related)]


def _for_finding(finding: Finding) -> str:
    fix = finding.fix and f"The run did not prove this fix: {finding.fix.note}"
    return finding.advice or fix or f"See `dpfix explain {finding.code}`."
