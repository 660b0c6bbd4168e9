"""A verdict as a table, or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from dpfix.engine.paths import display_path, real_path
from dpfix.report.style import BOLD, DIM, GREEN, RED, YELLOW, Style, printable
from dpfix.verify.compare import Comparison, KeyChanges
from dpfix.verify.protocol import Report, describe_gpus
from dpfix.verify.round_trip import Verdict

_HEADLINES = {
    "passed": ("Verified", GREEN),
    "failed": ("Not verified", RED),
    "untested": ("Could not test", YELLOW),
}
_NAMES_SHOWN = 4


def render_table(verdict: Verdict, gpus: int, style: Style) -> str:
    rows = [f"{style(f'{name:<13}', DIM)}{printable(text)}" for name, text in _rows(verdict, gpus)]
    failure = verdict.after.traceback if verdict.after and verdict.status == "failed" else ""
    headline, colour = _HEADLINES[verdict.status]
    blocks = [
        "\n".join(map(printable, failure.splitlines())),
        "\n".join(rows),
        f"{style(headline, BOLD, colour)}: {printable(verdict.reason)}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_json(verdict: Verdict, gpus: int) -> str:
    comparison = verdict.comparison
    document = {
        "version": 1,
        "status": verdict.status,
        "reason": verdict.reason,
        "gpus": gpus,
        "gpu_kind": verdict.before.gpu_kind if verdict.before else None,
        "patched": _patched_names(verdict),
        "before": _run_json(verdict.before),
        "after": _run_json(verdict.after),
        "comparison": comparison and _comparison_json(comparison),
        "without_gradient": verdict.after.without_gradient if verdict.after else None,
        "state_dict": verdict.keys and asdict(verdict.keys),
    }
    return json.dumps(document, indent=2) + "\n"


def _run_json(report: Report | None) -> dict[str, object] | None:
    if report is None:
        return None
    return {
        "status": report.status,
        "error": report.error or None,
        "location": report.location or None,
        "calls": report.completed_calls,
    }


def _comparison_json(comparison: Comparison) -> dict[str, object]:
    gradients = comparison.gradient_difference
    return {
        "calls": comparison.calls,
        "outputs_match": not comparison.output_difference,
        "gradients_match": None if gradients is None else not gradients,
        "difference": comparison.output_difference or gradients or None,
        "note": comparison.note or None,
    }


def _patched_names(verdict: Verdict) -> list[str]:
    return [display_path(Path(path), real_path(Path())) for path in verdict.patched]


def _rows(verdict: Verdict, gpus: int) -> Iterator[tuple[str, str]]:
    before, after = verdict.before, verdict.after
    if before is None or before.gpu_kind is None:
        return
    yield "GPUs", describe_gpus(gpus, before.gpu_kind)
    yield "patched", _some(_patched_names(verdict)) or "nothing"
    yield "before", _outcome(before)
    if after is None or after.status == "untested":
        return
    yield "after", _outcome(after)
    if verdict.comparison:
        yield from _comparison_rows(verdict.comparison, on_cpu=before.gpu_kind == "virtual-cpu")
    if after.without_gradient is not None:
        yield "no gradient", _some(after.without_gradient) or "none"
    if verdict.keys and after.state_keys:
        yield from _key_rows(verdict.keys)


def _outcome(report: Report) -> str:
    if report.status == "passed":
        return f"runs ({_count(report.completed_calls, 'wrapped call')})"
    word = "fails" if report.status == "failed" else "stops"
    return f"{word}{report.location and ' at '}{report.location}: {report.error}"


def _comparison_rows(comparison: Comparison, on_cpu: bool) -> Iterator[tuple[str, str]]:
    outputs, gradients = comparison.output_difference, comparison.gradient_difference
    match = f"match the original's on one device ({_count(comparison.calls, 'call')})"
    yield "outputs", f"differ in {outputs}" if outputs else match
    if gradients is None:
        yield "gradients", "not compared: no backward pass"
    else:
        yield "gradients", f"differ {gradients}" if gradients else "match"
    if comparison.note:
        yield "note", comparison.note
    if not on_cpu:
        yield "note", "numbers were compared on virtual GPUs, backed by the CPU"


def _key_rows(keys: KeyChanges) -> Iterator[tuple[str, str]]:
    renamed = [f"{old} -> {new.partition(':')[2]}" for old, new in keys.renamed.items()]
    changes = [
        f"{_count(len(names), 'key')} {verb}: {_some(names, shown)}"
        for verb, names, shown in (
            ("added", keys.added, 2),
            ("removed", keys.removed, 2),
            ("renamed", renamed, 1),
        )
        if names
    ]
    for index, text in enumerate(changes or ["unchanged"]):
        yield "" if index else "state_dict", text


def _some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest} more" if rest > 0 else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
