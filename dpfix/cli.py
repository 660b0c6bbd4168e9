"""The one door to the command line. A command is imported only when it is the one asked for."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

# A command's module, its typer app there, and its line in `dpfix --help`.
COMMANDS = {
    "explain": ("dpfix.explain_command", "app", "Describe a rule, or list them all."),
    "run": ("dpfix.verify.cli", "run_app", "Run a script on several GPUs, real or virtual."),
    "verify": ("dpfix.verify.cli", "verify_app", "Run code before and after its patch."),
    "batch": ("dpfix.batch.cli", "app", "Write a patch for each of many repositories."),
    "bot": ("dpfix.bot.cli", "app", "Review a pull request on GitHub."),
}

_EPILOG = "\n".join(
    [
        "\b\nOther commands, each with its own --help:",
        *(f"  dpfix {name:<8} {summary}" for name, (_, _, summary) in COMMANDS.items()),
        "\nExit status: 0, nothing found or nothing left; 1, findings remain;",
        "2, a usage error, or a file could not be analysed.",
    ]
)
_INTERRUPTED = 130


def dispatch(arguments: Sequence[str]) -> None:
    """Runs a command line, and ends by raising `SystemExit`."""
    if arguments and arguments[0] in COMMANDS:
        module, app, _ = COMMANDS[arguments[0]]
        getattr(import_module(module), app)(arguments[1:], prog_name=f"dpfix {arguments[0]}")
        return
    from dpfix.check_command import everyday_request, run

    if request := everyday_request(arguments):
        sys.exit(run(request))
    from dpfix.check_options import build_app

    build_app(_EPILOG)(arguments, prog_name="dpfix")


def _discard_output() -> None:
    """Python would try to flush it, and complain again, as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text may not fit the terminal
    if not arguments or arguments[0] not in COMMANDS:
        gc.disable()  # the engine collects when that is worth it
    try:
        dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:  # as in `dpfix | head`
        _discard_output()
        sys.exit(1)
    except OSError as error:  # such as a full disk behind standard output
        _discard_output()
        print(f"dpfix: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # spares the collector's last sweep, over memory that is about to be returned
