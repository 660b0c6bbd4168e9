import json
from unittest.mock import ANY

from dpfix.report import github, gitlab, sarif
from dpfix.transforms import all_rules
from tests.formats.samples import AWKWARD, ERROR, SKIPPED


def test_github_annotation():
    assert github.render([ERROR], []) == (
        "::error file=models/net.py,line=13,endLine=13,col=46,endColumn=52,title=dpfix (DPF101)"
        "::models/net.py:13:46: DPF101 `device` is GPU 0 in every replica"
        "%0Aconfig.py:4: the device comes from here%0ASafe fix: use `x.device`\n"
    )


def test_github_keeps_paths_and_messages_inside_their_command():
    finding, skipped = github.render([AWKWARD], [SKIPPED]).splitlines()
    assert finding.startswith("::warning file=é%2C a%3Ab #1.py,line=13,endLine=15,title=")
    assert "100%25 of%0D%0A::error::" in finding
    assert skipped.startswith("::error file=old.py,")


def test_gitlab_lists_findings_and_unread_files():
    issues = json.loads(gitlab.render([ERROR, AWKWARD], [SKIPPED]))
    assert issues[0] == {
        "check_name": "DPF101",
        "description": "DPF101: `device` is GPU 0 in every replica",
        "fingerprint": ANY,
        "severity": "major",
        "location": {"path": "models/net.py", "lines": {"begin": 13, "end": 13}},
    }
    assert [issue["severity"] for issue in issues] == ["major", "minor", "major"]
    assert len({issue["fingerprint"] for issue in issues}) == 3
    assert issues[2]["location"] == {"path": "old.py", "lines": {"begin": 1}}


def sarif_run(findings, skipped=()):
    log = json.loads(sarif.render(findings, skipped))
    assert log["version"] == "2.1.0"
    return log["runs"][0]


def test_sarif_describes_every_rule_as_code_scanning_requires():
    rules = sarif_run([])["tool"]["driver"]["rules"]
    assert [rule["id"] for rule in rules] == list(all_rules())
    for rule in rules:
        assert 0 < len(rule["shortDescription"]["text"]) <= 1024
        assert 0 < len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"].strip()


def test_sarif_results():
    error, awkward = sarif_run([ERROR, AWKWARD])["results"]
    assert (error["ruleId"], error["level"], awkward["level"]) == ("DPF101", "error", "warning")
    assert error["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "models/net.py"},
        "region": {"startLine": 13, "startColumn": 46, "endLine": 13, "endColumn": 52},
    }
    (replacement,) = error["fixes"][0]["artifactChanges"][0]["replacements"]
    assert replacement["insertedContent"] == {"text": "x."}
    assert "fixes" not in awkward
    assert r"layers\[0\](x)" in awkward["message"]["text"]
    uri = awkward["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert uri == "%C3%A9%2C%20a%3Ab%20%231.py"


def test_sarif_does_not_call_a_run_with_unread_files_successful():
    (invocation,) = sarif_run([], [SKIPPED])["invocations"]
    assert invocation["executionSuccessful"] is False
    assert invocation["toolExecutionNotifications"][0]["message"]["text"] == SKIPPED.reason


def test_a_clean_run_is_still_a_valid_report():
    assert github.render([], []) == ""
    assert json.loads(gitlab.render([], [])) == []
    assert sarif_run([])["results"] == []
