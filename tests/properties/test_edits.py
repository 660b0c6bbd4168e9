"""Any edits of any text: what is stored, composed and diffed all agree."""

import ast
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dpfix.source.diffs import unified_diff
from dpfix.source.documents import Document
from dpfix.source.edits import Edit, apply_edits, compose
from dpfix.source.notebooks import Notebook
from dpfix.source.reparsing import reparse
from tests.workbench import PATCH_TOOLS, notebook

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

PIECES = ["a", "b", " ", "é", "😀", '"', "\\", "\f", "--", "\n", "\n", "x\n" * 8]
lf_text = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
stored_text = st.lists(st.sampled_from([*PIECES, "\r\n"]), max_size=25).map("".join)


def edits_of(text):
    @st.composite
    def edits(draw):
        cuts = sorted(draw(st.lists(st.integers(0, len(text)), min_size=2, max_size=8)))
        return [Edit(*span, draw(lf_text)) for span in zip(cuts[::2], cuts[1::2], strict=False)]

    return edits()


@seeded
@given(stored_text, st.sampled_from(["", "\ufeff"]), st.data())
def test_editing_the_stored_form_edits_the_text(stored, bom, data):
    document = Document(bom + stored)
    edits = data.draw(edits_of(document.text))
    assert document.edited(document.stored_edits(edits)).text == apply_edits(document.text, edits)


@seeded
@given(lf_text.filter(bool), st.booleans(), st.sampled_from([None, 1]), st.data())
def test_editing_a_notebook_edits_its_cell(code, ensure_ascii, indent, data):
    document = Notebook(notebook(code, "next", indent=indent, ensure_ascii=ensure_ascii).decode())
    edits = data.draw(edits_of(code))
    expected = Notebook(notebook(apply_edits(code, edits), "next").decode())
    assert document.edited(document.stored_edits(edits)).text == expected.text


@seeded
@given(stored_text, st.data())
def test_composed_edits_equal_two_passes(text, data):
    first = data.draw(edits_of(text))
    between = apply_edits(text, first)
    second = data.draw(edits_of(between))
    result = apply_edits(between, second)
    assert apply_edits(text, compose(first, second, result)) == result


@pytest.mark.parametrize("tool", PATCH_TOOLS, ids=lambda tool: tool[0])
@seeded
@given(text=stored_text, data=st.data())
def test_a_patch_makes_the_same_bytes_as_its_edits(workbench, tool, text, data):
    edits = data.draw(edits_of(text))
    workbench.write("a.py", text)
    if patch := unified_diff("a.py", Document(text), edits):
        subprocess.run(tool, input=patch, cwd=workbench.root, check=True)
    assert workbench.read("a.py") == apply_edits(text, edits).encode()


PROGRAM = ["import a", "@d", "class A:", "  x = 1", "y = 2", "if y:", "  f()", "z = (", "3)", "g()"]
LINES = ["", "h()", "  h()", "@e", "else: h()", "if h:", "s = '''", "'''", "t = [", "]", "u = \\"]


@settings(seeded, max_examples=500)
@given(st.dictionaries(st.integers(0, len(PROGRAM)), st.sampled_from(LINES), max_size=3))
def test_a_partial_parse_equals_a_full_one(changes):
    old = "\n".join(PROGRAM)
    new = "\n".join(changes.get(number, line) for number, line in enumerate([*PROGRAM, ""]))
    if tree := reparse(old, ast.parse(old), new):
        assert ast.dump(tree, include_attributes=True) == ast.dump(
            ast.parse(new), include_attributes=True
        )
