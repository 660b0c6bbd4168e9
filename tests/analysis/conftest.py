"""`reveal(expression)` in a snippet tells a test what the analysis believes about it."""

from pathlib import Path
from textwrap import dedent

import pytest

from dpfix.analysis.domain.values import force
from dpfix.analysis.libraries.registry import models
from dpfix.analysis.program import Program
from dpfix.engine.projects.workspace import Project
from tests.rules.snippets import HEADER, model


@models("builtins.reveal")
def _reveal(frame, call):
    return call.arguments.first


class Reveal:
    def __init__(self, root: Path):
        self.root = root

    def load(self, source):
        (self.root / "model.py").write_text(source)
        program = Program(Project(self.root))
        return program, program.file(self.root / "model.py")

    def in_forward(self, forward, *arguments, **parts):
        """Takes what `snippets.model` takes."""
        program, file = self.load(model(forward, *arguments, **parts))
        (net,) = (cls for cls in file.classes if cls.name == "Net")
        return self._revealed(program.forward(net).facts)

    def in_script(self, script):
        program, file = self.load(HEADER + dedent(script))
        return self._revealed(program.setup(file, is_script=True))

    def _revealed(self, facts):
        (event,) = facts.of("builtins.reveal")
        return force(event.result)


@pytest.fixture
def reveal(tmp_path):
    return Reveal(tmp_path)
