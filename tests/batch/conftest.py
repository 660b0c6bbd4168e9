import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dpfix.batch.cli import app
from tests.batch.repo import ISOLATED_GIT


class Batch:
    """Runs `dpfix batch --out out` in the test's own folder."""

    out = Path("out")

    def __call__(self, *arguments):
        arguments = ["--out", str(self.out), *map(str, arguments)]
        return CliRunner().invoke(app, arguments, env=ISOLATED_GIT, catch_exceptions=False)

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def column(self, field):
        return {entry["name"]: entry[field] for entry in self.summary["repositories"]}


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Batch()
