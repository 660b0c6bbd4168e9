"""Scores dpfix's findings against a table of labelled places in real repositories.

    python scripts/labelled_sites.py CHECKOUTS SITES.tsv

CHECKOUTS holds a folder for each repository, named as the last part of its `repo`. The table has
the columns `repo`, `path`, `line` and `verdict`. A finding counts for a row if it, one of its
related places or one of its edits is in the statement at that line.
"""

import argparse
import ast
import csv
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import dpfix
from dpfix.engine.findings import Finding

Goal = tuple[str, Callable[[list[Finding]], bool]]

GOALS: dict[str, Goal] = {
    "bug": ("get a safe fix", lambda found: any(f.fix and f.fix.safety == "safe" for f in found)),
    "bug-manual": ("get a finding with --assume-wrapped", bool),
    "portability": ("get a finding", bool),
    "fine": ("get no error", lambda found: all(f.severity != "error" for f in found)),
}


@cache
def findings_in(checkout: Path, assume_wrapped: bool) -> list[Finding]:
    settings = dpfix.Settings(assume_wrapped=assume_wrapped)
    return list(dpfix.check(["."], settings, cwd=checkout, jobs=None, patch=False).findings)


def statement_lines(path: Path, line: int) -> range:
    """The lines of the simple statement at `line`. In a notebook or Python 2, that line alone."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
    except SyntaxError:
        nodes = []
    simple = (node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    spans = (range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in simple)
    return next((span for span in spans if line in span), range(line, line + 1))


def places(finding: Finding) -> Iterator[tuple[str, int]]:
    yield finding.path, finding.line
    yield from ((related.path, related.line) for related in finding.related)
    yield from ((finding.path, edit.line) for edit in (finding.fix.edits if finding.fix else ()))


def findings_at(checkouts: Path, row: dict[str, str]) -> list[Finding]:
    checkout = checkouts / row["repo"].rpartition("/")[2]
    lines = statement_lines(checkout / row["path"], int(row["line"]))
    return [
        finding
        for finding in findings_in(checkout, row["verdict"] == "bug-manual")
        if any(path == row["path"] and line in lines for path, line in places(finding))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("sites", type=Path)
    options = parser.parse_args()
    rows, met = Counter[str](), Counter[str]()
    try:
        with options.sites.open(newline="") as lines:
            for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
                verdict, found = row["verdict"], findings_at(options.checkouts, row)
                rows[verdict] += 1
                if GOALS[verdict][1](found):
                    met[verdict] += 1
                else:
                    codes = " ".join(finding.code for finding in found) or "no finding"
                    print(f"miss  {verdict}  {row['repo']}/{row['path']}:{row['line']}  {codes}")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}")
    except KeyError as error:
        parser.error(f"{options.sites}: {error} is a missing column or an unknown verdict")
    for verdict, count in rows.items():
        print(f"{met[verdict]} of {count} `{verdict}` rows {GOALS[verdict][0]}")


if __name__ == "__main__":
    main()
