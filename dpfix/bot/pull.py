"""One pull request: GitHub's data about it, and the requests that the bot makes."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal
from urllib.parse import quote

from dpfix.bot.changes import ChangedFile
from dpfix.bot.client import Client
from dpfix.bot.errors import Refused

CommentKind = Literal["pulls", "issues"]
"""GitHub files comments on the diff under `pulls`, and the conversation under `issues`."""


@dataclass(frozen=True)
class Repository:
    full_name: str


@dataclass(frozen=True)
class Tip:
    sha: str
    repo: Repository | None = None
    """None once a fork has been deleted."""


@dataclass(frozen=True)
class Details:
    head: Tip
    base: Tip
    html_url: str = ""
    changed_files: int = 0


@dataclass(frozen=True)
class PullRequestEvent:
    number: int
    head: Tip


@dataclass(frozen=True)
class WorkflowRunEvent:
    head_sha: str
    head_repository: Repository


@dataclass(frozen=True)
class Event:
    """The event that started the workflow."""

    pull_request: PullRequestEvent | None = None
    workflow_run: WorkflowRunEvent | None = None


@dataclass(frozen=True)
class User:
    login: str


@dataclass(frozen=True)
class Comment:
    id: int
    body: str = ""
    user: User | None = None
    path: str | None = None
    in_reply_to_id: int | None = None


@dataclass(frozen=True)
class _Blob:
    content: str


@dataclass(frozen=True)
class _Entry:
    sha: str


@dataclass(frozen=True)
class _Comparison:
    merge_base_commit: _Entry


class PullRequest:
    def __init__(self, client: Client, repository: str, number: int) -> None:
        self.number = number
        self._client = client
        self._repository = f"/repos/{repository}"
        self._pull = f"{self._repository}/pulls/{number}"
        self.details = client.get(self._pull, Details)
        """As they were when the run began."""

    @cached_property
    def changes(self) -> dict[str, ChangedFile]:
        files = self._client.get_all(f"{self._pull}/files", ChangedFile)
        return {file.filename: file for file in files}

    def current_head(self) -> str:
        return self._client.get(self._pull, Details).head.sha

    @cached_property
    def merge_base(self) -> str:
        commits = f"{self.details.base.sha}...{self.details.head.sha}"
        path = f"{self._repository}/compare/{commits}?per_page=1"
        return self._client.get(path, _Comparison).merge_base_commit.sha

    def download(self, commit: str, path: str) -> bytes:
        # The contents endpoint leaves out the text of files over 1 MB. The blob endpoint does not.
        contents = f"{self._repository}/contents/{quote(path, safe='')}?ref={commit}"
        sha = self._client.get(contents, _Entry).sha
        blob = self._client.get(f"{self._repository}/git/blobs/{sha}", _Blob)
        return base64.b64decode(blob.content)

    def comments(self, kind: CommentKind) -> list[Comment]:
        return list(self._client.get_all(self._comments_path(kind), Comment))

    def is_own(self, comment: Comment) -> bool:
        if comment.user is None:
            return False
        if self._login is None:
            return comment.user.login.endswith("[bot]")
        return comment.user.login == self._login

    def post_review(self, commit: str, body: str, comments: Sequence[Mapping[str, object]]) -> None:
        review = {"commit_id": commit, "event": "COMMENT", "body": body, "comments": comments}
        self._client.write("POST", f"{self._pull}/reviews", review)

    def post_comment(self, kind: CommentKind, fields: Mapping[str, object]) -> None:
        self._client.write("POST", self._comments_path(kind), fields)

    def edit_comment(self, kind: CommentKind, comment: Comment, body: str) -> None:
        path = f"{self._repository}/{kind}/comments/{comment.id}"
        self._client.write("PATCH", path, {"body": body})

    def delete_comment(self, kind: CommentKind, comment: Comment) -> None:
        try:
            self._client.write("DELETE", f"{self._repository}/{kind}/comments/{comment.id}")
        except Refused as error:
            if error.status != 404:  # It is gone already.
                raise

    def _comments_path(self, kind: CommentKind) -> str:
        return f"{self._repository}/{kind}/{self.number}/comments"

    @cached_property
    def _login(self) -> str | None:
        """The token's user. None for a workflow's or an app's token, which may not ask."""
        try:
            return self._client.get("/user", User).login
        except Refused:
            return None
