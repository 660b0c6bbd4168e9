"""`--against`: the code as it was at a git revision."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.engine.projects.git import Git, GitError
from dpfix.engine.projects.paths import real_path


@dataclass(frozen=True)
class Revision:
    name: str
    commit: str
    files: dict[str, bytes]
    """The Python files that are no longer as they were, by real path."""


def read_revision(name: str, script: Path) -> Revision:
    """Read the files that differ at a revision. Raise `GitError` with a reason for the user."""
    script = real_path(script)
    git = Git(script if script.is_dir() else script.parent)
    root = real_path(Path(git.run("rev-parse", "--show-toplevel")))
    commit = git.query("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    if commit is None:
        raise GitError("no such revision")
    with TemporaryDirectory(prefix="dpfix-") as folder:
        git.export(commit, Path(folder), lambda path: path.endswith(".py") or root / path == script)
        stored = (path for path in Path(folder).rglob("*") if path.is_file())
        then = {root / path.relative_to(folder): path.read_bytes() for path in stored}
    if script.is_file() and script not in then:
        raise GitError(f"{script.name} is not in that revision")
    files = {
        str(path): data
        for path, data in then.items()
        if not path.is_file() or path.read_bytes() != data
    }
    return Revision(name, commit, files)
