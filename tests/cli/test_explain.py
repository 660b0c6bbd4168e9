import pytest

from dpfix.report.explain import render_page
from dpfix.transforms import all_rules
from scripts.write_rules_page import PAGE


def test_without_a_code_it_lists_every_rule(workbench):
    lines = workbench.dpfix("explain").out.splitlines()
    assert [line.split()[0] for line in lines] == list(all_rules())


@pytest.mark.parametrize("rule", all_rules().values(), ids=all_rules())
def test_a_rule_is_found_by_its_code_or_name(workbench, rule):
    run = workbench.dpfix("explain", rule.code)
    assert run == workbench.dpfix("explain", rule.name)
    for part in (rule.summary, rule.why, rule.before, rule.after, rule.fix_safety):
        assert " ".join(part.split()) in " ".join(run.out.split())


def test_an_unknown_rule(workbench):
    run = workbench.dpfix("explain", "DPF000")
    assert (run.status, run.out) == (2, "")
    assert "unknown rule 'DPF000'" in run.err


def test_the_rules_page_is_current():
    page = render_page(all_rules().values())
    assert PAGE.read_text("utf-8") == page, "run scripts/write_rules_page.py"
