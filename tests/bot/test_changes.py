import pytest

from dpfix.bot.changes import ChangedFile
from tests.batch.repo import Repo

OLD = "".join(f"line {number}\n" for number in range(1, 31))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (OLD, "first\n" + OLD + "last"),
        (OLD, OLD.replace("line 2\nline 3\n", "").replace("line 20\n", "a\nb\nc\n")),
        (OLD + "no newline", OLD.replace("line 9\n", "-- a\n++ b\n\x0c\n")),
        (OLD.replace("\n", "\r\n"), OLD.replace("line 15\n", "").replace("\n", "\r\n")),
        (OLD, ""),
    ],
)
def test_a_patch_from_git_leads_back_to_the_old_file(tmp_path, old, new):
    repo = Repo(tmp_path / "repo", {"file": old})
    repo.commit({"file": new})
    diff = repo.git("diff", "HEAD^")
    change = ChangedFile("file", "modified", patch=diff[diff.index("@@") :])

    assert change.describes(new.encode())
    assert change.revert(new.encode()).decode().rstrip("\n") == old.rstrip("\n")
    old_lines = old.split("\n")
    for number, line in enumerate(new.split("\n")[:-1], start=1):
        if number not in change.added_lines:
            assert old_lines[change.old_line(number) - 1] == line


def test_a_range_must_lie_in_one_hunk():
    change = ChangedFile("file", "modified", patch="@@ -1 +1,2 @@\n a\n+b\n@@ -9 +10 @@\n-c\n+d")
    ranges = [(1, 2), (10, 10), (2, 3), (2, 10), (2, 1)]
    assert [change.shows(*lines) for lines in ranges] == [True, True, False, False, False]


def test_a_patch_that_cannot_be_read_counts_as_none():
    assert not ChangedFile("file", "modified", patch="@@ -1,5 +1,5 @@\n cut").shows(1, 1)
