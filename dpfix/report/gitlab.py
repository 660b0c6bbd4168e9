"""GitLab's Code Quality report."""

import hashlib
import json
import os
from collections.abc import Sequence

from dpfix.engine.findings import Finding, Skipped

_SEVERITIES = {"error": "major", "portability": "minor", "warning": "info", "note": "info"}


def render(findings: Sequence[Finding], skipped: Sequence[Skipped]) -> str:
    issues = [*map(_finding_issue, findings), *map(_skipped_issue, skipped)]
    return json.dumps(issues, indent=2) + "\n"


def _finding_issue(finding: Finding) -> dict[str, object]:
    return {
        "check_name": finding.code,
        "description": ": ".join(
            filter(None, [finding.code, finding.in_cell, finding.full_message])
        ),
        # A finding's own is the same in equal files of two sub-projects, and GitLab shows only one.
        "fingerprint": _digest(f"{finding.path}\0{finding.fingerprint}"),
        "severity": _SEVERITIES[finding.severity],
        "location": {
            "path": finding.path,
            "lines": {"begin": finding.line, "end": finding.end_line},
        },
    }


def _skipped_issue(skipped: Skipped) -> dict[str, object]:
    """Report a skipped file as an issue. The format has no other way to say it is not clean."""
    return {
        "check_name": "not-analysed",
        "description": f"dpfix did not analyse this file: {skipped.reason}",
        "fingerprint": _digest(skipped.path),
        "severity": "major",
        "location": {"path": skipped.path, "lines": {"begin": 1}},
    }


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
