"""Clones a batch's URLs, and commits its fixes on a branch."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from dpfix import transforms
from dpfix.batch.output import BatchError
from dpfix.batch.repositories import without_credentials
from dpfix.engine.api import Result
from dpfix.engine.projects.git import Git, GitError
from dpfix.engine.projects.snapshot import copy_commit, empty_snapshot

_WITHOUT_LFS_FILES = {"GIT_LFS_SKIP_SMUDGE": "1"}

_FALLBACK_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in [("NAME", "dpfix"), ("EMAIL", "dpfix@localhost")]
}


def check_out(url: str, folder: Path, warn: Callable[[str], None]) -> None:
    """Clone `url` into `folder`, or bring an earlier run's clone up to date."""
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
    """Say why a clone cannot be fast-forwarded, and what to do."""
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


def check_branch_name(name: str) -> None:
    git = Git(Path())
    if git.query("--version") is None:
        raise BatchError("--branch needs git, which is not installed")
    is_valid = git.query("check-ref-format", f"refs/heads/{name}") is not None
    if not is_valid or name.startswith("-") or name == "HEAD":
        raise BatchError(f"git does not accept {name!r} as a branch name")


def commit_fixes(folder: Path, branch: str, analyse: Callable[[Path], Result]) -> bool:
    """Commit the fixes on a new branch, and tell whether the branch holds any.

    Nothing is checked out: HEAD, the index and the files stay. An existing branch is never moved.
    """
    if not (folder / ".git").exists():
        raise BatchError("no branch was made: this is not the top folder of a git repository")
    git = Git(folder)
    try:
        git.run("rev-parse", "--git-dir")
    except GitError as error:
        raise BatchError(f"no branch was made: {error}") from None
    head = git.query("rev-parse", "--verify", "HEAD^{commit}")
    if head is None:
        raise BatchError("no branch was made: git finds no commit here")
    # HEAD is analysed anew, since a fix for the working files may rely on uncommitted lines.
    with empty_snapshot() as snapshot:
        copy_commit(git, head, snapshot)
        result = analyse(snapshot)
        if not result.patch:
            return False
        tree = _patched_tree(folder, head, result, index=snapshot / ".git" / "index")

    reference = f"refs/heads/{branch}"
    if existing := git.query("rev-parse", "--verify", "--quiet", f"{reference}^{{tree}}"):
        if existing != tree:
            raise BatchError(f"no branch was made: {branch} exists, with other content")
        return True
    if git.query("var", "GIT_AUTHOR_IDENT") is None:
        git = Git(folder, _FALLBACK_IDENTITY)
    commit = git.run("commit-tree", tree, "-p", head, stdin=_message(result).encode())
    git.run("update-ref", reference, commit, "")
    return True


def _patched_tree(folder: Path, head: str, result: Result, index: Path) -> str:
    git = Git(folder, {"GIT_INDEX_FILE": str(index)})
    stored = git.files(head)
    entries = []
    for file in result.files:
        if file.patch:
            blob = git.run("hash-object", "-w", "--no-filters", "--stdin", stdin=file.patched)
            mode = "100644" if file.is_new else stored[file.path].mode
            entries.append(f"{mode} {blob}\t{file.path}\0")
    git.run("read-tree", head)
    git.run("update-index", "-z", "--index-info", stdin=os.fsencode("".join(entries)))
    return git.run("write-tree")


def _message(result: Result) -> str:
    counts = Counter(finding.code for finding in result.fixed)
    rules = transforms.all_rules()
    lines = [f"- {code} ({n}): {rules[code].summary}\n" for code, n in sorted(counts.items())]
    return "Make the models run on several GPUs\n\nFixed by dpfix:\n\n" + "".join(lines)
