"""Measures dpfix on one connected project, against a bare `ast.parse` of all of it.

    python benchmarks/project.py PROJECT [TARGET ...]

Each target is a file or a folder within the project, and is checked on its own. Nothing is written.
"""

import argparse
import compileall
from functools import partial
from pathlib import Path

from speed import BARE_PARSE, DPFIX, best_of, cost_of, table

import dpfix


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("project", type=Path)
    parser.add_argument("targets", nargs="*", default=["."])
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the best of")
    options = parser.parse_args()
    compileall.compile_dir(Path(dpfix.__file__).parent, quiet=1)
    folder = options.project
    files = [str(path.relative_to(folder)) for path in folder.rglob("*.py")]
    commands = {"ast.parse": [*BARE_PARSE, *files]}
    commands |= {target: [*DPFIX, target] for target in options.targets}
    costs = best_of(options.repeats, commands, partial(cost_of, folder=folder))
    print(*table(f"dpfix -j 1 --diff, in a project of {len(files):,} files", costs), sep="\n")


if __name__ == "__main__":
    main()
