from pathlib import Path

import pytest

from dpfix.batch import runner
from tests.batch.repo import BROKEN, model, write_files

NAMES = ["a", "b", "c"]


class Spy:
    def __init__(self, check):
        self._check = check
        self.analysed = []
        self.interrupt_at = None

    def __call__(self, paths, *arguments, **options):
        if paths[0].name == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        self.analysed.append(paths[0].name)
        return self._check(paths, *arguments, **options)


@pytest.fixture
def spy(batch, monkeypatch):
    for name in NAMES:
        write_files(name, {"net.py": BROKEN})
    spy = Spy(runner.check)
    monkeypatch.setattr(runner, "check", spy)
    return spy


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one(batch, spy):
    spy.interrupt_at = "b"
    result = batch(*NAMES)
    assert result.exit_code == 130
    assert "same command" in result.stderr

    batch(*NAMES)
    assert spy.analysed == NAMES
    batch.out = Path("unbroken")
    batch(*NAMES)
    assert outputs(Path("out")) == outputs(Path("unbroken"))


@pytest.mark.parametrize(
    "change",
    [
        {"b/net.py": BROKEN + model("Second")},
        {"b/new.py": ""},
        {"b/pyproject.toml": "[tool.dpfix]\nassume-wrapped = true\n"},
        {"out/b.patch": None},
        {"out/.state/b.json": '{"version": 1, "inp'},
        {"out/.state/b.json": '{"version": 2}'},
    ],
)
def test_only_a_repository_whose_result_is_in_doubt_is_done_again(batch, spy, change):
    batch(*NAMES)
    write_files(".", change)
    batch(*NAMES)
    assert spy.analysed == [*NAMES, "b"]


def test_other_options_do_everything_again(batch, spy):
    batch(*NAMES)
    batch(*NAMES, "--unsafe-fixes")
    assert spy.analysed == NAMES * 2
