"""Prints a repair's patch and verdict, and writes the patch if it is proved."""

import sys
from collections.abc import Iterator

from dpfix.engine.api import Result
from dpfix.report.style import Style, printable
from dpfix.report.text import colour_patch
from dpfix.source.rewriting import rewrite_together
from dpfix.verify.json_report import render_json
from dpfix.verify.repair.outcome import KeptFix, Outcome, Reason
from dpfix.verify.table import Row, labelled, patched_names, render_table
from dpfix.verify.wording import some

_REASONS: dict[Reason, str] = {
    "not needed": "the run passes through it without the fix",
    "unproved": "the run does not prove its fix",
    "does harm": "the run does better without its fix",
    "bypasses the wrapper": "its fix would train past the wrapper, on one GPU",
}


def deliver(outcome: Outcome, gpus: int, *, diff: bool, fix: bool, as_json: bool) -> bool:
    """Print the outcome, and write a proved patch if asked. Return False if writing fails."""
    verdict, patch = outcome.verdict, outcome.result.patch
    is_due = fix and verdict.status == "passed" and bool(patch)
    problems = _write(outcome.result) if is_due else []
    is_written = is_due and not problems
    if as_json:
        sys.stdout.write(render_json(verdict, gpus, repair_fields(outcome, is_written)))
    else:
        stream = sys.stderr if diff else sys.stdout
        if patch and not is_written:
            sys.stdout.buffer.write(colour_patch(patch, Style.of(sys.stdout)))
            sys.stdout.buffer.flush()
            stream.write("\n")
        stream.write(render_table(verdict, gpus, Style.of(stream), repair_rows(outcome)))
        stream.flush()
        if is_written:
            _say(f"Wrote {some(patched_names(verdict))}.")
        elif patch and verdict.status == "passed" and not (diff or problems):
            _say("Add --fix to write the patch.")
        elif patch and fix and not problems:
            _say("Nothing was written, because the patch is not proved.")
    for problem in problems:
        _say(f"dpfix: {problem}")
    return not problems


def _write(result: Result) -> list[str]:
    """Write all of the patch or none, as it was proved as a whole. Return the problems."""
    files = {file.absolute_path: file for file in result.files if file.patch}
    problems = rewrite_together([file.rewrite for file in files.values()])
    return [f"{files[path].path}: {problem}" for path, problem in problems.items()]


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def repair_rows(outcome: Outcome) -> Iterator[Row]:
    executed = [fix for fix in outcome.kept if fix.coverage == "executed"]
    yield from labelled("executed", dict.fromkeys(map(_line, executed)))
    yield from labelled("only read", (_line(fix) for fix in outcome.kept if fix not in executed))
    yield from labelled(
        "left out",
        (f"{f.path}:{f.line}: {f.code}: {_REASONS[reason]}" for f, reason in outcome.left_out),
    )
    yield from labelled("to change", outcome.advice)


def _line(kept: KeptFix) -> str:
    fix = kept.finding.fix
    assert fix
    marks = ["unsafe"] * (fix.safety == "unsafe") + ["partly executed"] * (
        kept.coverage == "partly executed"
    )
    mark = f" ({', '.join(marks)})" if marks else ""
    places = [f"{path}:{line}" for path, line in kept.others]
    also = f" It also edits {some(places)}." if places else ""
    return f"{kept.path}:{kept.line}: {kept.finding.code}{mark} {fix.note}{also}"


def repair_fields(outcome: Outcome, written: bool) -> dict[str, object]:
    return {
        "patch": outcome.result.patch.decode(errors="surrogateescape"),
        "written": written,
        "runs": outcome.runs,
        "fixes": [
            {
                "code": kept.finding.code,
                "path": kept.path,
                "line": kept.line,
                "message": kept.finding.message,
                "safety": kept.finding.fix and kept.finding.fix.safety,
                "note": kept.finding.fix and kept.finding.fix.note,
                "coverage": kept.coverage,
            }
            for kept in outcome.kept
        ],
        "left_out": [
            {"code": f.code, "path": f.path, "line": f.line, "reason": reason}
            for f, reason in outcome.left_out
        ],
        "advice": outcome.advice,
    }
