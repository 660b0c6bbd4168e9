"""`dpfix batch`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dpfix.batch.branch import check_branch_name
from dpfix.batch.errors import BatchError
from dpfix.batch.migration import Migration
from dpfix.batch.outcome import Outcome
from dpfix.batch.output import PAGE, SUMMARY, check_reports_are_own
from dpfix.batch.page import render_page
from dpfix.batch.progress import Progress
from dpfix.batch.repositories import list_repositories
from dpfix.batch.summary import render_summary
from dpfix.engine.api import SettingsError
from dpfix.engine.overrides import Overrides
from dpfix.engine.projects.paths import real_path
from dpfix.report.style import log_line
from dpfix.source.errors import SourceError
from dpfix.source.storage import write_atomically
from dpfix.transforms.diagnostic import Destination

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(context_settings={"help_option_names": ["-h", "--help"]})
def batch(
    repos: Annotated[
        list[str],
        typer.Argument(metavar="REPO", help="Folders, git URLs, or files that list them."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the patches and the report go.")],
    branch: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also commit the fixes on this new branch.")
    ] = None,
    unsafe_fixes: Annotated[
        bool | None,
        typer.Option(
            "--unsafe-fixes/--no-unsafe-fixes", help="Include fixes that may change behaviour."
        ),
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option(metavar="CODES", help="Only these rules.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODES", help="Not these rules.")
    ] = None,
    to: Annotated[
        Destination | None,
        typer.Option(help="Migrate training scripts to several GPUs.", show_default=False),
    ] = None,
    assume_wrapped: Annotated[
        bool,
        typer.Option("--assume-wrapped", help="Treat models as if DataParallel wrapped them."),
    ] = False,
    torch_version: Annotated[
        str | None, typer.Option(metavar="X.Y", help="The oldest torch that fixes must run on.")
    ] = None,
    exit_zero: Annotated[
        bool, typer.Option("--exit-zero", help="Exit 0 despite findings.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", min=1, metavar="N", help="Processes (default: all cores)."),
    ] = None,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print failures only.")] = False,
) -> None:
    """Write a patch for each of many repositories, with a summary and a report."""
    overrides = Overrides(
        select=select,
        ignore=ignore,
        unsafe_fixes=unsafe_fixes,
        assume_wrapped=assume_wrapped,
        torch_version=torch_version,
        to=to,
    )
    try:
        settings_for = overrides.resolve()
        repositories = list_repositories(repos, out)
        if branch is not None:
            check_branch_name(branch)
        check_reports_are_own(out)
        out.mkdir(parents=True, exist_ok=True)
        progress = Progress(len(repositories), quiet=quiet)
        migration = Migration(real_path(out), settings_for, jobs, branch, progress.note)
        outcomes = []
        for repository in repositories:
            progress.start(repository.name)
            outcomes.append(migration.run(repository))
            progress.finish(outcomes[-1])
        _write(out / SUMMARY, render_summary(outcomes))
        _write(out / PAGE, render_page(outcomes))
    except KeyboardInterrupt:
        typer.echo(err=True)
        _stop("dpfix: interrupted; the same command carries on from here", 130)
    except OSError as error:
        _stop(f"dpfix: {error.filename}: {error.strerror}", 2)
    except (BatchError, SettingsError) as error:
        _stop(f"dpfix: {error}", 2)
    if not quiet:
        typer.echo(f"The report is {out / PAGE}", err=True)
    raise typer.Exit(_exit_status(outcomes, exit_zero))


def _write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text.encode(errors="replace"))
    except SourceError as error:
        raise BatchError(f"{path}: {error}") from None


def _exit_status(outcomes: Sequence[Outcome], exit_zero: bool) -> int:
    statuses = {outcome.status for outcome in outcomes}
    if statuses & {"failed", "incomplete"}:
        return 2
    return 0 if exit_zero or statuses == {"clean"} else 1


def _stop(message: str, status: int) -> NoReturn:
    typer.echo(log_line(message), err=True)
    raise typer.Exit(status)
