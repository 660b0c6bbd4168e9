"""Which files are a target's context, and how long they are kept."""

import pytest

from dpfix import check
from dpfix.engine import memory
from dpfix.engine.projects import roots
from dpfix.engine.projects.roots import RootFinder
from dpfix.engine.projects.workspace import Project
from tests.toy_rules import make_rule


def root_of(workbench, folder, cwd=".."):
    finder = RootFinder((workbench.root / cwd).resolve() / "elsewhere", [])
    return finder.root_of(workbench.root / folder).relative_to(workbench.root).as_posix()


@pytest.mark.parametrize(
    ("files", "folder", "root"),
    [
        ([".git/HEAD", "a/b/m.py"], "a/b", "."),
        ([".git/HEAD", "a/pyproject.toml", "a/b/m.py"], "a/b", "a"),
        ([".git/HEAD", "ops/setup.py", "ops/m.py"], "ops", "."),
        (["a/pkg/__init__.py", "a/pkg/sub/__init__.py"], "a/pkg/sub", "a"),
        (["train.py", "models/m.py"], "models", "."),
        (["train.py", "src/nets/m.py"], "src/nets", "."),
        (["a/b/m.py"], "a/b", "a/b"),
        (["stray.py", "a/m.py", "other/.git/HEAD"], "a", "a"),
    ],
)
def test_the_root(workbench, files, folder, root):
    for name in files:
        workbench.write(name)
    assert root_of(workbench, folder) == root


def test_the_working_folder_is_the_root_only_if_it_is_small(workbench, monkeypatch):
    for name in ("a/m.py", "b/m.py", "c/m.py"):
        workbench.write(name)
    top = workbench.root
    assert RootFinder(top, []).root_of(top / "a") == top
    monkeypatch.setattr(roots, "_MAX_GUESSED_SIZE", 3)
    assert RootFinder(top, []).root_of(top / "a") == top / "a"


def test_the_home_folder_is_not_crawled(workbench, monkeypatch):
    home = workbench.root
    monkeypatch.setenv("HOME", str(home))
    for name in (".git/HEAD", "m.py", "pkg/__init__.py", "work/other.py"):
        workbench.write(name)
    assert RootFinder(home, []).root_of(home / "work") == home / "work"
    assert Project(home).paths() == [home / "m.py", home / "pkg/__init__.py"]


def test_unreadable_context_is_absent_and_no_error(workbench):
    project = Project(workbench.root)
    bad, missing = workbench.write("bad.py", "def f(:"), workbench.root / "missing.py"
    assert (project.load(bad), project.text(bad)) == (None, "def f(:")
    assert (project.load(missing), project.text(missing)) == (None, "")


@pytest.mark.parametrize(("budget", "kept"), [(1_000_000, True), (1, False)])
def test_the_analysis_is_shared_until_it_outgrows_the_budget(
    workbench, use_rules, monkeypatch, budget, kept
):
    programs = []

    def watch(target):
        assert target.program.workspace.load(target.source.path) is target.source
        programs.append(target.program)
        return []

    use_rules(make_rule("DPF990", watch))
    monkeypatch.setattr(memory, "BUDGET", budget)
    monkeypatch.setattr("threading.active_count", lambda: 2)  # so that no worker is forked
    for number in range(4):
        workbench.write(f"m{number}.py", "x = 1\n" * 100 ** min(number, 1) * 10)
    assert not check(["."], cwd=workbench.root).skipped
    assert (programs[0] is programs[-1]) == kept
