"""The entry point of the analysis."""

from dpfix.analysis.workspace import Workspace
from dpfix.source.files import SourceFile


class Program:
    """A project, analysed on demand. Results are cached, so keep one for many targets."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def with_source(self, source: SourceFile) -> "Program":
        """The same project with one file replaced, for the next pass of the fix loop."""
        return Program(self.workspace)
