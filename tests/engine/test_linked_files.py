"""Fixes that change other files than their finding's."""

import os
import signal
import sys
from dataclasses import replace
from itertools import permutations

import pytest

from dpfix import check
from dpfix.engine import linking, workers
from dpfix.source.edits import Edit
from dpfix.source.files import SourceFile
from dpfix.transforms.diagnostic import FileEdits, Fix
from tests.toy_rules import IMPORT, SPANNING, as_the_program_sees, calls, diagnostic, make_rule
from tests.workbench import notebook

SHARES = b'share("b.py")\n'


@pytest.fixture
def project(workbench, use_rules):
    use_rules(SPANNING)
    workbench.write(".git/HEAD")
    return workbench


@pytest.fixture
def forks(monkeypatch):
    """Workers that have the toy rules."""
    if sys.platform != "linux":
        pytest.skip("only Linux forks its workers")
    monkeypatch.setattr(workers.threading, "active_count", lambda: 1)


def editing_b(edits):
    """A rule that fixes `f()` by making it `g()`, with `edits(a, b)` elsewhere."""

    def find(target):
        source = target.source
        for call in calls(source, "f"):
            elsewhere = tuple(edits(source, as_the_program_sees(target, "b.py")))
            fix = Fix("safe", "Call g.", (Edit(*source.span(call.func), "g"),), elsewhere)
            yield replace(diagnostic("DPF990", source, call), fix=fix)

    return make_rule("DPF990", find)


def left_by_hand(project, *arguments, **options):
    """The message of the one finding, having checked that nothing is patched."""
    assert project.dpfix("--diff", *arguments, **options).raw == b""
    (finding,) = project.findings("--fix", *arguments, **options)
    assert finding["fix"] is None
    return finding["message"]


def test_every_file_of_a_fix_is_patched(project):
    files = {"a.py": 'share("b.py", "lib/c.py")\n', "b.py": "old\n", "lib/c.py": "x = old, old\n"}
    assert project.fixed_together(files) == {
        "a.py": b'shared("b.py", "lib/c.py")\n',
        "b.py": b"new\n",
        "lib/c.py": b"x = new, new\n",
    }


def test_a_fix_may_leave_its_own_file_alone(project):
    project.write("a.py", 'watch("b.py")\n')
    project.write("b.py", "old\n")
    run = project.dpfix("--fix")
    assert (run.status, project.read("b.py")) == (0, b"new\n")
    assert "DPF921 fix: Rename `old`. It edits `b.py` line 1.\n" in run.err
    assert "Fixed 1; 0 left." in run.err


def test_an_edit_that_two_files_ask_for_is_made_once(project, use_rules):
    use_rules(editing_b(lambda a, b: [FileEdits(b, (Edit(0, 0, "import g\n"),))]))
    fixed = project.fixed_together({"a.py": "f()\n", "b.py": "x\n", "c.py": "f()\n"})
    assert fixed == {"a.py": b"g()\n", "b.py": b"import g\nx\n", "c.py": b"g()\n"}


def test_a_fix_that_collides_in_another_file_waits_whole(project):
    files = {"a.py": 'share("b.py", to="p(old)")', "b.py": "old", "c.py": 'share("b.py", to="q")'}
    assert project.fixed_together(files)["b.py"] == b"p(q)"


def test_many_files_may_each_need_a_pass_of_their_own(project, use_rules):
    use_rules(editing_b(lambda a, b: [FileEdits(b, (Edit(0, 0, f"{a.path.stem}\n"),))]))
    fixed = project.fixed_together({"b.py": "x\n"} | {f"m{n}.py": "f()\n" for n in range(12)})
    assert set(fixed["b.py"].split()) == {b"x", *(b"m%d" % n for n in range(12))}


def test_the_other_file_gets_its_own_fixes_and_those_that_are_uncovered(project):
    files = {"a.py": 'share("b.py", to="pin(2)")\n', "b.py": "pin(old)\nmanual()\n"}
    assert project.fixed_together(files)["b.py"] == f"{IMPORT}moved(moved(2))\nmanual()\n".encode()


def test_a_link_that_appears_in_a_later_pass_is_followed(project):
    files = {"a.py": """share("b.py", to='share("c.py")')""", "b.py": "old", "c.py": "old"}
    fixed = project.fixed_together(files)
    assert (fixed["b.py"], fixed["c.py"]) == (b'shared("c.py")', b"new")


def test_files_may_change_each_other(project):
    fixed = project.fixed_together({"a.py": 'share("b.py"), old', "b.py": 'share("a.py"), old'})
    assert fixed == {"a.py": b'shared("b.py"), new', "b.py": b'shared("a.py"), new'}


def test_a_fix_may_name_its_own_file_or_another_twice(project, use_rules):
    def edits(a, b):
        return [FileEdits(file, (Edit(at, at, "y"),)) for file, at in [(b, 0), (a, 5), (b, 2)]]

    use_rules(editing_b(edits))
    fixed = project.fixed_together({"a.py": "f(), x", "b.py": "x,x"})
    assert fixed == {"a.py": b"g(), yx", "b.py": b"yx,yx"}


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("b.py", lambda word: f"# coding: gbk\r\n'噪声', {word}\r\n\x0c".encode("gbk")),
        ("b.py", lambda word: f"{word}".encode("utf-8-sig")),
        ("b.ipynb", lambda word: notebook("%time x", f"'é'\ny = {word}", ensure_ascii=True)),
    ],
)
def test_the_other_file_keeps_its_bytes(project, name, stored):
    fixed = project.fixed_together({"a.py": f'share("{name}")\n', name: stored("old")})
    assert fixed[name] == stored("new")


def test_the_other_file_keeps_its_comments(project, use_rules):
    use_rules(editing_b(lambda a, b: [FileEdits(b, (Edit(0, len(b.text) - 1, "y"),))]))
    fixed = project.fixed_together({"a.py": "f()\n", "b.py": "x(  # why\n)\n"})
    assert fixed["b.py"] == b"# why\ny\n"


def test_a_fix_that_breaks_the_other_file_is_withdrawn_from_all(project):
    files = {"a.py": b'share("b.py", to="(")\n', "b.py": "old\ndrop()\n"}
    assert project.fixed_together(files) == {"a.py": files["a.py"], "b.py": b"old\n"}
    assert "this rule's fix would not compile" in left_by_hand(project)


def test_a_fix_made_for_another_version_of_a_file_is_withdrawn(project, use_rules):
    use_rules(editing_b(lambda a, b: [FileEdits(SourceFile(b.path, "z"), (Edit(0, 1, "y"),))]))
    project.write("a.py", "f()\n")
    project.write("b.py", "x\n")
    assert "outdated version" in left_by_hand(project)


def test_a_fix_that_the_other_encoding_cannot_hold_is_withdrawn(project):
    project.write("a.py", 'share("b.py", to="网")\n')
    project.write("b.py", "# coding: latin-1\nold\n")
    message = left_by_hand(project)
    assert "`b.py`" in message
    assert "the fix needs '网'" in message


@pytest.mark.parametrize("arguments", [["a.py"], ["--exclude", "b.py"]])
def test_a_fix_that_needs_a_file_which_is_no_target_is_advice(project, arguments):
    project.write("a.py", SHARES)
    project.write("b.py", "old\n")
    assert "it changes `b.py`, which is not among the files" in left_by_hand(project, *arguments)
    assert project.findings(*arguments)[0]["fix"] is None
    assert (project.read("a.py"), project.read("b.py")) == (SHARES, b"old\n")


def test_standard_input_changes_no_other_file(project):
    project.write("b.py", "old\n")
    run = project.dpfix("--fix", "--stdin-filename", "a.py", stdin=SHARES + b"drop()\n")
    assert (run.status, run.raw, project.read("b.py")) == (1, SHARES, b"old\n")
    assert "`b.py`" in run.err


def tripping(action, word):
    def trip(target):
        if target.source.text.startswith(word):
            action()
        return []

    return make_rule("DPF990", trip)


@pytest.mark.parametrize("patch", [True, False])
def test_a_fix_that_needs_a_skipped_file_is_advice(project, use_rules, patch):
    use_rules(SPANNING, tripping(lambda: 1 / 0, "old"))
    project.write("a.py", SHARES)
    project.write("b.py", "old\n")
    result = check(["."], cwd=project.root, patch=patch)
    assert ([file.path for file in result.skipped], result.patch) == (["b.py"], b"")
    assert "`b.py`, which could not be checked" in result.findings[0].advice


@pytest.mark.parametrize("action", [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_a_failure_among_linked_files_costs_only_their_links(project, use_rules, forks, action):
    use_rules(SPANNING, tripping(action, "new"))
    for folder in "xy":  # two groups, so that each goes to a worker
        project.write(f"{folder}/a.py", SHARES + b"drop()\n")
        project.write(f"{folder}/b.py", "old\n")
    result = check(["."], cwd=project.root, jobs=2)
    assert (result.skipped, [file.patched for file in result.files if file.patch]) == (
        (),
        [SHARES, SHARES],
    )
    assert "`x/b.py`, which could not be checked with this file" in result.remaining[0].advice


def test_a_silenced_or_baselined_finding_changes_no_file(project):
    project.write("a.py", SHARES)
    project.write("b.py", "old\npin(1)\n")
    project.dpfix("--write-baseline", "known.json")
    project.write("c.py", 'share("b.py")  # dpfix: ignore\n')
    run = project.dpfix("--diff", "--baseline", "known.json")
    assert (run.status, run.raw) == (0, b"")

    project.write("d.py", SHARES)
    assert project.dpfix("--fix", "--baseline", "known.json").status == 0
    assert (project.read("a.py"), project.read("b.py")) == (SHARES, b"new\npin(1)\n")


def test_an_unsafe_fix_waits_for_its_flag(project):
    files = {"a.py": b'share("b.py", safety="unsafe")', "b.py": b"old"}
    assert project.fixed_together(files) == files
    assert project.fixed_together(files, "--unsafe-fixes")["b.py"] == b"new"


def test_each_file_keeps_its_own_settings_and_project(project, use_rules):
    roots = set()

    def watch(target):
        roots.add((target.source.path.name, target.program.workspace.root.name))
        return []

    use_rules(SPANNING, make_rule("DPF990", watch))
    project.write("lib/pyproject.toml", "[tool.dpfix]\nunsafe-fixes = true")
    fixed = project.fixed_together({"a.py": 'share("lib/b.py"), risky()', "lib/b.py": "risky(old)"})
    assert fixed == {"a.py": b'shared("lib/b.py"), risky()', "lib/b.py": b"careful(new)"}
    assert roots == {("a.py", "project"), ("b.py", "lib")}


@pytest.mark.parametrize(
    ("settings", "objection"),
    [
        ("", "allow no unsafe fix"),
        ('unsafe-fixes = true\nignore = ["DPF921"]', "leave out DPF921"),
        ('unsafe-fixes = true\ntorch-version = "1.4"', "name an older torch"),
    ],
)
def test_a_file_gets_no_edit_that_its_settings_forbid(project, settings, objection):
    project.write("pyproject.toml", "[tool.dpfix]\nunsafe-fixes = true")
    project.write("lib/pyproject.toml", f"[tool.dpfix]\n{settings}")
    project.write("a.py", 'share("lib/b.py", safety="unsafe")')
    project.write("lib/b.py", "old")
    assert f"`lib/b.py`, whose settings {objection}" in left_by_hand(project)


def test_the_result_depends_on_neither_processes_nor_order(project, forks):
    project.write("a.py", 'share("b.py", to="p(old)")\npin(1)\n')
    project.write("b.py", "old\n")
    project.write("c.py", """share("b.py", "d.py", to='share("e.py")')\n""")
    for name in ("d.py", "e.py", "y.py"):
        project.write(name, "old\n")
    project.write("x.py", 'watch("y.py")\n')
    expected = check(["."], cwd=project.root)
    assert [len(group) for group in expected.groups] == [5, 2]
    for jobs, names in enumerate(permutations(["a.py", "b.py", "c.py"]), start=1):
        targets = ["y.py", *names, "e.py", "d.py", "x.py"]
        assert check(targets, cwd=project.root, jobs=jobs) == expected


def test_only_linked_files_are_checked_a_second_time(project, monkeypatch):
    def spy(tasks, *others):
        rounds.append([[job.name for job in task.jobs] for task in tasks])
        return workers.run_tasks(tasks, *others)

    monkeypatch.setattr(linking, "run_tasks", spy)
    project.write("b.py", "old")
    project.write("c.py", "pin(1)")
    rounds = []
    check(["."], cwd=project.root)
    assert rounds == [[["b.py"], ["c.py"]]]

    project.write("a.py", SHARES)
    rounds = []
    check(["."], cwd=project.root)
    assert rounds[1:] == [[["a.py", "b.py"]]]
