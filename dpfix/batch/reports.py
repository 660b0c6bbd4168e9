"""`summary.json`, and `report.html`: one page with no script and nothing to fetch."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.resources import files
from textwrap import dedent
from urllib.parse import quote

import jinja2

from dpfix import __version__, transforms
from dpfix.batch.outcome import Diff, Outcome, Status
from dpfix.report.json import finding_fields, listed

VERSION = 1

_STATUSES: dict[Status, str] = {
    "clean": "Clean",
    "patched": "Fixed by the patch",
    "manual": "Needs a person",
    "incomplete": "Partly read",
    "failed": "Failed",
}
_LINE_KINDS = {"+": "added", "-": "removed", "@": "hunk", "\\": "hunk"}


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


def render_page(outcomes: Sequence[Outcome]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["dedent"] = dedent
    environment.filters["diff_lines"] = _diff_lines
    environment.filters["file_url"] = lambda name: quote(os.fsencode(name))
    template = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    codes = {f.code for outcome in outcomes for f in (*outcome.fixed, *outcome.remaining)}
    return environment.from_string(template).render(
        dpfix_version=__version__,
        outcomes=outcomes,
        statuses=_STATUSES,
        rules=[rule for code, rule in transforms.all_rules().items() if code in codes],
    )


def _diff_lines(diff: Diff) -> Iterator[tuple[str, str]]:
    for line in diff.text.removesuffix("\n").split("\n"):
        yield _LINE_KINDS.get(line[:1], "context"), line.removesuffix("\r")
