"""The output folder may hold the user's own files."""

from pathlib import Path

import pytest

from tests.batch.repo import BROKEN, FIXED, Repo, write_files


@pytest.mark.parametrize(("code", "status"), [(BROKEN, 2), (FIXED, 0), (None, 2)])
def test_a_patch_that_batch_did_not_write_is_kept(batch, code, status):
    write_files(".", {"out/lab.patch": "mine"} | ({"lab/net.py": code} if code else {}))
    for _ in ("first", "resumed"):
        assert batch("lab").exit_code == status
        assert Path("out/lab.patch").read_text() == "mine"
        assert batch.column("patch") == {"lab": None}


def test_a_patch_that_was_edited_is_kept(batch):
    write_files("lab", {"net.py": BROKEN})
    batch("lab")
    write_files("out", {"lab.patch": "edited"})
    assert "lab.patch is in the way" in batch("lab").stderr
    write_files("lab", {"net.py": FIXED})
    assert "left alone" in batch("lab").stderr
    assert Path("out/lab.patch").read_text() == "edited"


@pytest.mark.parametrize("name", ["summary.json", "report.html", ".state/lab.json"])
def test_other_files_in_the_way_are_kept(batch, name):
    write_files(".", {"lab/net.py": BROKEN, f"out/{name}": '{"accuracy": 0.9}'})
    result = batch("lab")
    assert (result.exit_code, Path("out", name).read_text()) == (2, '{"accuracy": 0.9}')
    assert f"{name} is in the way" in result.stderr


def test_a_dead_link_in_the_way_is_not_written_through(batch):
    write_files(".", {"lab/net.py": BROKEN, "out/keep": ""})
    Path("out/lab.patch").symlink_to("../elsewhere")
    assert batch("lab").exit_code == 2
    assert not Path("elsewhere").exists()


def test_the_users_own_clones_folder_keeps_its_gitignore(batch):
    write_files("out/clones", {".gitignore": "mine"})
    assert batch(Repo("lab", {"net.py": BROKEN}).path.resolve().as_uri()).exit_code == 1
    assert Path("out/clones/.gitignore").read_text() == "mine"


def test_a_repository_may_be_the_output_folder(batch):
    write_files(".", {"out/net.py": BROKEN, "lab/net.py": FIXED})
    for _ in ("first", "resumed"):
        batch("out", "lab")
        assert batch.column("status") == {"out": "patched", "lab": "clean"}


@pytest.mark.parametrize("out", ["out", "."])
def test_a_glob_does_not_pick_up_earlier_output(batch, out):
    batch.out = Path(out)
    write_files("lab", {"net.py": BROKEN})
    url = Repo(".origin/far", {"net.py": BROKEN}).path.resolve().as_uri()
    for _ in ("first", "again"):
        batch(url, *Path().glob("[!.]*"))
        assert batch.column("status") == {"far": "patched", "lab": "patched"}
