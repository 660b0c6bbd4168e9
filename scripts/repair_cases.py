"""Runs `dpfix verify --repair --fix` on a copy of each case in some folders, and counts results.

A case is a script, or a folder with `main.py`. It is repaired if the command exits 0 and the
case then passes on 2 virtual GPUs, with its assertions.
"""

import argparse
import ast
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.source.edits import Edit, apply_edits
from dpfix.source.files import SourceFile

Change = Callable[[SourceFile], Iterator[Edit]]
_MARK = "  # was an assertion"


def without_assertions(source: SourceFile) -> Iterator[Edit]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Assert):
            start, end = source.span(node)
            yield from (Edit(start, start + len("assert "), ""), Edit(end, end, _MARK))


def with_assertions(source: SourceFile) -> Iterator[Edit]:
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Expr):
            start, end = source.span(node)
            if source.text.startswith(_MARK, end):
                yield Edit(start, start, "assert ")


def hidden_forward(source: SourceFile) -> Iterator[Edit]:
    """Each forward gets another name, and is reached by a name that is computed."""
    for cls in (node for node in ast.walk(source.tree) if isinstance(node, ast.ClassDef)):
        for method in cls.body:
            if isinstance(method, ast.FunctionDef) and method.name == "forward":
                if not method.decorator_list:
                    name, indent = f"run_{cls.name}", " " * method.col_offset
                    start = source.span(method)[0]
                    stub = (
                        "def forward(self, *args, **kwargs):\n"
                        f"{indent}    return getattr(self, {_computed(name)})(*args, **kwargs)\n\n"
                    )
                    yield Edit(start, start + len("def forward"), f"{stub}{indent}def {name}")


def hidden_classes(source: SourceFile) -> Iterator[Edit]:
    """Each class of the case is built by a name that is computed."""
    trees = [ast.parse(path.read_bytes()) for path in source.path.parent.glob("*.py")]
    classes = {node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Call) and (name := getattr(node.func, "id", "")) in classes:
            this_module = "__import__('sys').modules[__name__]"
            yield Edit(*source.span(node.func), f"getattr({this_module}, {_computed(name)})")


def hidden_torch(source: SourceFile) -> Iterator[Edit]:
    """The wrapper, the base class and the layers are reached by names that are computed."""
    for node in ast.walk(source.tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "nn":
            yield Edit(*source.span(node), f"getattr(nn, {_computed(node.attr)})")


def _computed(name: str) -> str:
    return f"bytes.fromhex('{name.encode().hex()}').decode()"


_CHANGES: dict[str, Change] = {
    "assertions": without_assertions,
    "forward": hidden_forward,
    "classes": hidden_classes,
    "torch": hidden_torch,
}


def rewrite(folder: Path, change: Change) -> None:
    for path in folder.rglob("*.py"):
        source = SourceFile(path, path.read_text())
        path.write_text(apply_edits(source.text, change(source)))


def try_case(hidden: list[str], case: Path) -> tuple[str, str]:
    """The result, and what dpfix printed."""
    with TemporaryDirectory() as name:
        folder, script = Path(name), "main.py" if case.is_dir() else case.name
        if case.is_dir():
            shutil.copytree(case, folder, dirs_exist_ok=True)
        else:
            shutil.copy(case, folder)
        for part in hidden:
            rewrite(folder, _CHANGES[part])

        def dpfix(*arguments: str) -> subprocess.CompletedProcess[str]:
            command = [sys.executable, "-m", "dpfix", *arguments, "--gpu-kind=virtual-cpu", script]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)

        repair = dpfix("verify", "--repair", "--fix")
        result = f"exit {repair.returncode}" if repair.returncode else "repaired"
        if not repair.returncode and "assertions" in hidden:
            rewrite(folder, with_assertions)
            result = "WRONGLY VERIFIED" if dpfix("run").returncode else result
        return result, repair.stdout + repair.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--hide", nargs="+", choices=_CHANGES, default=[])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names")
    parser.add_argument("--verbose", action="store_true", help="show what is not repaired")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    cases = [
        case
        for folder in options.folders
        for case in sorted(folder.iterdir())
        if case.suffix == ".py" or (case / "main.py").exists()
        if any(part in case.name for part in options.only)
    ]
    results: Counter[str] = Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        tried = pool.map(partial(try_case, options.hide), cases)
        for case, (result, printed) in zip(cases, tried, strict=True):
            results[result] += 1
            if result != "repaired":
                print(
                    f"{result}: {case.name}",
                    printed * options.verbose,
                    sep="\n" * options.verbose,
                    flush=True,
                )
    print(f"of {len(cases)}:", ", ".join(f"{n} {result}" for result, n in results.most_common()))


if __name__ == "__main__":
    main()
