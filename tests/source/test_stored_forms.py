"""Files as people save them get the same fix, and keep every other byte."""

import pytest

BEFORE = "import os\n\ndef f(x):\n    name = '{word}'; y = pin(x)  # {word}\n    return y\n"
AFTER = BEFORE.replace("pin", "moved").replace("os\n", "os\nfrom lib import moved\n")

FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "bom and a stray byte": lambda text: b"\xef\xbb\xbf" + text.encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "final lone cr": lambda text: text.rstrip().encode() + b"\r",
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feed": lambda text: text.replace("\ndef", "\f\ndef").encode(),
    "line separator": lambda text: text.replace("é", "\u2028\x85\x1c").encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "undeclared latin-1": lambda text: text.encode("latin-1"),
    "falsely declared": lambda text: f"# coding: ascii\n{text}".encode(),
    "unknown codec": lambda text: f"# coding: klingon\n{text}".encode(),
    # The second byte of this character is a backslash.
    "gbk": lambda text: f"#!/bin/python\n# coding=gbk\n{text}".replace("é", "乗").encode("gbk"),
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_fix_changes(toy, form):
    before, after = (FORMS[form](text.format(word="café")) for text in (BEFORE, AFTER))
    assert toy.fixed("model.py", before) == after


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
