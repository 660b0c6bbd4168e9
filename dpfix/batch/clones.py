"""The checkouts that a batch makes of its git URLs."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.batch.errors import BatchError
from dpfix.batch.repositories import without_credentials
from dpfix.engine.projects.git import Git, GitError

_WITHOUT_LFS_FILES = {"GIT_LFS_SKIP_SMUDGE": "1"}


def check_out(url: str, folder: Path, warn: Callable[[str], None]) -> None:
    """Clones `url` into `folder`, or brings an earlier run's clone up to date."""
    if not folder.exists():
        _clone(url, folder)
        return
    git = Git(folder, _WITHOUT_LFS_FILES)
    origin = git.query("config", "--file", ".git/config", "remote.origin.url")
    if origin != without_credentials(url):
        raise BatchError(f"{folder} is not a clone of this URL; move it away, or use another --out")
    if git.query("status", "--porcelain", "--untracked-files=no"):
        warn("the clone has uncommitted changes")
    try:
        git.run("fetch", "--quiet", "--", url, "HEAD")
    except GitError as error:
        warn(without_credentials(f"using the clone as it is, since it cannot be updated: {error}"))
        return
    try:
        git.run("merge", "--quiet", "--ff-only", "--no-autostash", "FETCH_HEAD")
    except GitError as error:
        raise BatchError(f"{folder} {_obstacle(git, error)}") from None


def _obstacle(git: Git, error: GitError) -> str:
    """Why a clone cannot be fast-forwarded, and what to do."""
    afresh = "move it away to clone it afresh"
    if git.query("merge-base", "--is-ancestor", "HEAD", "FETCH_HEAD") is not None:
        if git.query("status", "--porcelain"):
            return f"has uncommitted changes in the way of new commits; stash them, or {afresh}"
        return f"cannot be updated: {error}"
    moves = (git.query("reflog", "--format=%gs") or "").splitlines()
    if any(not move.startswith(("clone:", "merge ")) for move in moves):
        return f"has commits of its own, and the URL has new ones; pull them, or {afresh}"
    return f"no longer follows this URL's history; {afresh}"


def _clone(url: str, folder: Path) -> None:
    if not folder.parent.exists():
        folder.parent.mkdir()
        # The output folder may lie inside a repository of this same batch.
        (folder.parent / ".gitignore").write_text("*\n")
    # An interrupted clone must not look like a finished one.
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as staging:
        draft = Path(staging, "clone")
        git = Git(Path(staging), _WITHOUT_LFS_FILES)
        git.run("clone", "--quiet", "--depth=1", "--", url, draft.name)
        Git(draft).run("config", "remote.origin.url", without_credentials(url))
        draft.rename(folder)
