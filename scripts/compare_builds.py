"""Shows how findings and patches differ between two builds of dpfix, on real repositories.

    python scripts/compare_builds.py CHECKOUTS [--old HEAD] [--new .] [-- DPFIX OPTIONS]

CHECKOUTS is a folder of repositories, which are only read. A build is a folder that holds the
`dpfix` package, or a git revision of this repository. Both run on this Python's dependencies.
Prints Markdown. Exits 0 if the builds agree, 1 if they differ, and 2 if one could not be run.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unidiff.patch import PatchSet

REPOSITORY = Path(__file__).resolve().parents[1]


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    """What one build says about one checkout, as lines that can be compared."""

    codes: Counter[str]
    findings: set[str]
    skipped: set[str]
    changes: set[str]


def unpack(build: str, scratch: Path) -> Path:
    if Path(build, "dpfix", "__init__.py").is_file():
        return Path(build).resolve()
    command = ["git", "archive", "--format=zip", "--end-of-options", build, "dpfix"]
    archive = subprocess.run(command, cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        raise BuildError(f"{build} is neither a folder that holds dpfix nor a git revision")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(scratch)
    return scratch


def run(build: Path, checkout: Path, options: list[str]) -> Outcome:
    # -P keeps the checkout's own modules off the path. Under --diff, findings go to stderr.
    command = [sys.executable, "-P", "-m", "dpfix", "--diff", "--output-format", "json", *options]
    environment = {**os.environ, "PYTHONPATH": str(build)}
    process = subprocess.run(command, cwd=checkout, env=environment, capture_output=True)
    log = process.stderr.decode(errors="replace")
    try:
        report, _ = json.JSONDecoder().raw_decode(log)
    except ValueError:
        raise BuildError(f"{build} failed on {checkout.name}: {log[-500:]}") from None
    return Outcome(
        codes=Counter(finding["code"] for finding in report["findings"]),
        findings=set(map(describe, report["findings"])),
        skipped={f"{file['path']}: {file['reason']}" for file in report["skipped"]},
        changes=set(changed_lines(process.stdout.decode(errors="replace"))),
    )


def describe(finding: dict[str, Any]) -> str:
    fix = f"{finding['fix']['safety']} fix" if finding["fix"] else "no fix"
    return "{path}:{line}:{column}: {code} ({0}) {message}".format(fix, **finding)


def changed_lines(patch: str) -> Iterator[str]:
    """Each added or removed line, at its place in the original, which both builds share."""
    for file in PatchSet(patch):
        for hunk in file:
            place = hunk.source_start
            for line in hunk:
                place = line.source_line_no or place
                if line.is_added or line.is_removed:
                    action = "writes" if line.is_added else "removes"
                    yield f"{file.path}:{place}: {action} {line.value.strip()}"


def differences(name: str, old: Outcome, new: Outcome) -> Iterator[str]:
    for title, before, after in (
        ("findings", old.findings, new.findings),
        ("skipped files", old.skipped, new.skipped),
        ("patch", old.changes, new.changes),
    ):
        if before != after:
            lines = sorted(before ^ after, key=lambda line: (line.split(" ")[0], line in after))
            yield f"\n## {name}: {title}\n\n```diff"
            yield from (f"{'+' if line in after else '-'} {line}" for line in lines)
            yield "```"


def totals(old: Counter[str], new: Counter[str]) -> Iterator[str]:
    yield "| Rule | Old | New | Change |\n| --- | ---: | ---: | ---: |"
    for code in sorted(old | new):
        yield f"| {code} | {old[code]} | {new[code]} | {new[code] - old[code]:+} |"


def compare(builds: list[Path], checkouts: list[Path], options: list[str]) -> bool:
    """Prints the comparison, and tells whether the builds differ."""
    old_codes: Counter[str] = Counter()
    new_codes: Counter[str] = Counter()
    details: list[str] = []
    with ThreadPoolExecutor() as pool:
        for checkout in checkouts:
            old, new = pool.map(run, builds, [checkout] * 2, [options] * 2)
            old_codes += old.codes
            new_codes += new.codes
            details += differences(checkout.name, old, new)
    print(*totals(old_codes, new_codes), *(details or ["\nThe builds agree."]), sep="\n")
    return bool(details)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", type=Path, help="a folder of repositories")
    parser.add_argument("--old", default="HEAD", help="default: the last commit")
    parser.add_argument("--new", default=str(REPOSITORY), help="default: the working tree")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    checkouts = sorted(path for path in options.checkouts.glob("[!.]*") if path.is_dir())
    if not checkouts:
        parser.error(f"{options.checkouts} holds no repositories")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            builds = [unpack(getattr(options, age), Path(scratch, age)) for age in ("old", "new")]
            return int(compare(builds, checkouts, arguments[split + 1 :]))
        except BuildError as error:
            print(error, file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
