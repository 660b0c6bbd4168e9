"""A note is about code that works: it is shown, and fails nothing."""

import json

import pytest

from dpfix import check
from dpfix.report.style import Style
from dpfix.verify.protocol import Report
from dpfix.verify.table import render_table
from dpfix.verify.verdict.verdict import Verdict
from tests.batch.repo import HAS_A_NOTE


@pytest.fixture(autouse=True)
def script(workbench):
    workbench.write("train.py", HAS_A_NOTE)


@pytest.mark.parametrize("mode", [(), ("--diff",), ("--fix",)])
@pytest.mark.parametrize("output", ["full", "concise", "json", "github", "gitlab", "sarif"])
def test_it_is_shown_and_passes(workbench, output, mode):
    run = workbench.dpfix("--output-format", output, *mode)
    assert run.status == 0
    assert "checkpoints that were made without it do not load" in run.out + run.err


def test_json_keeps_it_out_of_the_findings(workbench):
    document = json.loads(workbench.dpfix("--output-format", "json").out)
    assert document["findings"] == []
    assert [note["code"] for note in document["notes"]] == ["DPF405"]


def test_it_is_not_counted_as_a_finding(workbench):
    run = workbench.dpfix("--statistics")
    assert (run.status, run.err) == (0, "No findings in 1 file, and 1 note.\n")
    assert "DPF405" in run.out
    workbench.write("other.py", HAS_A_NOTE + "print(model.bias)\n")
    assert "The patch fixes 0 and leaves 1." in workbench.dpfix("--diff").err


def test_a_baseline_silences_it(workbench):
    assert "Recorded 1 note" in workbench.dpfix("--write-baseline", "known.json").err
    assert workbench.dpfix("--baseline", "known.json").out == ""


def test_verify_lists_it_with_its_notes(workbench):
    result = check(["."], cwd=workbench.root)
    assert result.findings == result.remaining == []
    findings = result.notes
    verdict = Verdict("passed", before=Report("passed", gpu_kind="virtual-cpu"), findings=findings)
    rows = render_table(verdict, 2, Style(False)).splitlines()
    assert [row.split()[0] for row in rows if "DPF405" in row] == ["note"]
