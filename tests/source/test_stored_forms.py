"""Files as people save them get the same fix, and keep every other byte."""

import pytest

BEFORE = "import os\n\ndef f(x):\n    name = '{word}'; y = pin(x)  # {word}\n    return y\n"
AFTER = BEFORE.replace("pin", "moved").replace("os\n", "os\nfrom lib import moved\n")

FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "final lone cr": lambda text: text.rstrip().encode() + b"\r",
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("\ndef", "\f\ndef").encode(),
    "line separator": lambda text: text.replace("é", "\u2028\x85\x1c").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "latin-1 and cr": lambda text: f"#!\n# coding: l1\n{text}".replace("\n", "\r").encode("l1"),
    # The second byte of this character is a backslash.
    "gbk": lambda text: f"#!/bin/python\n# coding=gbk\n{text}".replace("é", "乗").encode("gbk"),
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_fix_changes(toy, form):
    before, after = (FORMS[form](text.format(word="café")) for text in (BEFORE, AFTER))
    assert toy.fixed("model.py", before) == after


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"pin(1)  # caf\xe9", "invalid or missing encoding declaration"),
        (b"x\ny\npin(1)  # caf\xe9", "'utf-8' codec can't decode byte 0xe9"),
        ("# coding: ascii\npin(1)  # café".encode(), "'ascii' codec can't decode byte 0xc3"),
        (b"# coding: klingon\npin(1)", "unknown encoding: klingon"),
        (b"# coding: rot13\npin(1)", "not a text encoding"),
        (b"# coding: cp932\npin(1)  # \x87\x90", "would not write its bytes back unchanged"),
    ],
)
def test_a_file_that_cannot_be_decoded_is_kept_and_the_cause_is_named(toy, content, cause):
    toy.write("model.py", content)
    run = toy.dpfix("--fix")
    assert (run.status, toy.read("model.py")) == (2, content)
    assert cause in run.err


def test_mixed_line_ends_survive_inside_an_edit(toy):
    before = b"import os\r\ny = pin(\n  1,\r\n  2,\n)\r\n"
    after = b"import os\r\nfrom lib import moved\ny = moved(\n  1,\r\n  2,\n)\r\n"
    assert toy.fixed("model.py", before) == after


def test_an_import_goes_after_the_bom(toy):
    after = toy.fixed("model.py", "pin(1)".encode("utf-8-sig"))
    assert after == "from lib import moved\nmoved(1)".encode("utf-8-sig")


@pytest.mark.parametrize("name", ["my model.py", "modèle é/网.py", 'a"b\\c.py', "tab\there.py"])
def test_awkward_paths(toy, name):
    assert toy.fixed(name, "x = 1\ndrop()\n") == b"x = 1\n"


def test_columns_count_characters(toy):
    toy.write("model.py", "'é网'; manual()\r\n'é'; manual()".encode("utf-8-sig"))
    places = [(f["line"], f["column"], f["end_column"]) for f in toy.findings()]
    assert places == [(1, 7, 15), (2, 6, 14)]
