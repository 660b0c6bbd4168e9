import pytest

from tests.workbench import notebook


def plant(toy, *names):
    for name in names:
        toy.write(name, notebook("manual()") if name.endswith(".ipynb") else "manual()")


def test_python_files_and_notebooks_are_found_in_order(toy):
    plant(toy, "b/z.py", "a.ipynb", "notes.txt", "b/c/d.py", "env/cartpole.py")
    assert toy.paths() == ["a.ipynb", "b/c/d.py", "b/z.py", "env/cartpole.py"]


def test_environments_and_hidden_files_are_passed_over(toy):
    plant(toy, "a.py", "py311/lib/x.py", "py311/pyvenv.cfg", "mamba/x.py", "mamba/conda-meta/h")
    plant(toy, ".tox/x.py", "._a.py", ".ipynb_checkpoints/a.ipynb", "lib/site-packages/x.py")
    assert toy.paths() == ["a.py"]


def test_links_are_not_followed(toy):
    plant(toy, "pkg/a.py", "../outside.py")
    (toy.root / "pkg/loop").symlink_to("..")
    (toy.root / "self.py").symlink_to("self.py")
    (toy.root / "out.py").symlink_to("../outside.py")
    assert toy.paths() == ["pkg/a.py"]
    assert toy.dpfix().status == 1


def test_gitignore(toy):
    toy.write(".gitignore", "runs/\r\n*_old.py\r\n/top.py\r\n!\r\n[z-a]\r\n")
    toy.write("pkg/.gitignore", "!keep_old.py\nlocal.py")
    plant(toy, "runs/a.py", "a_old.py", "top.py", "local.py")
    plant(toy, "pkg/top.py", "pkg/keep_old.py", "pkg/b_old.py", "pkg/local.py", "pkg/runs/a.py")
    assert toy.paths() == ["local.py", "pkg/keep_old.py", "pkg/top.py"]


def test_a_subfolder_inherits_the_repositorys_rules(toy):
    toy.git("init")
    toy.write(".gitignore", "*_old.py")
    toy.write(".git/info/exclude", "mine.py")
    plant(toy, "pkg/a.py", "pkg/a_old.py", "pkg/mine.py")
    assert toy.paths(cwd="pkg") == ["a.py"]


def test_committed_code_is_checked_despite_gitignore(toy):
    toy.git("init")
    plant(toy, "lib/nets/a.py", "lib/scratch.py")
    toy.git("add", "lib/nets/a.py")
    toy.write(".gitignore", "lib/")
    assert toy.paths() == ["lib/nets/a.py"]


def test_what_is_named_is_checked(toy):
    toy.git("init")
    toy.write(".gitignore", "runs/")
    plant(toy, "runs/a.py", "train")
    assert toy.paths("runs", "train", "./train", toy.root / "train") == ["runs/a.py", "train"]


@pytest.mark.parametrize(
    "pattern", ["vendor", "vendor/", "./pkg/vendor", "pkg/vendor/*.py", "x,v*"]
)
def test_exclude(toy, pattern):
    plant(toy, "a.py", "pkg/vendor/b.py")
    assert toy.paths("--exclude", pattern) == ["a.py"]
    assert toy.paths("--exclude", pattern, "pkg/vendor/b.py") == ["pkg/vendor/b.py"]
    assert toy.paths("--exclude", pattern, "--force-exclude", "pkg/vendor/b.py") == []


@pytest.mark.parametrize("is_a_repository", [True, False])
@pytest.mark.parametrize("cwd", [".", "pkg"])
def test_an_allow_list_hides_no_code_that_it_allows(toy, is_a_repository, cwd):
    if is_a_repository:
        toy.git("init")
    toy.write(".gitignore", "*\n!*/\n!*.py\n")
    plant(toy, "pkg/a.py", "pkg/deep/b.py", "c.ipynb")
    found = [path.removeprefix("pkg/") for path in toy.paths(cwd=cwd)]
    assert found == ["a.py", "deep/b.py"]


def test_a_repository_within_another_has_its_own_rules(toy):
    toy.git("init")
    toy.git("init", "inner")
    toy.write(".gitignore", "a.py")
    toy.write("inner/.gitignore", "b.py")
    plant(toy, "a.py", "b.py", "inner/a.py", "inner/b.py", "new/a.py", "new/b.py")
    assert toy.paths() == ["b.py", "inner/a.py", "new/b.py"]


def test_without_git_the_ignore_files_are_read(toy, monkeypatch):
    toy.git("init")
    toy.write(".gitignore", "*_old.py")
    plant(toy, "pkg/a.py", "pkg/a_old.py")
    monkeypatch.setenv("PATH", "")
    assert toy.paths(cwd="pkg") == ["a.py"]
