import gc
import multiprocessing.process
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpfix import check
from dpfix.engine import memory, workers
from tests.toy_rules import calls, make_rule


@pytest.fixture
def many(toy, monkeypatch):
    """Twelve files, and workers that are forked, so that they have the toy rules."""
    if sys.platform != "linux":
        pytest.skip("only Linux forks its workers")
    monkeypatch.setattr(workers.threading, "active_count", lambda: 1)
    for number in range(12):
        toy.write(f"part{number % 3}/m{number}.py", f"pin({number})\n" + "manual()\n" * number)
    return toy


def faulty(action):
    def trip(target):
        if calls(target.source, "trip"):
            action()
        return []

    return make_rule("DPF990", trip)


@pytest.mark.parametrize("mode", [["--diff"], ["--output-format", "json"]])
def test_output_does_not_depend_on_jobs(many, mode):
    many.write("bad.py", "def f(:")
    assert many.dpfix("-j", "1", *mode) == many.dpfix("-j", "3", *mode)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_bug_in_a_rule_costs_one_file(many, use_rules, jobs):
    use_rules(faulty(lambda: 1 / 0))
    many.write("part1/bad.py", "trip()")
    result = check(["."], cwd=many.root, jobs=jobs)
    (skipped,) = result.skipped
    assert skipped.reason.startswith("a bug in dpfix: ZeroDivisionError: division by zero")
    assert (skipped.path, len(result.files)) == ("part1/bad.py", 12)


def test_endless_recursion_costs_one_file(many, use_rules):
    def recurse():
        return next(recurse() for _ in range(1))

    use_rules(faulty(recurse))
    many.write("bad.py", "trip()")
    result = check(["."], cwd=many.root, jobs=2)
    assert "too deep to analyse" in result.skipped[0].reason
    assert len(result.files) == 12


def test_each_dead_worker_costs_one_file(many, use_rules):
    use_rules(faulty(lambda: os.kill(os.getpid(), signal.SIGKILL)))
    for part in range(3):
        many.write(f"part{part}/bad.py", "trip()")
    result = check(["."], cwd=many.root, jobs=2)
    assert [file.path for file in result.skipped] == [f"part{part}/bad.py" for part in range(3)]
    assert "died (Killed)" in result.skipped[0].reason
    assert len(result.files) == 12


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_full_worker_is_replaced_and_nothing_is_lost(many, use_rules, monkeypatch, jobs):
    def sign(target):
        many.write(f"process-{os.getpid()}")
        return []

    expected = check(["."], cwd=many.root)
    use_rules(make_rule("DPF990", sign))
    monkeypatch.setattr(memory, "BUDGET", 1)
    assert check(["."], cwd=many.root, jobs=jobs) == expected
    assert len(list(many.root.glob("process-*"))) > jobs


def test_one_process_does_the_work_if_no_other_can_start(many, monkeypatch):
    def refuse(process):
        raise OSError("no more processes")

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", refuse)
    assert len(check(["."], cwd=many.root, jobs=2).files) == 12


def test_workers_are_spawned_when_there_are_threads(workbench):
    workbench.write("a.py", "x = 1")
    workbench.write("b.py", "def f(:")
    with ThreadPoolExecutor() as threads:
        result = threads.submit(check, ["."], cwd=workbench.root, jobs=2).result()
    assert result == check(["."], cwd=workbench.root)


def test_the_interpreter_is_left_as_it_was(many):
    before = gc.isenabled(), sys.getrecursionlimit()
    check(["."], cwd=many.root)
    assert (gc.isenabled(), sys.getrecursionlimit()) == before
