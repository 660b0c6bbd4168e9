import pytest

from dpfix import check
from dpfix.source.edits import Edit
from tests.toy_rules import IMPORT, calls, diagnostic, make_rule


def rule_for(code, name, edits):
    """A rule that fixes calls of `name` with `edits(start, end)`."""

    def find(target):
        for call in calls(target.source, name):
            yield diagnostic(code, target.source, call, *edits(*target.source.span(call)))

    return make_rule(code, find)


def renaming(code, name, new_code):
    return rule_for(code, name, lambda start, end: [Edit(start, end, new_code)])


def test_a_shared_import_is_added_once(toy):
    assert toy.fixed("a.py", "pin(1)\npin(2)\n") == f"{IMPORT}moved(1)\nmoved(2)\n".encode()


def test_overlapping_fixes_wait_for_the_next_pass(toy):
    toy.write("a.py", "pin(pin(pin(1)))\n")
    (file,) = check(["a.py"], cwd=toy.root).files
    assert file.patched == f"{IMPORT}moved(moved(moved(1)))\n".encode()
    assert (len(file.fixed), file.remaining) == (3, ())


def test_different_insertions_at_one_offset_are_both_made(toy, use_rules):
    use_rules(rule_for("DPF990", "f", lambda a, b: [Edit(0, 0, "import g\n"), Edit(a, b, "g()")]))
    fixed = toy.fixed("a.py", "x = pin(1), f()\n")
    assert fixed == f"import g\n{IMPORT}x = moved(1), g()\n".encode()


def test_two_fixes_do_not_share_a_closing_bracket(toy, use_rules):
    use_rules(
        rule_for("DPF990", "f", lambda a, b: [Edit(a, a + 1, "g(h"), Edit(b, b, ")")]),
        rule_for("DPF991", "p", lambda a, b: [Edit(a, a + 1, "q(r"), Edit(b + 6, b + 6, ")")]),
    )
    toy.write("a.py", "p() + f()\n")
    assert toy.dpfix("--fix", "--select", "DPF99").status == 0
    assert toy.read("a.py").count(b")") == 4


def test_a_comment_inside_replaced_code_moves_above_its_statement(toy, use_rules):
    use_rules(renaming("DPF990", "f", "g()"))
    code = "if x:\n    y = [  # stays\n      f(  # moves\n'# text')]\npin(  # kept\n)\n"
    fixed = "if x:\n    # moves\n    y = [  # stays\n      g()]\nmoved(  # kept\n)\n"
    assert toy.fixed("a.py", code) == (IMPORT + fixed).encode()


def test_a_fault_that_a_fix_uncovers_is_handled_in_the_same_run(toy, use_rules):
    use_rules(renaming("DPF990", "f", "risky(manual())"))
    toy.write("a.py", "f()\n")
    run = toy.dpfix("--fix", "--unsafe-fixes", "--output-format", "json")
    assert toy.read("a.py") == b"careful(manual())\n"
    assert (run.status, [finding["code"] for finding in run.findings]) == (1, ["DPF912"])


def test_a_finding_that_another_fix_removes_counts_as_fixed(toy):
    toy.write("a.py", "drop(manual())\nmanual()\n")
    result = check(["a.py"], cwd=toy.root)
    assert [(finding.code, finding.line) for finding in result.unfixed] == [("DPF912", 2)]


def test_what_remains_is_placed_in_the_patched_file(toy):
    toy.write("a.py", "pin(1), manual()\nrisky()\n")
    manual, risky = check(["a.py"], cwd=toy.root).remaining
    assert (manual.line, manual.column, manual.related[0].line) == (2, 11, 2)
    assert risky.line == risky.fix.edits[0].line == 3


@pytest.mark.parametrize(
    ("new_code", "problem"),
    [("g(", "not compile"), ("g(a=1, a=2)", "not compile"), ("f() + 1", "be needed again")],
)
def test_a_bad_fix_is_withdrawn_and_the_other_rules_still_fix(toy, use_rules, new_code, problem):
    use_rules(renaming("DPF990", "f", new_code))
    toy.write("a.py", "drop()\nf()\n")
    run = toy.dpfix("--fix", "--output-format", "json")
    (finding,) = run.findings
    assert (run.status, finding["fix"], toy.read("a.py")) == (1, None, b"f()\n")
    assert f"a bug in dpfix: this rule's fix would {problem}" in finding["message"]


def test_an_import_is_never_put_before_a_future_import(toy):
    code = "from __future__ import division\npin(1)\n"
    assert toy.fixed("a.py", code) == code.encode()
