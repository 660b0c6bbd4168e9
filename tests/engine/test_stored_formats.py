"""Files that users stored with a release keep their meaning."""

import json
from pathlib import Path

import pytest

from dpfix.batch.reports import render_page, render_summary
from dpfix.batch.resume import Journal

STORED = Path(__file__).parent / "stored"
CARD = Path(__file__).parents[2] / "corpus/fix/card.py"


@pytest.fixture
def project(workbench):
    workbench.write("card.py", CARD.read_bytes())
    return workbench


def test_a_version_1_baseline_still_knows_its_findings(project):
    assert project.codes()
    assert project.codes("--baseline", STORED / "baseline-1.json") == []


def test_version_1_settings_still_apply(project):
    project.write("third_party/card.py", CARD.read_bytes())
    project.write("dpfix.toml", (STORED / "settings-1.toml").read_bytes())
    assert project.codes("--config", "dpfix.toml") == ["DPF301", "DPF101", "DPF101"]


def test_version_1_batch_state_gives_the_summary_that_it_gave_then(workbench):
    state = (STORED / "batch-state-1.json").read_bytes()
    workbench.write(".state/lab.json", state)
    workbench.write("lab.patch", (STORED / "batch-1.patch").read_bytes())
    outcome = Journal(workbench.root).recall("lab", json.loads(state)["inputs"])
    assert render_summary([outcome]) == (STORED / "summary-1.json").read_text()
    assert "Needs a person (1)" in render_page([outcome])


def test_settings_from_a_later_release_are_refused_by_their_version(project):
    project.write("pyproject.toml", "[tool.dpfix]\nversion = 2\nnew-key = 1")
    run = project.dpfix()
    assert run.status == 2
    assert "settings version 2, but this dpfix reads 1" in run.err
