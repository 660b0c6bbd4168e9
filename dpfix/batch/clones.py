"""The checkouts that a batch makes of its git URLs."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix.batch.repositories import BatchError, without_credentials
from dpfix.engine.git import Git, GitError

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
    try:
        git.run("fetch", "--quiet", "--", url, "HEAD")
    except GitError as error:
        warn(without_credentials(f"using the clone as it is, since it cannot be updated: {error}"))
        return
    try:
        git.run("merge", "--quiet", "--ff-only", "--no-autostash", "FETCH_HEAD")
    except GitError:
        raise BatchError(
            f"{folder} no longer follows this URL's history; move it away to clone it afresh"
        ) from None


def _clone(url: str, folder: Path) -> None:
    folder.parent.mkdir(exist_ok=True)
    # The output folder may lie inside a repository of this same batch.
    (folder.parent / ".gitignore").write_text("*\n")
    # An interrupted clone must not look like a finished one.
    with TemporaryDirectory(prefix=".partial-", dir=folder.parent) as staging:
        draft = Path(staging, "clone")
        git = Git(Path(staging), _WITHOUT_LFS_FILES)
        git.run("clone", "--quiet", "--depth=1", "--", url, draft.name)
        Git(draft).run("config", "remote.origin.url", without_credentials(url))
        draft.rename(folder)
