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
        "description": f"{finding.code}: {finding.full_message}",
        "fingerprint": finding.fingerprint,
        "severity": _SEVERITIES[finding.severity],
        "location": {
            "path": finding.path,
            "lines": {"begin": finding.line, "end": finding.end_line},
        },
    }


def _skipped_issue(skipped: Skipped) -> dict[str, object]:
    """The format has no other place for a file that was not read, which must not look clean."""
    return {
        "check_name": "not-analysed",
        "description": f"dpfix did not analyse this file: {skipped.reason}",
        "fingerprint": hashlib.sha256(os.fsencode(skipped.path)).hexdigest(),
        "severity": "major",
        "location": {"path": skipped.path, "lines": {"begin": 1}},
    }
