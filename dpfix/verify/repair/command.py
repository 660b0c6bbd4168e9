"""Prints a repair's patch and verdict, and writes the patch if it is proved."""

import sys
from dataclasses import dataclass

from dpfix.engine.api import Result
from dpfix.report.style import Style, printable
from dpfix.report.text import colour_patch
from dpfix.source.rewriting import rewrite_together
from dpfix.verify.json_report import render_json
from dpfix.verify.repair.outcome import Outcome
from dpfix.verify.repair.report import repair_fields, repair_rows
from dpfix.verify.table import patched_names, render_table
from dpfix.verify.usage import some


@dataclass(frozen=True)
class Delivery:
    diff: bool
    fix: bool
    as_json: bool


def deliver(outcome: Outcome, gpus: int, delivery: Delivery) -> bool:
    """False if a proved patch could not be written."""
    verdict, patch = outcome.verdict, outcome.result.patch
    is_due = delivery.fix and verdict.status == "passed" and bool(patch)
    problems = _write(outcome.result) if is_due else []
    is_written = is_due and not problems
    if delivery.as_json:
        sys.stdout.write(render_json(verdict, gpus, repair_fields(outcome, is_written)))
    else:
        stream = sys.stderr if delivery.diff else sys.stdout
        if patch and not is_written:
            sys.stdout.buffer.write(colour_patch(patch, Style.of(sys.stdout)))
            sys.stdout.buffer.flush()
            stream.write("\n")
        stream.write(render_table(verdict, gpus, Style.of(stream), repair_rows(outcome)))
        stream.flush()
        if is_written:
            _say(f"Wrote {some(patched_names(verdict))}.")
        elif patch and verdict.status == "passed" and not (delivery.diff or problems):
            _say("Add --fix to write the patch.")
        elif patch and delivery.fix and not problems:
            _say("Nothing was written, because the patch is not proved.")
    for problem in problems:
        _say(f"dpfix: {problem}")
    return not problems


def _write(result: Result) -> list[str]:
    """The patch was proved as a whole, so no part of it is written alone."""
    files = {file.absolute_path: file for file in result.files if file.patch}
    problems = rewrite_together([file.rewrite for file in files.values()])
    return [f"{files[path].path}: {problem}" for path, problem in problems.items()]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
