"""`dpfix bot`."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from dpfix.bot import log, run
from dpfix.bot.client import Client
from dpfix.bot.errors import BotError
from dpfix.bot.event import Event, read_event
from dpfix.bot.publish import HeadMoved
from dpfix.bot.pull import PullRequest
from dpfix.bot.review import Review
from dpfix.engine.overrides import Overrides
from dpfix.engine.projects.git import GitError

# Typer's tracebacks can show local variables, and one of them is the token.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(context_settings={"help_option_names": ["-h", "--help"]})
def bot(
    repo: Annotated[
        str, typer.Option(envvar="GITHUB_REPOSITORY", metavar="OWNER/NAME", help="The repository.")
    ] = "",
    pr: Annotated[
        int | None,
        typer.Option(min=1, metavar="NUMBER", help="The pull request, in place of the event's."),
    ] = None,
    api_url: Annotated[
        str, typer.Option(envvar="GITHUB_API_URL", metavar="URL", help="Where the API is.")
    ] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the comments, and post nothing.")
    ] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the review to a file; post nothing.")
    ] = None,
    load: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Post a saved review; read no code.")
    ] = None,
    unsafe_fixes: Annotated[
        bool, typer.Option("--unsafe-fixes", help="Suggest unsafe fixes too.")
    ] = False,
    exit_zero: Annotated[
        bool, typer.Option("--exit-zero", help="Exit 0 despite findings.")
    ] = False,
) -> None:
    """Review a pull request. Run it in a checkout, with a token in GITHUB_TOKEN."""
    settings_for = Overrides(unsafe_fixes=unsafe_fixes or None).resolve()
    if save and (load or dry_run):
        raise typer.BadParameter("--save cannot be used with --load or --dry-run")
    # A worker process that is spawned would otherwise import from the pull request's checkout.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        event_path = os.environ.get("GITHUB_EVENT_PATH")
        event = read_event(Path(event_path)) if event_path else Event()
        with closing(_connect(api_url, repo, posts=not (dry_run or save))) as client:
            if load:
                reviewed = run.load(client, repo, event, load)
            else:
                number, head = (pr, None) if pr else _named_by(event)
                reviewed = run.analyse(PullRequest(client, repo, number), head, settings_for)
            if dry_run:
                run.preview(reviewed)
            elif save:
                run.save(reviewed, save)
            else:
                run.post(reviewed)
    except HeadMoved:
        log.say("the pull request has a newer commit, which gets its own run; nothing was posted")
        return
    except (BotError, GitError, OSError) as error:
        log.say(str(error))
        raise typer.Exit(2) from None
    raise typer.Exit(_finish(reviewed.review, exit_zero))


def _connect(api_url: str, repository: str, *, posts: bool) -> Client:
    # With a default, one missing variable would send an Enterprise token to github.com.
    if not api_url:
        raise BotError("set GITHUB_API_URL or pass --api-url")
    if not re.fullmatch(r"[\w-][\w.-]*/(?!\.+$)[\w.-]+", repository):
        raise BotError("set GITHUB_REPOSITORY or pass --repo, as OWNER/NAME")
    token = os.environ.get("GITHUB_TOKEN", "").strip()
    if posts and not token:
        raise BotError("set GITHUB_TOKEN, or pass --dry-run")
    return Client(api_url, token)


def _named_by(event: Event) -> tuple[int, str]:
    if event.pull_request:
        return event.pull_request.number, event.pull_request.head.sha
    if event.workflow_run:
        raise BotError("on a workflow_run event, pass --load with the file that --save wrote")
    raise BotError("no pull request is named: run on a pull_request event, or pass --pr")


def _finish(review: Review, exit_zero: bool) -> int:
    """Says what was not analysed, and returns the exit status."""
    for file in review.skipped:
        log.say(f"{file.path}: {file.reason}")
    if review.unlisted_files:
        log.say(f"GitHub did not list {review.unlisted_files} of the changed files")
    if review.skipped:
        return 2
    fails = any(not finding.is_note for finding in review.findings)
    return 1 if fails and not exit_zero else 0
