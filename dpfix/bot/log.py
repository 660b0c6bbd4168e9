"""What the bot prints, and what it leaves in the workflow run when it cannot post."""

import os
import re

import typer

from dpfix.bot.errors import BotError
from dpfix.bot.review import Review
from dpfix.report import github
from dpfix.report.style import without_commands

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def show(text: str, *, err: bool = False) -> None:
    """Prints text that may come from the pull request, as no command to runner or terminal."""
    text = _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
    typer.echo(without_commands(text), err=err)


def say(message: str) -> None:
    show(f"dpfix: {' '.join(message.split())}", err=True)


def annotate(review: Review, summary: str) -> None:
    """Annotations and the step summary, which need no permission."""
    typer.echo(github.render(review.findings, review.skipped).encode(errors="replace"), nl=False)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8", errors="replace", newline="") as file:
                file.write(f"{summary}\n")
        except OSError as error:
            raise BotError(f"cannot write the step summary: {error.strerror}") from None
