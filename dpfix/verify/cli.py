"""`dpfix run` and `dpfix verify`."""

import os
import shutil
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dpfix.verify.isolation.protection import UnprotectedError, choose_protection
from dpfix.verify.launch import Launcher, ending_on_signals, run_attached
from dpfix.verify.processes import StartError, processes_for
from dpfix.verify.progress import Progress
from dpfix.verify.protocol import Job

run_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
verify_app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

_HELP = {"help_option_names": ["-h", "--help"]}
_EXIT_STATUS = {"passed": 0, "failed": 1, "untested": 2}


class Kind(StrEnum):
    AUTO = "auto"
    REAL = "real"
    VIRTUAL_GPU = "virtual-gpu"
    VIRTUAL_CPU = "virtual-cpu"


class To(StrEnum):
    """A copy of `Destination`, whose import would load every rule."""

    DDP = "ddp"
    DATAPARALLEL = "dataparallel"


class ProtectFiles(StrEnum):
    AUTO = "auto"
    OVERLAY = "overlay"
    LANDLOCK = "landlock"
    NONE = "none"


class Format(StrEnum):
    FULL = "full"
    JSON = "json"


Script = Annotated[str, typer.Argument(metavar="SCRIPT", show_default=False)]
AsModule = Annotated[
    bool, typer.Option("-m", "--module", help="SCRIPT is a module's name, as in python -m.")
]
Gpus = Annotated[int, typer.Option(min=1, max=64, metavar="N", help="How many GPUs.")]
GpuKind = Annotated[
    Kind, typer.Option(help="Real GPUs, or virtual ones backed by one real GPU or by the CPU.")
]
Python = Annotated[
    str | None, typer.Option(metavar="PATH", help="A Python that has torch. It needs no dpfix.")
]


@run_app.command(context_settings={**_HELP, "allow_interspersed_args": False})
def run(
    script: Script,
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...")] = None,
    as_module: AsModule = False,
    gpus: Gpus = 2,
    gpu_kind: GpuKind = Kind.AUTO,
    python: Python = None,
    torchrun: Annotated[
        bool, typer.Option("--torchrun", help="Start one rank for each GPU, as torchrun does.")
    ] = False,
) -> None:
    """Execute a script, as it is, on N GPUs: real ones if there are enough, else virtual ones.

    Everything after SCRIPT goes to the script. Exits as the script does, or with 1 if ranks drift.
    """
    args = args or []
    args = args[1:] if args[:1] == ["--"] else args
    _source_of(script, as_module)
    job = Job(script, args, gpus, gpu_kind.value, as_module=as_module, torchrun=torchrun)
    try:
        status = run_attached(_interpreter(python), job)
    except StartError as error:
        _fail(str(error))
    raise typer.Exit(status)


@verify_app.command(context_settings=_HELP)
def verify(
    script: Script,
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARG...]")] = None,
    to: Annotated[
        To | None,
        typer.Option(help="Migrate SCRIPT to several GPUs, and check that.", show_default=False),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Test one class of SCRIPT, such as 'Net(16, 64)'."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="EXPR", help="An argument for --model. Repeat for more."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Stop after N DataParallel calls, or N steps with --to ddp."
        ),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="The time limit of each run.")
    ] = 300,
    against: Annotated[
        str | None,
        typer.Option(metavar="REV", help="Compare with the code at this git revision."),
    ] = None,
    unsafe_fixes: Annotated[
        bool, typer.Option("--unsafe-fixes", help="Include fixes that may change behaviour.")
    ] = False,
    torch_version: Annotated[
        str | None,
        typer.Option(metavar="X.Y", help="The oldest torch that the patch must work with."),
    ] = None,
    protect_files: Annotated[
        ProtectFiles,
        typer.Option(
            envvar="DPFIX_PROTECT_FILES",
            help="How the script is kept from your files. With none, it may change them.",
        ),
    ] = ProtectFiles.AUTO,
    isolated: Annotated[bool, typer.Option("--isolated", help="Read no settings file.")] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Let the runs find the faults and choose the fixes.")
    ] = False,
    diff: Annotated[
        bool, typer.Option("--diff", help="With --repair, standard output is only the patch.")
    ] = False,
    fix: Annotated[
        bool, typer.Option("--fix", help="With --repair, write the patch if it is verified.")
    ] = False,
    max_runs: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most runs that --repair makes.")
    ] = 100,
    time_limit: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="The time limit of all of --repair.")
    ] = 1800,
    as_module: AsModule = False,
    gpus: Gpus = 2,
    gpu_kind: GpuKind = Kind.AUTO,
    python: Python = None,
    output_format: Annotated[Format, typer.Option(help="A table, or JSON.")] = Format.FULL,
) -> None:
    """Check that the patched script gives on N GPUs the results that the original gives on one.

    Unless --repair --fix writes it, the patch stays in memory. The script runs several times,
    and what it writes is set aside.

    Exit status: 0, the patched code runs and matches; 1, it does not; 2, it could not be tested.
    """
    # `dpfix run` has no use for the engine, so it is not imported until here.
    from dpfix.engine.api import Settings, SettingsError
    from dpfix.engine.overrides import Overrides
    from dpfix.engine.projects.git import GitError
    from dpfix.report.style import Style
    from dpfix.transforms.diagnostic import Destination
    from dpfix.verify.json_report import render_json
    from dpfix.verify.patching import OwnFiles, Patcher
    from dpfix.verify.repair import migration, search
    from dpfix.verify.repair.limits import LimitedLaunch
    from dpfix.verify.repair.report import deliver
    from dpfix.verify.revision import read_revision
    from dpfix.verify.table import render_table
    from dpfix.verify.verdict.driver import verdict_for

    if (model is None) != (not inputs):
        _fail("--model and --input need each other")
    if model is not None and as_module:
        _fail("--model takes a file, and imports it within its package; leave out -m")
    if (diff or fix) and not repair:
        _fail("--diff and --fix need --repair; without a run, use dpfix --diff or dpfix --fix")
    if diff and (fix or output_format is Format.JSON):
        _fail(f"choose one of --diff and {'--fix' if fix else '--output-format json'}")
    if to and (model is not None or (repair and to is not To.DDP)):
        other = "--repair" if model is None else "--model"
        _fail(f"{other} cannot be combined with --to {to.value}; run one at a time")
    source = _source_of(script, as_module)
    job = Job(
        script,
        args or [],
        gpus,
        gpu_kind.value,
        steps=steps,
        model=model,
        inputs=inputs or [],
        as_module=as_module,
    )
    overrides = Overrides(
        isolated=isolated,
        unsafe_fixes=unsafe_fixes or (repair and not to) or None,
        assume_wrapped=model is not None,
        torch_version=torch_version,
        to=Destination(to) if to else None,
    )
    try:
        revision = None if against is None else read_revision(against, source)
        stored = overrides.resolve()

        def settings_for(folder: Path) -> Settings:
            is_only_mended = (repair or model) and not to
            return replace(stored(folder), to=None) if is_only_mended else stored(folder)

        own, files = OwnFiles(source, settings_for), revision.files if revision else None
        destination = settings_for(own.folder).to
        if destination is Destination.DDP and gpus < 2:
            _fail("--to ddp needs at least 2 GPUs")
        protection = choose_protection(protect_files.value, str(own.root))
        job = replace(job, protection=protection, project=str(own.root))
        launcher = Launcher(processes_for(_interpreter(python)), timeout, Progress(sys.stderr))
        with ending_on_signals(), launcher as launch:
            if repair:
                limited = LimitedLaunch(launch, max_runs, time_limit)
                outcome = (migration.migrate if to else search.repair)(job, limited, own, files)
                verdict = outcome.verdict
            else:
                verdict = verdict_for(destination, job, launch, Patcher(own), files)
    except GitError as error:
        _fail(f"--against {against}: {error}")
    except (SettingsError, StartError, UnprotectedError) as error:
        _fail(str(error))
    verdict.revision = revision
    if repair:
        with ending_on_signals():
            as_json = output_format is Format.JSON
            if not deliver(outcome, gpus, diff=diff, fix=fix, as_json=as_json):
                raise typer.Exit(2)
    elif output_format is Format.JSON:
        sys.stdout.write(render_json(verdict, gpus))
    else:
        sys.stdout.write(render_table(verdict, gpus, Style.of(sys.stdout)))
    raise typer.Exit(_EXIT_STATUS[verdict.status])


def _source_of(script: str, as_module: bool) -> Path:
    """Return the file to run, or the working folder for a module that the child must find."""
    if as_module:
        if script.endswith(".py") or not all(script.split(".")) or os.sep in script:
            _fail(f"-m takes a module's name, such as pkg.train, not {script}")
        stem = Path(*script.split("."))
        files = (stem / "__main__.py", stem.with_name(f"{stem.name}.py"))
        return next((file for file in files if file.is_file()), Path())
    try:
        Path(script).open("rb").close()
    except OSError as error:
        _fail(f"{script}: {error.strerror}")
    if script.endswith(".ipynb"):
        _fail(f"{script}: notebooks cannot be executed; export it as a script")
    return Path(script)


def _interpreter(python: str | None) -> str:
    if python is None:
        return sys.executable
    if os.path.isdir(python):
        _fail(f"--python {python} is a folder; name the program in it, such as bin/python")
    # Not resolved: a virtual environment's python is a link that must keep its name.
    found = shutil.which(python)
    return os.path.abspath(found) if found else _fail(f"--python {python}: no such program")


def _fail(message: str) -> NoReturn:
    print(f"dpfix: {message}", file=sys.stderr)
    raise typer.Exit(2)
