"""Where a finding is, as each format spells it."""

import json
import re

import pytest

from tests.workbench import notebook

FORMATS = ["full", "concise", "json", "github", "gitlab", "sarif"]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["::error::a.py", " ::stop::.py", "a\x1b[31m\n::b::.py"])
def test_a_files_name_is_no_command_to_a_runner_or_a_terminal(toy, form, name):
    toy.write(name, "manual()")
    toy.write(f"{name}.ipynb", "{")
    run = toy.dpfix("--output-format", form)
    commands = re.findall(r"(?m)^\s*::", run.out + run.err)
    assert len(commands) == (2 if form == "github" else 0)
    assert "\x1b" not in run.out + run.err


@pytest.mark.parametrize("form", ["full", "concise", "json", "gitlab", "sarif"])
def test_the_older_form_of_a_command_is_broken_up_too(toy, form):
    toy.write("##[error]a.py", "manual()  # ##[error]b")
    run = toy.dpfix("--output-format", form)
    assert (run.status, "##[" in run.out + run.err) == (1, False)
    assert toy.paths() == ["##[error]a.py"]


def test_equal_files_of_two_sub_projects_differ_for_gitlab(toy):
    for project in "ab":
        toy.write(f"{project}/pyproject.toml")
        toy.write(f"{project}/net.py", "manual()")
    issues = json.loads(toy.dpfix("--output-format", "gitlab").out)
    assert len({issue["fingerprint"] for issue in issues}) == 2
    toy.write("a/net.py")
    assert json.loads(toy.dpfix("--output-format", "gitlab").out) == issues[1:]


@pytest.mark.parametrize("form", ["full", "concise", "github", "gitlab"])
def test_people_get_the_line_within_the_cell(toy, form):
    toy.write("a.ipynb", notebook("x = 1\ny = 2", "%%time\nz = 3\nmanual()"))
    assert "cell 2, line 3:" in toy.dpfix("--output-format", form).out


def test_an_excerpt_is_numbered_within_its_cell_and_json_within_the_file(toy):
    stored = notebook("x = 1", "z = 3\nmanual()")
    toy.write("a.ipynb", stored)
    assert " 2 | manual()" in toy.dpfix().out
    (finding,) = toy.findings()
    assert b"manual()" in stored.split(b"\n")[finding["line"] - 1]
    assert "cell_line" not in finding
