"""Brings a pull request's comments in line with a review. Doing it twice changes nothing."""

import time
from collections.abc import Callable, Sequence

from dpfix.bot.client import ATTEMPTS
from dpfix.bot.comments import SUMMARY_MARKER, SUPERSEDED, Writer, remark_key, review_body
from dpfix.bot.errors import OutcomeUnknown, Refused
from dpfix.bot.pull import Comment, PullRequest
from dpfix.bot.review import Remark, Review

MAX_INLINE_COMMENTS = 30
"""Larger reviews trip GitHub's abuse detection. The summary lists the rest."""


class HeadMoved(Exception):
    """A newer commit has its own run, and this run's line numbers may be wrong for it."""


def inline_remarks(review: Review, pull: PullRequest) -> list[Remark]:
    """List the remarks that GitHub will take. A saved review may claim any line."""
    return [
        remark
        for remark in review.remarks
        if (anchor := remark.anchor)
        and anchor.path in pull.changes
        and pull.changes[anchor.path].shows(anchor.first, anchor.last)
    ]


class Publisher:
    def __init__(self, pull: PullRequest, review: Review, writer: Writer) -> None:
        self._pull = pull
        self._review = review
        self._writer = writer
        self.posted = self.rejected = self.cleared = 0

    def publish(self) -> None:
        self._check_head()
        wanted = {remark.key: remark for remark in inline_remarks(self._review, self._pull)}
        comments = self._pull.comments("pulls")
        marked = self._marked(comments)
        present = {key for key, _ in marked} & wanted.keys()
        missing = [remark for key, remark in wanted.items() if key not in present]
        self._post_inline(missing[: max(MAX_INLINE_COMMENTS - len(present), 0)])
        self._write_summary()
        answered = {comment.in_reply_to_id for comment in comments}
        # A finding in a file that could not be read is unknown, not fixed.
        unread = {file.path for file in self._review.skipped}
        for key, comment in marked:
            if key not in wanted and comment.path not in unread:
                self._clear(comment, has_replies=comment.id in answered)

    def _post_inline(self, remarks: Sequence[Remark]) -> None:
        if not remarks:
            return
        try:
            _post_once(
                lambda: self._pull.post_review(
                    self._review.head_sha, review_body(remarks), [*map(self._fields, remarks)]
                ),
                landed=lambda: not self._unposted(remarks),
            )
        except Refused as error:
            if error.status != 422:
                raise
            # One bad comment sinks the review, and the answer does not say which.
            self._check_head()
            for remark in self._unposted(remarks):
                self._post_alone(remark)
        self.posted = len(remarks) - self.rejected

    def _post_alone(self, remark: Remark) -> None:
        fields = {"commit_id": self._review.head_sha, **self._fields(remark)}
        try:
            _post_once(
                lambda: self._pull.post_comment("pulls", fields),
                landed=lambda: not self._unposted([remark]),
            )
        except Refused:
            self.rejected += 1

    def _write_summary(self) -> None:
        body = self._writer.summary()
        existing = self._find_summary()
        if existing is None:
            if not self._review.is_clean:
                _post_once(
                    lambda: self._pull.post_comment("issues", {"body": body}),
                    landed=lambda: self._find_summary() is not None,
                )
        elif existing.body != body:
            self._pull.edit_comment("issues", existing, body)

    def _clear(self, comment: Comment, *, has_replies: bool) -> None:
        if has_replies:
            # The discussion stays. The suggestion goes, since it may no longer be right.
            self._pull.edit_comment("pulls", comment, SUPERSEDED)
        else:
            self._pull.delete_comment("pulls", comment)
        self.cleared += 1

    def _check_head(self) -> None:
        if self._pull.current_head() != self._review.head_sha:
            raise HeadMoved

    def _find_summary(self) -> Comment | None:
        for comment in self._pull.comments("issues"):
            if comment.body.startswith(SUMMARY_MARKER) and self._pull.is_own(comment):
                return comment
        return None

    def _marked(self, comments: Sequence[Comment]) -> list[tuple[str, Comment]]:
        return [
            (key, comment)
            for comment in comments
            if (key := remark_key(comment.body)) and self._pull.is_own(comment)
        ]

    def _unposted(self, remarks: Sequence[Remark]) -> list[Remark]:
        present = {key for key, _ in self._marked(self._pull.comments("pulls"))}
        return [remark for remark in remarks if remark.key not in present]

    def _fields(self, remark: Remark) -> dict[str, object]:
        anchor = remark.anchor
        assert anchor is not None
        fields: dict[str, object] = {
            "path": anchor.path,
            "line": anchor.last,
            "side": "RIGHT",
            "body": self._writer.inline(remark),
        }
        if anchor.first < anchor.last:
            fields |= {"start_line": anchor.first, "start_side": "RIGHT"}
        return fields


def _post_once(post: Callable[[], None], landed: Callable[[], bool]) -> None:
    """Post, and before each retry look whether it landed: GitHub can answer 502 to a success."""
    for attempt in range(ATTEMPTS):
        try:
            post()
        except OutcomeUnknown:
            time.sleep(2.0**attempt)
            if landed():
                return
            if attempt + 1 == ATTEMPTS:
                raise
        else:
            return
