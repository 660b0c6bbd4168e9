"""Which fixes become suggestions, and what those replace."""

from dataclasses import replace
from pathlib import Path

import pytest

from dpfix.bot.changes import ChangedFile
from dpfix.bot.comments import MAX_BODY, Writer
from dpfix.bot.remarks import MAX_SUGGESTED_LINES, remarks_on
from dpfix.bot.review import Anchor, Review
from dpfix.engine.findings import ProposedFix, TextEdit
from dpfix.engine.results import FileResult
from tests.bot.workflow import fenced
from tests.formats.samples import ERROR

TEXT = "".join(f"a{number} = b\n" for number in range(1, 100))
IMPORT = TextEdit(1, 1, 1, 1, "import m\n")


def prefix(line, text="m.", column=6):
    return TextEdit(line, column, line, column, text)


def finding(line, *edits):
    fix = ProposedFix("safe", "a note", edits)
    return replace(
        ERROR, path="f.py", line=line, end_line=line, fix=fix, fingerprint=repr(edits), related=()
    )


def remarks(*findings, hunks=((1, 99),), content=TEXT, fixed=True):
    patch = "".join(
        f"@@ -{first},0 +{first},{last - first + 1} @@\n" + "+\n" * (last - first + 1)
        for first, last in hunks
    )
    data = content if isinstance(content, bytes) else content.encode()
    file = FileResult("f.py", Path("f.py"), findings, findings if fixed else (), original=data)
    return remarks_on([file], {"f.py": ChangedFile("f.py", "modified", patch=patch)})


@pytest.mark.parametrize(
    ("edits", "lines", "suggestion"),
    [
        ([prefix(3)], (3, 3), "a3 = m.b\n"),
        ([TextEdit(3, 1, 4, 1, "")], (3, 3), ""),
        ([TextEdit(3, 1, 3, 1, "c = 1\n")], (3, 3), "c = 1\na3 = b\n"),
        ([TextEdit(4, 1, 4, 1, "c = 1\n")], (3, 3), "a3 = b\nc = 1\n"),
        ([IMPORT, prefix(3)], (1, 3), "import m\na1 = b\na2 = b\na3 = m.b\n"),
    ],
)
def test_a_suggestion_replaces_whole_lines(edits, lines, suggestion):
    (remark,) = remarks(finding(3, *edits))
    assert (remark.anchor, remark.suggestion) == (Anchor("f.py", *lines), suggestion)


def test_fixes_that_share_lines_share_a_suggestion():
    (remark,) = remarks(finding(2, IMPORT, prefix(2)), finding(3, IMPORT, prefix(3)))
    assert len(remark.findings) == 2
    assert remark.suggestion == "import m\na1 = b\na2 = m.b\na3 = m.b\n"


def test_of_two_fixes_that_collide_one_is_a_diff():
    first, second = remarks(finding(3, prefix(3)), finding(3, prefix(3, "n.")))
    assert (first.suggestion, second.suggestion) == ("a3 = m.b\n", None)
    assert "+a3 = n.b\n" in second.diff


@pytest.mark.parametrize(
    ("line", "hunks"),
    [(9, [(6, 12)]), (9, [(1, 3), (6, 12)]), (MAX_SUGGESTED_LINES + 1, [(1, 99)])],
)
def test_a_fix_with_a_distant_import_is_a_diff(line, hunks):
    (remark,) = remarks(finding(line, IMPORT, prefix(line)), hunks=hunks)
    assert (remark.anchor, remark.suggestion) == (Anchor("f.py", line, line), None)
    assert "+import m\n" in remark.diff


def test_a_fix_that_the_patch_leaves_out_is_a_diff():
    (remark,) = remarks(finding(3, prefix(3)), fixed=False)
    assert remark.suggestion is None
    assert "+a3 = m.b\n" in remark.diff


def test_a_finding_outside_the_diff_has_no_anchor():
    assert remarks(finding(3, prefix(3)), hunks=[(20, 30)])[0].anchor is None


@pytest.mark.parametrize(
    ("content", "suggestion"),
    [
        (b"a1 = b\r\n", "a1 = m.b\n"),
        (b"a1 = b", "a1 = m.b"),
        ("é1 = b\n".encode(), "é1 = m.b\n"),
        ("a1 = b\n".encode("utf-8-sig"), None),
    ],
)
def test_no_suggestion_damages_an_encoding(content, suggestion):
    assert remarks(finding(1, prefix(1)), content=content)[0].suggestion == suggestion


def test_no_suggestion_damages_a_declared_encoding():
    content = "# coding: latin-1\na2 = b  # é\n".encode("latin-1")
    assert remarks(finding(2, prefix(2)), content=content)[0].suggestion is None


def test_a_suggestion_that_is_too_long_is_left_out_whole():
    (remark,) = remarks(finding(3, prefix(3, "m" * MAX_BODY + ".")))
    body = Writer(Review(1, 7, "0" * 40, (remark,), (), (), 0), "", ()).inline(remark)
    assert "too long" in body
    assert not fenced(body, "suggestion")
