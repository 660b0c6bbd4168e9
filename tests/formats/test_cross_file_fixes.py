import json

import pytest

from tests.toy_rules import SPANNING


@pytest.fixture
def project(workbench, use_rules):
    use_rules(SPANNING)
    workbench.write("a.py", 'share("lib/b.py")\n')
    workbench.write("lib/b.py", "x = 1\ny = old\n")
    return workbench


def test_json_keeps_the_edits_from_a_script_that_knows_only_one_file(project):
    (finding,) = project.findings()
    own = {"line": 1, "column": 6, "end_line": 1, "end_column": 6, "content": "d"}
    other = {"line": 2, "column": 5, "end_line": 2, "end_column": 8, "content": "new"}
    assert finding["fix"] == {
        "safety": "safe",
        "note": "Rename `old`.",
        "edits": [],
        "cross_file_edits": [{"path": "a.py", **own}, {"path": "lib/b.py", **other}],
    }


def test_after_fix_the_edits_left_fit_the_other_file_as_it_is_now(project):
    project.write("a.py", 'watch("lib/b.py", safety="unsafe")\n')
    project.write("lib/b.py", "drop()\ndrop()\nold\n")
    (finding,) = project.findings("--fix")
    (edit,) = finding["fix"]["cross_file_edits"]
    assert (project.read("lib/b.py"), edit["line"]) == (b"old\n", 1)


def test_sarif_has_one_fix_with_a_change_for_each_file(project):
    (result,) = json.loads(project.dpfix("--output-format", "sarif").raw)["runs"][0]["results"]
    (fix,) = result["fixes"]
    changes = {
        change["artifactLocation"]["uri"]: change["replacements"][0]["insertedContent"]["text"]
        for change in fix["artifactChanges"]
    }
    assert changes == {"a.py": "d", "lib/b.py": "new"}


@pytest.mark.parametrize("output_format", ["full", "github"])
def test_a_note_names_the_files(project, output_format):
    run = project.dpfix("--output-format", output_format)
    assert "Rename `old`. This changes `a.py` and `lib/b.py`." in run.out
