from unidiff import PatchSet

from dpfix.source.diffs import unified_diff
from dpfix.source.documents import Document
from dpfix.source.edits import Edit


def diff(text, *edits):
    return unified_diff("a.py", Document(text), edits).decode()


def test_a_hunk_has_three_lines_of_context():
    assert diff("1\n2\n3\n4\n5\n6\n7\n8\n9\n", Edit(8, 9, "five")) == (
        "--- a/a.py\n+++ b/a.py\n@@ -2,7 +2,7 @@\n 2\n 3\n 4\n-5\n+five\n 6\n 7\n 8\n"
    )


def test_distant_changes_get_their_own_hunks():
    (file,) = PatchSet(diff("x\n" * 20, Edit(0, 0, "a\nb\n"), Edit(38, 39, "y")))
    assert [(hunk.source_start, hunk.target_start) for hunk in file] == [(1, 1), (17, 19)]
    assert (file.added, file.removed) == (3, 1)


def test_lines_that_an_edit_keeps_are_context():
    text = "x = [\n  a,\n  b,\n]\n"
    patch = diff(text, Edit(4, len(text) - 1, "List([\n  a,\n  b,\n])"))
    assert patch.endswith("-x = [\n+x = List([\n   a,\n   b,\n-]\n+])\n")


def test_a_missing_final_newline_is_marked():
    marker = "\\ No newline at end of file\n"
    assert diff("a", Edit(0, 1, "b")).endswith(f"-a\n{marker}+b\n{marker}")


def test_the_patch_applies_in_a_subfolder_of_a_repository(toy):
    toy.git("init")
    assert toy.fixed("src/pkg/a.py", "x = 1\ndrop()\n", cwd="src") == b"x = 1\n"
