"""SARIF 2.1.0, with the properties that GitHub's code scanning requires."""

import json
import os
from collections.abc import Sequence
from urllib.parse import quote

from dpfix import __version__
from dpfix.engine.findings import Finding, ProposedFix, Related, Skipped, TextEdit
from dpfix.transforms import all_rules
from dpfix.transforms.rule import Rule

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LEVELS = {"error": "error", "portability": "warning"}
_MAX_DESCRIPTION = 1024

_Json = dict[str, object]


def render(findings: Sequence[Finding], skipped: Sequence[Skipped]) -> str:
    rules = [_rule(rule) for rule in all_rules().values()]
    run = {
        "tool": {"driver": {"name": "dpfix", "version": __version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": not skipped,
                "toolExecutionNotifications": [_notification(file) for file in skipped],
            }
        ],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding) for finding in findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> _Json:
    explanation = f"{rule.why}\n\n{rule.fix_safety}"
    before, after = rule.before.strip(), rule.after.strip()
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": rule.summary[:_MAX_DESCRIPTION]},
        "fullDescription": {"text": rule.why[:_MAX_DESCRIPTION]},
        "help": {
            "text": explanation,
            "markdown": (
                f"{explanation}\n\nBefore:\n\n```python\n{before}\n```"
                f"\n\nAfter:\n\n```python\n{after}\n```"
            ),
        },
        "defaultConfiguration": {"level": _LEVELS[rule.severity]},
    }


def _result(finding: Finding) -> _Json:
    result: _Json = {
        "ruleId": finding.code,
        "level": _LEVELS[finding.severity],
        "message": _message(finding.full_message),
        "locations": [_location(finding.path, region=_region(finding))],
        "relatedLocations": [_related(*pair) for pair in enumerate(finding.related, start=1)],
        "partialFingerprints": {"dpfix/v1": finding.fingerprint},
    }
    # SARIF cannot mark a fix as unsafe, and editors apply its fixes without asking.
    if finding.fix and finding.fix.safety == "safe":
        result["fixes"] = [_fix(finding.path, finding.fix)]
    return result


def _related(number: int, related: Related) -> _Json:
    location = _location(related.path, region={"startLine": related.line})
    return {"id": number, "message": _message(related.message), **location}


def _fix(path: str, fix: ProposedFix) -> _Json:
    replacements = [
        {"deletedRegion": _region(edit), "insertedContent": {"text": edit.content}}
        for edit in fix.edits
    ]
    return {
        "description": _message(fix.note),
        "artifactChanges": [{"artifactLocation": _artifact(path), "replacements": replacements}],
    }


def _notification(skipped: Skipped) -> _Json:
    return {
        "level": "error",
        "message": _message(skipped.reason),
        "locations": [_location(skipped.path)],
    }


def _message(text: str) -> _Json:
    """Brackets are escaped, or `layers[0](x)` would be read as a link."""
    return {"text": text.replace("[", r"\[").replace("]", r"\]") if "](" in text else text}


def _location(path: str, **details: _Json) -> _Json:
    return {"physicalLocation": {"artifactLocation": _artifact(path), **details}}


def _artifact(path: str) -> _Json:
    return {"uri": quote(os.fsencode(path))}


def _region(span: Finding | TextEdit) -> _Json:
    return {
        "startLine": span.line,
        "startColumn": span.column,
        "endLine": span.end_line,
        "endColumn": span.end_column,
    }
