"""What to change by hand, where no fix gets a run to pass."""

import re
from pathlib import Path

from dpfix.engine.findings import Finding
from dpfix.engine.projects.paths import real_path
from dpfix.transforms import all_rules
from dpfix.verify.patching import OwnFiles
from dpfix.verify.protocol import Report
from dpfix.verify.verdict.compare import Difference
from dpfix.verify.verdict.verdict import Verdict

_FINDINGS_SHOWN = 3
_LAST_RESORT = "DPF108"
_CALL_THE_WRAPPER = (
    "Through `.module` this would train on one GPU. Do it within forward, and call the wrapper"
)


def what_to_change(verdict: Verdict, own: OwnFiles, bypassing: list[Finding]) -> list[str]:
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
