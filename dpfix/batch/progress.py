"""One line for each repository on standard error, begun when its work begins."""

import typer

from dpfix.batch.outcome import Outcome, Status
from dpfix.report.style import log_line

_COLOURS: dict[Status, str] = {
    "clean": "green",
    "patched": "green",
    "manual": "yellow",
    "incomplete": "red",
    "failed": "red",
}


class Progress:
    def __init__(self, total: int, *, quiet: bool) -> None:
        self._total = total
        self._quiet = quiet
        self._started = 0
        self._notes: list[str] = []

    def start(self, name: str) -> None:
        self._started += 1
        self._notes = []
        if not self._quiet:
            self._begin(name)

    def note(self, text: str) -> None:
        self._notes.append(f" ({log_line(text)})")

    def finish(self, outcome: Outcome) -> None:
        if self._quiet:
            if outcome.status not in ("failed", "incomplete"):
                return
            self._begin(outcome.name)
        result = typer.style(log_line(_describe(outcome)), fg=_COLOURS[outcome.status])
        typer.echo(result + "".join(self._notes), err=True)

    def _begin(self, name: str) -> None:
        counter = f"{self._started:>{len(str(self._total))}}/{self._total}"
        typer.echo(f"[{counter}] {log_line(name)}: ", nl=False, err=True)


def _describe(outcome: Outcome) -> str:
    counts = {
        "fixed by the patch": len(outcome.fixed),
        "left for a person": len(outcome.faults),
        "not checked in full": len(outcome.warnings),
        f"of {outcome.files} files not read": len(outcome.skipped),
    }
    parts = [f"{count} {label}" for label, count in counts.items() if count]
    if outcome.error:
        parts.append(outcome.error)
    return ", ".join(parts) or ("no findings" if outcome.files else "no Python files")
