"""Scores dpfix against commits in which maintainers fixed a multi-GPU or device fault.

    python scripts/maintainer_fixes.py CHECKOUTS FIXES.tsv [WORD ...]

CHECKOUTS holds each row's parent commit, in a folder named by its first 10 digits. The table has
the columns `repo`, `parent_commit`, `path`, `lines` and `mechanical`. A row is found if a finding
under `--assume-wrapped` points at one of its lines. Read the messages to see that it is for that
fault. With WORDs, only the repositories whose names hold one are scored.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from labelled_sites import places

import dpfix
from dpfix.engine.findings import Finding


def findings_for(checkouts: Path, row: dict[str, str]) -> list[Finding]:
    checkout = checkouts / row["parent_commit"][:10]
    wanted = {(row["path"], int(line)) for line in row["lines"].split(",")}
    result = dpfix.check([row["path"]], dpfix.Settings(assume_wrapped=True), cwd=checkout)
    return [finding for finding in result.findings if not wanted.isdisjoint(places(finding))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("fixes", type=Path)
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    with options.fixes.open(newline="") as lines:
        rows = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    counts = Counter(dict.fromkeys(["rows", "found", "mechanical", "fixed", "safe"], 0))
    for row in rows:
        if not any(word in row["repo"] for word in options.words or [""]):
            continue
        found = findings_for(options.checkouts, row)
        safety = min((finding.fix.safety for finding in found if finding.fix), default="")
        is_mechanical = row["mechanical"] == "yes"
        counts.update(rows=1, found=bool(found), mechanical=is_mechanical)
        counts.update(fixed=is_mechanical and bool(safety), safe=is_mechanical and safety == "safe")
        outcome = safety or ("found" if found else "MISSED")
        place = f"{row['repo']}@{row['parent_commit'][:10]} {row['path']}"
        print(f"{outcome:7}{'mechanical' if is_mechanical else 'manual':11}{place}")
        for finding in found[:3]:
            print(f"{'':18}{finding.code} {finding.line}: {finding.message}")
    print("{found} of {rows} rows are found".format_map(counts))
    print("{fixed} of {mechanical} mechanical rows get a fix, {safe} a safe one".format_map(counts))


if __name__ == "__main__":
    main()
