import json

import pytest

from dpfix.source.edits import Edit
from tests.toy_rules import diagnostic, make_rule
from tests.workbench import notebook

MARKDOWN = {"cell_type": "markdown", "metadata": {}, "source": ["pin(1) isn't code"]}
IMPORT = "from lib import moved"


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"ensure_ascii": True}])
def test_only_the_code_changes(toy, layout):
    def cells(imports, name):
        return notebook(imports, MARKDOWN, "", f'y = "é😀\t\\"", {name}(\n  x)\nz = 1', **layout)

    fixed = toy.fixed("a.ipynb", cells("import os", "pin"))
    assert fixed == cells(f"import os\n{IMPORT}", "moved")


def test_a_notebook_on_one_line(toy):
    fixed = toy.fixed("a.ipynb", notebook("import os\npin(1)", indent=None))
    assert fixed == notebook(f"import os\n{IMPORT}\nmoved(1)", indent=None)


def test_a_notebook_saved_on_windows(toy):
    before, after = (
        notebook(code).replace(b"\n", b"\r\n")
        for code in ("import os\npin(1)\r\n2", f"import os\n{IMPORT}\nmoved(1)\r\n2")
    )
    assert toy.fixed("a.ipynb", before) == after


def test_source_as_one_string(toy):
    before, after = (
        notebook({"cell_type": "code", "source": code})
        for code in ("import os\npin(1)", f"import os\n{IMPORT}\nmoved(1)")
    )
    assert toy.fixed("a.ipynb", before) == after


def test_format_3(toy):
    def old(*lines):
        return json.dumps({"worksheets": [{"cells": [{"cell_type": "code", "input": lines}]}]})

    assert toy.fixed("a.ipynb", old("drop()\n", "print 1")) == old("print 1").encode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a\ndrop()", "a"),
        ("a\ndrop()\ndrop()", "a"),
        ("a\ndrop()\n", "a\n"),
        ("drop()\nb", "b"),
        ("%%time\npin(1)", f"%%time\n{IMPORT}\nmoved(1)"),
    ],
)
def test_edits_at_the_edges_of_a_cell(toy, before, after):
    assert toy.fixed("a.ipynb", notebook(before, "c")) == notebook(after, "c")


@pytest.mark.parametrize(
    "code",
    [
        "%matplotlib inline\npin(x)",
        "!echo don't (\npin(x)",
        "!wget a \\\n  b\npin(x)",
        "if x:\n    !ls\nfiles = !ls\npin(x)",
        "%time y = pin(x)",
        "%time for i in y: pass\npin(x)",
        "pip install torch\ncd ../data\npin(x)",
        "torch.zeros?\n?torch\npin(x)",
        "y = (1\n  % pin(x))\nz = '''\n!a'''",
        "  y = 1\n  if y:\n    pin(x)",
        "await pin(x)",
        "%pylab\nprint pin(x)",
    ],
)
def test_ipython_syntax(toy, code):
    shell = "%%bash\nfor f in *; do pin(1); done"
    fixed = toy.fixed("a.ipynb", notebook(IMPORT, shell, code))
    assert fixed == notebook(IMPORT, shell, code.replace("pin(", "moved("))


def test_a_cell_that_is_not_code_is_passed_over(toy):
    scraps = ["Let's try (again", "ffmpeg -r 10 -s 448x256 out.gif"]
    fixed = toy.fixed("a.ipynb", notebook(*scraps, "x = 1\ndrop()"))
    assert fixed == notebook(*scraps, "x = 1")


def test_findings_point_into_the_stored_file(toy):
    path = toy.write("a.ipynb", notebook("x = 1", MARKDOWN, 'y = 2\n"é"; manual()'))
    (finding,) = toy.findings()
    line = path.read_text("utf-8").split("\n")[finding["line"] - 1]
    assert line[finding["column"] - 1 : finding["end_column"] - 1] == "manual()"
    assert finding["cell"] == finding["related"][0]["cell"] == 3
    assert '| "é"; manual()' in toy.dpfix().out


def test_a_fix_across_cells_is_left_to_a_person(toy, use_rules):
    def wide(target):
        source = target.source
        yield diagnostic("DPF990", source, source.tree.body[0], Edit(0, len(source.text), ""))

    use_rules(make_rule("DPF990", wide))
    toy.write("a.ipynb", notebook("a", "b"))
    (finding,) = toy.findings()
    assert finding["fix"] is None
    assert "spans several cells" in finding["message"]


@pytest.mark.parametrize("content", [notebook("x <- manual()", kernelspec={"language": "R"}), b""])
def test_a_notebook_without_python_is_clean(toy, content):
    toy.write("a.ipynb", content)
    assert toy.dpfix().status == 0


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b'{"cells": [', "bad JSON at line 1"),
        (b"[]", "cells are missing or malformed"),
        (b'{"cells": {}}', "cells are missing or malformed"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "cells are missing or malformed"),
        (notebook("x = 1", "def f(:"), "(cell 2, line 1)"),
    ],
)
def test_a_damaged_notebook_is_skipped(toy, content, reason):
    toy.write("a.ipynb", content)
    run = toy.dpfix()
    assert run.status == 2
    assert reason in run.err


@pytest.mark.parametrize("above", ["#@title Setup\n", "\n# @title A\n#@markdown b\n\n", "%%time\n"])
def test_lines_above_a_cell_magic(toy, above):
    def cells(code):
        return notebook(f"{above}%%bash\npython -c 'import torch' <<<x", f"{above}%%time\n{code}")

    assert toy.fixed("a.ipynb", cells("x\ndrop()")) == cells("x")


@pytest.mark.parametrize("magic", ["!pip install torch", "%cd ..", "if x:\n    ! ls\ny = !ls"])
def test_a_notebook_exported_as_python(toy, magic):
    assert toy.fixed("a.py", f"{magic}\ndrop()\n") == f"{magic}\n".encode()


@pytest.mark.parametrize("code", ["x = !y", "  x = 1", "!ls\ndef f(:"])
def test_a_python_file_with_a_real_mistake_is_still_skipped(toy, code):
    toy.write("a.py", code)
    assert f"syntax error at line {len(code.splitlines())}" in toy.dpfix().err
