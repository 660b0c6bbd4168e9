"""What a repair adds to the verdict's table and JSON."""

from collections.abc import Iterator

from dpfix.verify.repair.outcome import KeptFix, Outcome, Reason
from dpfix.verify.table import Row, labelled
from dpfix.verify.usage import some

_REASONS: dict[Reason, str] = {
    "not needed": "the run passes through it without the fix",
    "unproved": "the run does not prove its fix",
    "does harm": "the run does better without its fix",
    "bypasses the wrapper": "its fix would train past the wrapper, on one GPU",
}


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
