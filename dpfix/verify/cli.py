"""`dpfix run` and `dpfix verify`."""

import os
import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from dpfix.verify.launch import Launcher, run_attached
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


class Format(StrEnum):
    FULL = "full"
    JSON = "json"


Script = Annotated[str, typer.Argument(metavar="SCRIPT", show_default=False)]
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
    gpus: Gpus = 2,
    gpu_kind: GpuKind = Kind.AUTO,
    python: Python = None,
) -> None:
    """Execute a script, as it is, on N GPUs: real ones if there are enough, else virtual ones.

    Everything after SCRIPT goes to the script. Exits as the script does.
    """
    args = args or []
    job = Job(_readable(script), args[1:] if args[:1] == ["--"] else args, gpus, gpu_kind.value)
    try:
        status = run_attached(_interpreter(python), job)
    except OSError as error:
        _fail(f"cannot start {python or sys.executable}: {error.strerror}")
    raise typer.Exit(status)


@verify_app.command(context_settings=_HELP)
def verify(
    script: Script,
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARG...]")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="Test one class of SCRIPT, such as 'Net(16, 64)'."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="EXPR", help="An argument for --model. Repeat for more."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after N DataParallel calls.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="The time limit of each run.")
    ] = 300,
    unsafe_fixes: Annotated[
        bool, typer.Option("--unsafe-fixes", help="Include fixes that may change behaviour.")
    ] = False,
    gpus: Gpus = 2,
    gpu_kind: GpuKind = Kind.AUTO,
    python: Python = None,
    output_format: Annotated[Format, typer.Option(help="A table, or JSON.")] = Format.FULL,
) -> None:
    """Execute a script before and after its patch, and compare the numbers.

    The patch stays in memory. The script runs several times.

    Exit status: 0, the patched code runs and matches; 1, it does not; 2, it could not be tested.
    """
    # `dpfix run` has no use for the engine, so it is not imported until here.
    from dpfix.engine.api import SettingsError
    from dpfix.engine.overrides import Overrides
    from dpfix.report.style import Style
    from dpfix.verify.patching import Patcher
    from dpfix.verify.render import render_json, render_table
    from dpfix.verify.round_trip import round_trip

    if (model is None) != (not inputs):
        _fail("--model and --input need each other")
    job = Job(
        _readable(script),
        args or [],
        gpus,
        gpu_kind.value,
        steps=steps,
        model=model,
        inputs=inputs or [],
    )
    overrides = Overrides(unsafe_fixes=unsafe_fixes or None, assume_wrapped=model is not None)
    try:
        patcher = Patcher(Path(script), overrides.resolve())
        verdict = round_trip(job, Launcher(_interpreter(python), timeout), patcher)
    except SettingsError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"cannot start {python or sys.executable}: {error.strerror}")
    if output_format is Format.JSON:
        sys.stdout.write(render_json(verdict, gpus))
    else:
        sys.stdout.write(render_table(verdict, gpus, Style.of(sys.stdout)))
    raise typer.Exit(_EXIT_STATUS[verdict.status])


def _readable(script: str) -> str:
    try:
        Path(script).open("rb").close()
    except OSError as error:
        _fail(f"{script}: {error.strerror}")
    if script.endswith(".ipynb"):
        _fail(f"{script}: notebooks cannot be executed; export it as a script")
    return script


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
