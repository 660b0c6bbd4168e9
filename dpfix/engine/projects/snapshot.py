"""A temporary copy of the files that dpfix reads, to analyse a commit without a checkout."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from dpfix.engine.projects.discovery import SUFFIXES, walk
from dpfix.engine.projects.git import Git
from dpfix.engine.projects.paths import real_path
from dpfix.engine.settings import SettingsError, load_settings

_CONFIG = "pyproject.toml"


@contextmanager
def empty_snapshot() -> Iterator[Path]:
    with TemporaryDirectory(prefix="dpfix-") as folder:
        # The marker ends the search for a project's root and for its settings.
        Path(folder, ".git").mkdir()
        yield real_path(Path(folder))


def copy_commit(git: Git, commit: str, snapshot: Path) -> None:
    git.export(commit, snapshot, is_input)
    if baselines := set(_baselines(snapshot)):
        git.export(commit, snapshot, lambda path: Path(path) in baselines)


def copy_folder(folder: Path, snapshot: Path) -> None:
    code = [path.relative_to(folder) for path in walk(folder, lambda path, is_folder: False)]
    configs = {parent / _CONFIG for path in code for parent in path.parents}
    _copy([*code, *configs, Path(_CONFIG)], folder, snapshot)
    _copy(_baselines(snapshot), folder, snapshot)


def is_input(path: str) -> bool:
    """Tell whether a file is code, settings, or the marker of a committed virtual environment."""
    return path.endswith(SUFFIXES) or PurePosixPath(path).name in (_CONFIG, "pyvenv.cfg")


def _copy(paths: Iterable[Path], folder: Path, snapshot: Path) -> None:
    for path in paths:
        source = folder / path
        if source.is_file() and real_path(source) == source:
            (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, snapshot / path)


def _baselines(snapshot: Path) -> Iterator[Path]:
    for config in list(snapshot.rglob(_CONFIG)):
        with suppress(SettingsError):  # The analysis reports it, if it matters.
            baseline = load_settings(config.parent).baseline
            if baseline and real_path(baseline).is_relative_to(snapshot):
                yield real_path(baseline).relative_to(snapshot)
