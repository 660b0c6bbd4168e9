from pathlib import Path

from tests.batch.repo import BROKEN, FIXED, Repo, model, write_files
from tests.migration.test_patch import script


def state(repo):
    return [
        repo.git(*command.split())
        for command in ("symbolic-ref HEAD", "rev-parse HEAD", "status -s", "diff", "diff --cached")
    ]


def test_the_branch_holds_the_patch_and_nothing_else_moves(batch):
    repo = Repo("lab", {"net.py": BROKEN.replace("\n", "\r\n"), "README": "Models.\n"})
    Path("lab/net.py").chmod(0o755)
    repo.commit({})
    before = state(repo)

    assert batch("lab", "--branch", "multi-gpu").exit_code == 1
    assert batch.column("branch") == {"lab": "multi-gpu"}
    assert state(repo) == before
    assert repo.git("rev-parse", "multi-gpu^") == repo.git("rev-parse", "main")
    repo.git("apply", "../out/lab.patch")
    assert repo.git("diff", "multi-gpu") == ""


def test_uncommitted_work_is_neither_committed_nor_touched(batch):
    repo = Repo("lab", {"net.py": BROKEN, "notes": "old\n"})
    write_files("lab", {"notes": "staged\n"})
    repo.git("add", "notes")
    write_files("lab", {"net.py": BROKEN + model("Draft"), "untracked.py": BROKEN})
    before = state(repo)

    batch("lab", "--branch", "fix")
    assert state(repo) == before
    assert repo.git("diff", "--name-only", "main", "fix") == "net.py"
    assert repo.git_bytes("show", "fix:net.py").decode() == FIXED


def test_a_second_run_finds_its_own_branch(batch):
    repo = Repo("lab", {"net.py": BROKEN})
    batch("lab", "--branch", "fix")
    commit = repo.git("rev-parse", "fix")
    assert batch("lab", "--branch", "fix").exit_code == 1
    assert repo.git("rev-parse", "fix") == commit


def test_someone_elses_branch_is_not_moved(batch):
    repo = Repo("lab", {"net.py": BROKEN})
    repo.git("branch", "fix")
    assert batch("lab", "--branch", "fix").exit_code == 2
    assert repo.git("rev-parse", "fix") == repo.git("rev-parse", "main")
    assert "fix exists" in batch.column("error")["lab"]
    assert Path("out/lab.patch").exists()


def test_a_folder_inside_a_repository_gets_a_patch_but_no_branch(batch):
    repo = Repo("home", {"lab/net.py": BROKEN})
    batch("home/lab", "--branch", "fix")
    assert repo.git("branch", "--list", "fix") == ""
    assert batch.column("patch") == {"lab": "lab.patch"}
    assert "no branch was made" in batch.column("error")["lab"]


def test_a_clean_repository_gets_no_branch(batch):
    repo = Repo("lab", {"net.py": FIXED})
    assert batch("lab", "--branch", "fix").exit_code == 0
    assert repo.git("branch", "--list", "fix") == ""


def test_a_urls_branch_is_made_in_the_clone_and_never_pushed(batch):
    origin = Repo("lab", {"net.py": BROKEN})
    batch(origin.path.resolve().as_uri(), "--branch", "fix")
    assert origin.git("branch", "--list", "fix") == ""
    assert origin.git_bytes("-C", "../out/clones/lab", "show", "fix:net.py").decode() == FIXED


def test_a_migration_brings_its_new_file_to_the_branch_and_the_patch(batch):
    repo = Repo("lab", {"train.py": script()})
    batch("lab", "--to", "ddp", "--branch", "fix")
    assert repo.git("diff", "--name-status", "main", "fix") == "A\tmulti_gpu.py\nM\ttrain.py"
    assert not Path("lab/multi_gpu.py").exists()
    repo.git("apply", "--index", "../out/lab.patch")
    assert repo.git("diff", "fix") == ""


def test_gits_refusal_of_another_users_repository_is_passed_on(batch, monkeypatch):
    repo = Repo("lab", {"net.py": BROKEN})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    batch(repo.path, "--branch", "fixes")
    assert "git config --global --add safe.directory" in batch.column("error")["lab"]
    assert batch.column("patch") == {"lab": "lab.patch"}
