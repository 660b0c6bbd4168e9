import os
import time

import pytest

from tests.bot.fake_github import FakeGitHub
from tests.bot.workflow import Workflow, new_pull_request


@pytest.fixture(autouse=True)
def sleeps(monkeypatch):
    """The pauses that the bot asked for. None is taken."""
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    return pauses


@pytest.fixture(autouse=True)
def outside_any_real_workflow(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GITHUB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def github(tmp_path):
    with FakeGitHub(new_pull_request(tmp_path / "repo")) as server:
        yield server


@pytest.fixture
def workflow(github, tmp_path):
    return Workflow(github, tmp_path)
