"""A project's files on disk: the `Workspace` that the analysis reads."""

import os
from collections.abc import Sequence
from pathlib import Path

from dpfix.analysis.project.observed import Observed
from dpfix.engine.projects.discovery import walk
from dpfix.engine.projects.roots import shared_folders
from dpfix.observations import Observations
from dpfix.source.errors import SourceError
from dpfix.source.files import SourceFile
from dpfix.source.storage import modules_in, read_document


class Project:
    """Reads each file once, when it is first asked for."""

    def __init__(self, root: Path, observations: Observations | None = None) -> None:
        self.root = root
        self.observed = Observed(observations)
        self._paths: list[Path] | None = None
        self._texts: dict[Path, str] = {}
        self._sources: dict[Path, SourceFile | str] = {}

    def paths(self) -> Sequence[Path]:
        if self._paths is None:
            is_shared = self.root in shared_folders()

            def unrelated(path: Path, is_folder: bool) -> bool:
                # A script in the home folder can import the packages there. The rest is not its.
                at_top = is_shared and is_folder and path.parent == self.root
                return at_top and not os.path.exists(path / "__init__.py")

            self._paths = sorted(m for path in walk(self.root, unrelated) for m in modules_in(path))
        return self._paths

    def text(self, path: Path) -> str:
        if path not in self._texts:
            try:
                self._texts[path] = read_document(path).text
            except SourceError:
                self._texts[path] = ""
        return self._texts[path]

    def load(self, path: Path) -> SourceFile | None:
        try:
            return self.require(path)
        except SourceError:
            return None

    def require(self, path: Path) -> SourceFile:
        """Load a file, or raise `SourceError` with the reason."""
        if path not in self._sources:
            try:
                self._sources[path] = parsed = SourceFile(path, read_document(path))
                self._texts[path] = parsed.text
            except SourceError as error:
                self._sources[path] = str(error)
        source = self._sources[path]
        if isinstance(source, str):
            raise SourceError(source)
        return source

    def drop_trees(self) -> None:
        """Free the syntax trees. The listing and texts are small, and every target needs them."""
        self._sources.clear()
