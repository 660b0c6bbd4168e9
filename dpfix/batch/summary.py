"""`summary.json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from dpfix.batch.outcome import Outcome
from dpfix.report.json import finding_fields, listed

VERSION = 1


def render_summary(outcomes: Sequence[Outcome]) -> str:
    summary = {"version": VERSION, "repositories": [_entry(outcome) for outcome in outcomes]}
    return json.dumps(summary, indent=2) + "\n"


def _entry(outcome: Outcome) -> dict[str, object]:
    return {
        "name": outcome.name,
        "source": outcome.source,
        "status": outcome.status,
        "error": outcome.error,
        "patch": outcome.patch,
        "branch": outcome.branch,
        "files": outcome.files,
        "fixed": [finding_fields(finding) for finding in outcome.fixed],
        **listed("remaining", outcome.remaining),
        "skipped": [asdict(file) for file in outcome.skipped],
    }
