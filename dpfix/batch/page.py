"""`report.html`: one page with no script and nothing to fetch."""

import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from textwrap import dedent
from urllib.parse import quote

import jinja2

from dpfix import __version__, transforms
from dpfix.batch.outcome import Diff, Outcome, Status

_STATUSES: dict[Status, str] = {
    "clean": "Clean",
    "patched": "Fixed by the patch",
    "manual": "Needs a person",
    "incomplete": "Partly read",
    "failed": "Failed",
}
_LINE_KINDS = {"+": "added", "-": "removed", "@": "hunk", "\\": "hunk"}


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
