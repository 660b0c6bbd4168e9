"""Measures what plain `dpfix --fix` repairs and harms in pytorch-jit-paritybench.

Run from the repository root: python -m scripts.paritybench CHECKOUT

With no filter it hunts for regressions, so it runs only the cases that can reach a changed line. It
uses the projects whose names start with a digit or a to k. The rest are held out, and never read.
"""

import argparse
import csv
import re
import sys
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.engine.api import Settings, check
from scripts.paritybench.reach import cases_reaching_the_patch
from scripts.paritybench.running import Runner
from scripts.paritybench.sandbox import load_seccomp
from scripts.paritybench.worker import Outcome, SuiteFile

_DEVELOPMENT_HALF = re.compile(r"test_[0-9a-k].*\.py", re.IGNORECASE)
_CASE = re.compile(rb"^    \((\w+),\n     lambda", re.MULTILINE)


def main() -> int:
    options = _parse_arguments()
    folder = options.checkout / "generated"
    helpers = (folder / "_paritybench_helpers.py").read_bytes()
    listed = _read_list(options.only) if options.only else None
    names = [
        path.name
        for path in sorted(folder.iterdir())
        if _DEVELOPMENT_HALF.fullmatch(path.name)
        and options.files.lower() in path.name.lower()
        and (listed is None or path.name in listed)
    ]
    runner, totals = Runner(options.cache), Counter[str]()
    for number, name in enumerate(names, 1):
        if sys.stderr.isatty():
            print(f"{number}/{len(names)}", end="\r", file=sys.stderr)
        original = SuiteFile(name, (folder / name).read_bytes(), helpers)
        patched = SuiteFile(name, _patch(original, options.unsafe_fixes), helpers)
        totals["patched files"] += patched != original
        if listed or options.files:
            totals += _measure(runner, original, patched, listed[name] if listed else None)
        elif patched != original:
            reaching = cases_reaching_the_patch(original.source, patched.source)
            totals += _measure(runner, original, patched, reaching)
    _print_totals(totals, len(names))
    return 1 if totals["REGRESSION"] or totals["CHANGED OUTPUT"] else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m scripts.paritybench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checkout", type=Path, help="a clone of jansel/pytorch-jit-paritybench")
    parser.add_argument("--only", type=Path, help="a TSV of cases, with `file` and `index` columns")
    parser.add_argument("--files", default="", help="only files whose name contains this text")
    parser.add_argument("--unsafe-fixes", action="store_true", help="apply those too")
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path.home() / ".cache" / "dpfix-paritybench",
        help="where outcomes are kept, by file content (default: %(default)s)",
    )
    options = parser.parse_args()
    if not (options.checkout / "generated" / "_paritybench_helpers.py").is_file():
        parser.error(f"{options.checkout} is not a checkout of pytorch-jit-paritybench")
    if options.only and not options.only.is_file():
        parser.error(f"{options.only} does not exist")
    try:
        load_seccomp()
    except OSError:
        parser.error("the suite's code is confined with libseccomp, which is not installed")
    return options


def _read_list(path: Path) -> dict[str, list[int]]:
    listed = defaultdict(list)
    with path.open(newline="") as lines:
        for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
            listed[row["file"]].append(int(row["index"]))
    return listed


def _patch(file: SuiteFile, unsafe_fixes: bool) -> bytes:
    # Each file is a whole project, so dpfix must not read its neighbours as context.
    with TemporaryDirectory() as folder:
        Path(folder, "pyproject.toml").touch()
        Path(folder, file.name).write_bytes(file.source)
        result = check([file.name], Settings(unsafe_fixes=unsafe_fixes), cwd=Path(folder))
    for skipped in result.skipped:
        print(f"NOT ANALYSED  {skipped.path}: {skipped.reason}", flush=True)
    return next((done.patched for done in result.files if done.patch), file.source)


def _measure(
    runner: Runner, original: SuiteFile, patched: SuiteFile, chosen: list[int] | None
) -> Counter[str]:
    classes = [name.decode() for name in _CASE.findall(original.source)]
    indices = list(range(len(classes))) if chosen is None else chosen
    cpu_before = runner.run(original, indices, "cpu")
    usable = [index for index in indices if not cpu_before[index].error]
    cpu_after = runner.run(patched, usable, "cpu")
    gpus_before, gpus_after = (runner.run(file, usable, "gpus") for file in (original, patched))

    def changed_output(index: int) -> bool:
        if cpu_before[index] == cpu_after[index]:
            return False
        # Some modules read memory that they never initialise.
        before, after = (runner.run(file, [index], "cpu-filled") for file in (original, patched))
        return before != after

    def judge(index: int) -> tuple[str, Outcome | None]:
        if index not in usable:
            return "not run", None
        if cpu_after[index].error:
            return "REGRESSION", cpu_after[index]
        if gpus_after[index].error and not gpus_before[index].error:
            return "REGRESSION", gpus_after[index]
        if changed_output(index):
            return "CHANGED OUTPUT", Outcome()
        if gpus_after[index].error:
            return "still broken", gpus_after[index]
        return "repaired" if gpus_before[index].error else "worked", None

    verdicts = Counter[str]()
    for index in indices:
        verdict, shown = judge(index)
        verdicts[verdict] += 1
        verdicts["broken"] += index in usable and bool(gpus_before[index].error)
        if shown:
            heading = f"{verdict}  {original.name} {index} {classes[index]}"
            print(f"{heading}\n{textwrap.indent(shown.error, '    ')}".rstrip(), flush=True)
    return verdicts


def _print_totals(totals: Counter[str], files: int) -> None:
    share = totals["repaired"] / totals["broken"] if totals["broken"] else 0
    print(f"\npatched {totals['patched files']} of {files} files")
    print(f"repaired {totals['repaired']} of {totals['broken']} modules ({share:.1%})", end=" ")
    print("that ran on the CPU and failed on 2 virtual GPUs")
    print(f"{totals['worked']} worked before and after; {totals['not run']} do not run on the CPU")
    print(f"{totals['REGRESSION']} regressions; {totals['CHANGED OUTPUT']} changed CPU outputs")


if __name__ == "__main__":
    sys.exit(main())
