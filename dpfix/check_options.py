"""The options of `dpfix` itself, which become a request to `check_command`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dpfix import __version__
from dpfix.transforms.diagnostic import Destination


class OutputFormat(StrEnum):
    FULL = "full"
    CONCISE = "concise"
    JSON = "json"
    GITHUB = "github"
    GITLAB = "gitlab"
    SARIF = "sarif"


def build_app(epilog: str) -> typer.Typer:
    """`epilog` ends the help."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(epilog=epilog, context_settings={"help_option_names": ["-h", "--help"]})(check)
    return app


def _flag(*names: str, help: str) -> object:
    return typer.Option(*names, help=help, show_default=False)


def _value(*names: str, metavar: str, help: str) -> object:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


def check(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Files and folders (default .); - is stdin."),
    ] = None,
    diff: Annotated[bool, _flag("--diff", help="Print the patch, and change nothing.")] = False,
    fix: Annotated[bool, _flag("--fix", help="Write the patch to the files.")] = False,
    to: Annotated[
        Destination | None,
        typer.Option(help="Migrate training scripts to several GPUs.", show_default=False),
    ] = None,
    unsafe_fixes: Annotated[
        bool | None,
        _flag("--unsafe-fixes/--no-unsafe-fixes", help="Include fixes that may change behaviour."),
    ] = None,
    select: Annotated[
        list[str] | None, _value(metavar="CODES", help="Only these rules, such as DPF101,DPF2.")
    ] = None,
    ignore: Annotated[list[str] | None, _value(metavar="CODES", help="Not these rules.")] = None,
    exclude: Annotated[
        list[str] | None, _value(metavar="PATTERNS", help="Leave out these files and folders.")
    ] = None,
    force_exclude: Annotated[
        bool, _flag("--force-exclude", help="Leave out excluded files even if they are named.")
    ] = False,
    assume_wrapped: Annotated[
        bool, _flag("--assume-wrapped", help="Treat models as if DataParallel wrapped them.")
    ] = False,
    torch_version: Annotated[
        str | None, _value(metavar="X.Y", help="The oldest torch that fixes must run on.")
    ] = None,
    baseline: Annotated[
        Path | None, _value(metavar="FILE", help="Pass over the findings recorded in this file.")
    ] = None,
    write_baseline: Annotated[
        Path | None, _value(metavar="FILE", help="Record the findings in this file.")
    ] = None,
    output_format: Annotated[
        OutputFormat, typer.Option(help="How to print findings.")
    ] = OutputFormat.FULL,
    statistics: Annotated[bool, _flag("--statistics", help="Count findings by rule.")] = False,
    exit_zero: Annotated[bool, _flag("--exit-zero", help="Exit 0 despite findings.")] = False,
    config: Annotated[
        Path | None, _value(metavar="FILE", help="Read settings from this TOML file.")
    ] = None,
    isolated: Annotated[bool, _flag("--isolated", help="Read no settings file.")] = False,
    stdin_filename: Annotated[
        str | None, _value(metavar="PATH", help="Where the code on stdin belongs.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("-j", "--jobs", min=1, metavar="N", help="Processes (default: all cores)."),
    ] = None,
    quiet: Annotated[bool, _flag("-q", "--quiet", help="Print findings and errors only.")] = False,
    version: Annotated[bool, _flag("--version", help="Print the version.")] = False,
) -> None:
    """Repair PyTorch code that breaks on several GPUs, or migrate a script to them with --to."""
    if version:
        print(f"dpfix {__version__}")
        return

    from dpfix.check_command import Request, run
    from dpfix.engine.overrides import Overrides

    overrides = Overrides(
        config=config,
        isolated=isolated,
        select=select,
        ignore=ignore,
        exclude=exclude,
        force_exclude=force_exclude,
        unsafe_fixes=unsafe_fixes,
        assume_wrapped=assume_wrapped,
        torch_version=torch_version,
        baseline=baseline,
        to=to,
    )
    request = Request(
        paths=paths or [],
        overrides=overrides,
        diff=diff,
        fix=fix,
        write_baseline=write_baseline,
        output_format=output_format.value,
        statistics=statistics,
        exit_zero=exit_zero,
        stdin_filename=stdin_filename,
        jobs=jobs,
        quiet=quiet,
    )
    raise typer.Exit(run(request))
