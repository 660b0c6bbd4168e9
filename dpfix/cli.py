"""The entry point. It imports only the command that is asked for."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

# Each command's module, and its typer app there. Any other first word is a path to check.
_COMMANDS = {
    "explain": ("dpfix.explain_command", "app"),
    "run": ("dpfix.verify.cli", "run_app"),
    "verify": ("dpfix.verify.cli", "verify_app"),
    "batch": ("dpfix.batch.cli", "app"),
    "bot": ("dpfix.bot.cli", "app"),
}
_INTERRUPTED = 130


def dispatch(arguments: Sequence[str]) -> None:
    """Run a command line, and end by raising `SystemExit`."""
    if arguments and arguments[0] in _COMMANDS:
        module, app = _COMMANDS[arguments[0]]
        getattr(import_module(module), app)(arguments[1:], prog_name=f"dpfix {arguments[0]}")
    else:
        import_module("dpfix.check_command").app(arguments, prog_name="dpfix")


def _discard_output() -> None:
    """Drop what is left for standard output, or Python would complain again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text may not fit the terminal
    if not arguments or arguments[0] not in _COMMANDS:
        gc.disable()  # or the collector would scan the whole analysis once the check ends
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
