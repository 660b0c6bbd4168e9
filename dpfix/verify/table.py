"""A verdict as a table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from dpfix.engine.findings import Finding
from dpfix.engine.projects.paths import display_path, real_path
from dpfix.report.style import BOLD, DIM, GREEN, RED, YELLOW, Style, printable
from dpfix.verify.protocol import Report, describe_gpus
from dpfix.verify.verdict.compare import Comparison, Difference, Loss
from dpfix.verify.verdict.results.comparison import ResultComparison
from dpfix.verify.verdict.verdict import BatchNormGap, KeyChanges, Verdict
from dpfix.verify.wording import count, some

Row = tuple[str, str]

_HEADLINES = {
    "passed": ("Verified", GREEN),
    "failed": ("Not verified", RED),
    "untested": ("Could not test", YELLOW),
}
_STEPS_SHOWN = 20
_FINDINGS_SHOWN = 10


def render_table(verdict: Verdict, gpus: int, style: Style, more: Iterable[Row] = ()) -> str:
    rows = [
        f"{style(f'{name:<13}', DIM)}{printable(text)}"
        for name, text in (*_rows(verdict, gpus), *more)
    ]
    failure = verdict.after.traceback if verdict.after and verdict.status == "failed" else ""
    headline, colour = _HEADLINES[verdict.status]
    blocks = [
        "\n".join(map(printable, failure.splitlines())),
        "\n".join(rows),
        f"{style(headline, BOLD, colour)}: {printable(verdict.reason)}",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def patched_names(verdict: Verdict) -> list[str]:
    return [display_path(Path(path), real_path(Path())) for path in sorted(verdict.patched)]


def _rows(verdict: Verdict, gpus: int) -> Iterator[Row]:
    before, after = verdict.before, verdict.after
    if before and before.gpu_kind:
        yield from _run_rows(verdict, before, after, gpus)
    elif before:
        return
    yield from labelled("findings", _finding_lines([f for f in verdict.findings if not f.is_note]))
    yield from labelled("note", _finding_lines([f for f in verdict.findings if f.is_note]))
    yield from labelled("warning", verdict.warnings)


def _run_rows(verdict: Verdict, before: Report, after: Report | None, gpus: int) -> Iterator[Row]:
    assert before.gpu_kind
    ranks = f"{count(gpus, 'rank')} on " if verdict.of_ranks else ""
    yield "GPUs", ranks + describe_gpus(gpus, before.gpu_kind)
    if revision := verdict.revision:
        differing = f"{count(len(revision.files), 'Python file')} changed since"
        yield "against", f"{revision.name} ({revision.commit[:7]}), {differing}"
    yield "patched", some(patched_names(verdict)) or "nothing"
    yield "before", _outcome(before)
    if after and after.status != "untested":
        yield "after", _outcome(after)
        yield from _after_rows(verdict, after, gpus)


def _after_rows(verdict: Verdict, after: Report, gpus: int) -> Iterator[Row]:
    if after.usage.calls:
        yield "split", after.usage.summary()
    if verdict.comparison:
        yield from labelled("loss", _loss_lines(verdict.comparison.losses, gpus))
        yield from _comparison_rows(verdict.comparison, verdict.of_ranks)
        if after.gpu_kind != "virtual-cpu":
            yield "note", "numbers were compared on virtual GPUs, backed by the CPU"
    if verdict.results:
        yield from _result_rows(verdict.results)
    if verdict.difference:
        yield from _difference_rows(verdict.difference)
    if verdict.batch_norm:
        yield "batch norm", _batch_norm_text(verdict.batch_norm)
    if verdict.instance_norms:
        layers = some(verdict.instance_norms, 2)
        yield "note", f"{layers}: given the whole batch's running statistics for the comparison"
    if after.without_gradient is not None:
        yield "no gradient", some(after.without_gradient) or "none"
    if verdict.keys and after.state_keys:
        yield from labelled("state_dict", _key_lines(verdict.keys))
    yield from labelled("note", verdict.notes)


def labelled(label: str, lines: Iterable[str]) -> Iterator[Row]:
    return (("" if index else label, line) for index, line in enumerate(lines))


def _outcome(report: Report) -> str:
    if report.status == "passed" and report.logs:
        where = "on each rank" if len(report.ranks) > 1 else "on one GPU"
        return f"runs ({count(report.logs[0].steps, 'step')} {where})"
    if report.status == "passed":
        return f"runs ({count(report.usage.calls, 'wrapped call')})"
    word = "fails" if report.status == "failed" else "stops"
    return f"{word}{report.location and ' at '}{report.location}: {report.error}"


def _loss_lines(losses: list[Loss], gpus: int) -> Iterator[str]:
    if not losses:
        return
    first = next((step for step, loss in enumerate(losses, 1) if not loss.matches), 0)
    yield f"step {'1 GPU':>12} {count(gpus, 'GPU'):>12}"
    shown = {*range(1, min(_STEPS_SHOWN, len(losses)) + 1), first, len(losses)} - {0}
    for step in sorted(shown):
        if step > 1 and step - 1 not in shown:
            yield " ..."
        loss = losses[step - 1]
        mark = "" if loss.matches else "  <- they part here" if step == first else "  differs"
        yield f"{step:>4} {loss.whole:>12.6g} {loss.split:>12.6g}{mark}"


def _comparison_rows(comparison: Comparison, of_ranks: bool) -> Iterator[Row]:
    found = comparison.differences
    match = f"match the original's on one device ({count(comparison.calls, 'call')})"
    match = match if comparison.calls else "not compared: the original makes no such call"
    if not of_ranks:
        yield "outputs", f"differ in {found['output'].text}" if "output" in found else match
    yield "state", f"differs {found['state'].text}" if "state" in found else "matches"
    if not comparison.losses:
        yield "gradients", "not compared: no backward pass"
    elif gradient := found.get("gradient"):
        yield "gradients", f"differ in step {gradient.step}: {gradient.text}"
    else:
        yield "gradients", "match"
    if update := found.get("update"):
        yield "optimizer", f"differs in step {update.step}: {update.text}"


def _result_rows(results: ResultComparison) -> Iterator[Row]:
    lines = f"matches ({count(results.lines, 'line')})" if results.lines else "nothing"
    yield "printed", f"differs: it {results.printed.text}" if results.printed else lines
    if results.written:
        yield "files", f"differ: it {results.written.text}"
    elif results.unreadable:
        yield "files", f"not compared: {some(results.unreadable)}"
    else:
        yield "files", f"match: {some(results.files)}" if results.files else "none"
    if results.varying:
        yield "varies", f"from run to run, and so is left out: {some(results.varying, 2)}"


def _difference_rows(difference: Difference) -> Iterator[Row]:
    if difference.kind not in ("printed", "file"):
        yield "first gap", f"step {difference.step}, {difference.text}"
    if place := ", ".join(filter(None, (difference.location, difference.layer))):
        yield "where", place
    if difference.cause:
        yield "cause", difference.cause


def _batch_norm_text(gap: BatchNormGap) -> str:
    text = f"{some(gap.layers, 2)}: frozen for the comparison"
    if gap.losses is None:
        return text
    whole, split = gap.losses
    return f"{text}; each GPU's own statistics make the loss {split:.5g}, not {whole:.5g}"


def _key_lines(keys: KeyChanges) -> list[str]:
    renamed = [f"{old} -> {new.partition(':')[2]}" for old, new in keys.renamed.items()]
    changes = [
        f"{count(len(names), 'key')} {verb}: {some(names, shown)}"
        for verb, names, shown in (
            ("added", keys.added, 2),
            ("removed", keys.removed, 2),
            ("renamed", renamed, 1),
        )
        if names
    ]
    return changes or ["unchanged"]


def _finding_lines(findings: list[Finding]) -> Iterator[str]:
    errors_first = sorted(findings, key=lambda finding: finding.severity != "error")
    for finding in errors_first[:_FINDINGS_SHOWN]:
        yield f"{finding.path}:{finding.line}: {finding.code} {finding.message}"
    if len(findings) > _FINDINGS_SHOWN:
        yield f"and {len(findings) - _FINDINGS_SHOWN} more"
