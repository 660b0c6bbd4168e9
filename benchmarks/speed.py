"""Measures dpfix on paritybench: beside other tools, at start-up, and as the code grows.

    python benchmarks/speed.py PARITYBENCH/generated [--torchfix PATH]

pyupgrade and ruff are looked for beside this Python and on PATH. torchfix pins an old libcst, so it
needs an environment of its own. Every run gets a fresh copy of the files. Needs Linux or macOS.
"""

import argparse
import compileall
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from pathlib import Path

import dpfix

DPFIX = [sys.executable, "-m", "dpfix", "-j", "1", "--diff"]
BARE_PARSE = [
    sys.executable,
    "-Wignore",
    "-c",
    "import ast, sys\nfor name in sys.argv[1:]: ast.parse(open(name, 'rb').read())",
]
SMALL_MODEL = """\
import torch
import torch.nn as nn

device = torch.device("cuda:0")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = [nn.Linear(4, 4) for _ in range(2)]
        self.scale = torch.ones(4)

    def forward(self, x):
        x = x + torch.zeros(4).to(device)
        return sum(head(x) for head in self.heads) * self.scale
"""

Files = dict[str, bytes]


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float


def sample(folder: Path, lines: int) -> Files:
    """Take files in name order until they hold `lines` lines. A small folder is used repeatedly."""
    paths = sorted(folder.glob("*.py"))
    if not paths:
        sys.exit(f"{folder} holds no Python files")
    files: Files = {}
    for number, path in zip(count(), cycle(paths)):
        if lines <= 0:
            break
        data = files[f"{path.stem}_{number}.py"] = path.read_bytes()
        lines -= data.count(b"\n") or 1
    return files


def line_count(files: Files) -> int:
    return sum(data.count(b"\n") for data in files.values())


def run_once(command: Sequence[str], files: Files) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        return cost_of([*command, *files], Path(folder))


def cost_of(command: Sequence[str], folder: Path) -> Cost:
    """Run a command. CPU time includes its child processes, and memory is that of the largest."""
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        log = errors.read().decode(errors="replace")
    # A tool that gave up would look fast.
    if process.returncode not in (0, 1) or "Traceback" in log:
        print(
            f"warning: exit {process.returncode} from {command[:6]}: {log[-300:]}", file=sys.stderr
        )
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss * bytes_per_unit / 1e6)


def best_of(
    repeats: int, commands: dict[str, list[str]], run: Callable[[list[str]], Cost]
) -> dict[str, Cost]:
    """Run each command several times, in turns, so that a busy spell falls on all of them."""
    rounds = [{name: run(command) for name, command in commands.items()} for _ in range(repeats)]
    return {
        name: min((costs[name] for costs in rounds), key=lambda cost: cost.cpu_seconds)
        for name in commands
    }


def table(title: str, costs: dict[str, Cost]) -> Iterator[str]:
    base = next(iter(costs.values()))
    yield f"\n{title}\n"
    yield "| | CPU s | Ratio | Wall s | Peak MB |\n| --- | ---: | ---: | ---: | ---: |"
    for name, cost in costs.items():
        ratio = cost.cpu_seconds / base.cpu_seconds
        yield (
            f"| {name} | {cost.cpu_seconds:.2f} | {ratio:.2f} | {cost.wall_seconds:.2f} "
            f"| {cost.peak_megabytes:.0f} |"
        )


def find_tool(name: str) -> str | None:
    path = shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    if path is None:
        print(f"warning: {name} was not found, and is left out", file=sys.stderr)
    return path and os.path.abspath(path)


def side_by_side(options: argparse.Namespace) -> Iterator[str]:
    files = sample(options.folder, options.lines)
    commands = {"ast.parse": BARE_PARSE, "dpfix -j 1 --diff": DPFIX}
    if pyupgrade := find_tool("pyupgrade"):
        commands["pyupgrade"] = [pyupgrade, "--py311-plus"]
    if ruff := find_tool("ruff"):
        commands["ruff check"] = [ruff, "check", "--isolated", "--no-cache"]
    costs = best_of(options.repeats, commands, partial(run_once, files=files))
    if torchfix := find_tool(options.torchfix):
        costs["torchfix (one run)"] = run_once([torchfix, "-j", "1"], files)
    yield from table(f"Side by side: {line_count(files):,} lines in {len(files)} files", costs)


def start_up(options: argparse.Namespace) -> Iterator[str]:
    commands = {
        "import libcst, typer": [sys.executable, "-c", "import libcst, typer"],
        "dpfix --diff": [sys.executable, "-m", "dpfix", "--diff"],
    }
    run = partial(run_once, files={"model.py": SMALL_MODEL.encode()})
    costs = best_of(5 * options.repeats, commands, run)
    yield from table("Start-up: one small file with three faults", costs)


def scaling(options: argparse.Namespace) -> Iterator[str]:
    """Compare a sample with ten copies of it, so that only the amount of code differs."""
    small = sample(options.folder, options.lines)
    large = {f"copy{copy}_{name}": data for copy in range(10) for name, data in small.items()}
    costs = {f"{line_count(files):,} lines": run_once(DPFIX, files) for files in (small, large)}
    yield from table("Scaling and memory: dpfix -j 1 --diff", costs)


def main() -> None:
    parts = {"side-by-side": side_by_side, "start-up": start_up, "scaling": scaling}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a folder of Python files")
    parser.add_argument("--lines", type=int, default=100_000, help="the size of the sample")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the best of")
    parser.add_argument("--torchfix", default="torchfix", help="torchfix's executable")
    parser.add_argument("--only", choices=parts, action="append", help="run only this part")
    options = parser.parse_args()
    # As an install would. Otherwise a checkout may compile dpfix again on every run.
    compileall.compile_dir(Path(dpfix.__file__).parent, quiet=1)
    print(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    for name in options.only or parts:
        print(*parts[name](options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
