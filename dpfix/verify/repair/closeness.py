"""Whether a change to the patch brings the run closer to the original's on one GPU."""

from typing import Literal

from dpfix.verify.protocol import Report
from dpfix.verify.repair.attempts import Attempt
from dpfix.verify.verdict.verdict import Verdict

Standing = Literal["better", "same", "worse"]
"""What cannot be ranked counts as worse."""


def standing(changed: Attempt, current: Attempt) -> Standing:
    if changed.patched == current.patched:
        return "same"
    if current.runs:
        return _by_numbers(changed.verdict, current.verdict) if changed.runs else "worse"
    return "better" if changed.runs else _by_reach(changed.surveyed, current.surveyed)


def _by_numbers(new: Verdict, old: Verdict) -> Standing:
    if new.status != old.status:
        return "better" if new.status == "passed" else "worse"
    first, old_first = (v.comparison.first if v.comparison else None for v in (new, old))
    if old_first and (first.step > old_first.step if first else new.results):
        return "better"
    # A second wrap, or a layer that is not registered, changes no number and is still a fault.
    is_alike = new.keys == old.keys and set(new.warnings) <= set(old.warnings)
    return "same" if is_alike and _outcome(new) == _outcome(old) else "worse"


def _outcome(verdict: Verdict) -> object:
    differences = verdict.comparison.differences.values() if verdict.comparison else ()
    # The reason starts with what was run, which is the patched or the unchanged code.
    reason = verdict.reason.partition(" code ")[2] or verdict.reason
    return reason, [(found.kind, found.step, found.text) for found in differences]


def _by_reach(new: Report, old: Report) -> Standing:
    """Of two runs that fail, the better gets further, or else has fewer mismatches."""
    if new.survey.unreached & old.survey.reached or new.usage.calls < old.usage.calls:
        return "worse"
    if new.survey.reached & old.survey.unreached or new.usage.calls > old.usage.calls:
        return "better"
    mismatches, old_mismatches = len(new.survey.mismatches), len(old.survey.mismatches)
    if new.error != old.error or mismatches > old_mismatches:
        return "worse"
    return "better" if mismatches < old_mismatches else "same"
