"""One run of the bot: get a review, then deliver it."""

from dataclasses import dataclass
from pathlib import Path

from dpfix.bot import log
from dpfix.bot.changes import ChangedFile
from dpfix.bot.client import Client
from dpfix.bot.comments import Writer
from dpfix.bot.errors import BotError, Refused
from dpfix.bot.event import Event
from dpfix.bot.publish import HeadMoved, Publisher, inline_remarks
from dpfix.bot.pull import Details, PullRequest
from dpfix.bot.remarks import remarks_on
from dpfix.bot.review import Review, load_review, save_review
from dpfix.bot.survey import SettingsFor, survey
from dpfix.bot.trees import Trees
from dpfix.engine.results import FileResult


@dataclass(frozen=True)
class Reviewed:
    """A review, with the state of the pull request that it is about."""

    pull: PullRequest
    details: Details
    changes: list[ChangedFile]
    review: Review

    @property
    def writer(self) -> Writer:
        return Writer(self.review, self.details.html_url, {c.filename for c in self.changes})


def analyse(pull: PullRequest, expected_head: str | None, settings_for: SettingsFor) -> Reviewed:
    details = pull.details()
    if expected_head not in (None, details.head.sha):
        raise HeadMoved
    changes = pull.changed_files()
    result = survey(Trees(pull, details, changes, Path.cwd()), changes, settings_for)
    by_path = {change.filename: change for change in changes}
    review = Review(
        version=1,
        number=pull.number,
        head_sha=details.head.sha,
        remarks=tuple(remark for group in result.groups for remark in remarks_on(group, by_path)),
        patches=tuple(patch for group in result.groups for patch in _as_text(group)),
        skipped=result.skipped,
        unlisted_files=max(details.changed_files - len(changes), 0),
    )
    return Reviewed(pull, details, changes, review)


def load(client: Client, repository: str, event: Event, path: Path) -> Reviewed:
    """A saved review, once GitHub confirms that it is about the run that started this one."""
    run = event.workflow_run
    if run is None:
        raise BotError("--load needs a workflow_run event, to check the file against")
    review = load_review(path)
    if review.head_sha != run.head_sha:
        raise BotError(f"{path} is about another commit than the run that saved it")
    # The event names no pull request for a fork, so the number has to come from the file.
    pull = PullRequest(client, repository, review.number)
    details = pull.details()
    if details.head.repo != run.head_repository:
        raise BotError(f"{path} names a pull request from another repository than its run's")
    if details.head.sha != run.head_sha:
        raise HeadMoved
    return Reviewed(pull, details, pull.changed_files(), review)


def preview(reviewed: Reviewed) -> None:
    for remark in inline_remarks(reviewed.review, reviewed.changes):
        assert remark.anchor is not None
        path, first, last = remark.anchor.path, remark.anchor.first, remark.anchor.last
        lines = f"{first}-{last}" if first < last else str(last)
        log.show(f"=== Comment on {path}:{lines}\n{reviewed.writer.inline(remark)}\n")
    log.show(f"=== Summary\n{reviewed.writer.summary()}")


def save(reviewed: Reviewed, path: Path) -> None:
    save_review(reviewed.review, path)
    log.annotate(reviewed.review, reviewed.writer.summary())


def post(reviewed: Reviewed) -> None:
    review = reviewed.review
    publisher = Publisher(reviewed.pull, review, reviewed.writer)
    try:
        tally = publisher.publish(inline_remarks(review, reviewed.changes))
    except BotError as error:
        log.annotate(review, reviewed.writer.summary())
        if not (isinstance(error, Refused) and error.lacks_access):
            raise
        log.say("the token may not write here, so see the annotations and the step summary")
        return
    log.say(
        f"findings: {sum(not finding.is_note for finding in review.findings)}; "
        f"inline comments posted: {tally.posted}, cleared: {tally.cleared}"
        + (
            f", refused by GitHub and left to the summary: {tally.rejected}"
            if tally.rejected
            else ""
        )
    )


def _as_text(group: list[FileResult]) -> list[str | None]:
    """Linked files share one patch, so that a summary short of room shows all of them or none."""
    patches = [file.patch for file in group if file.patch]
    try:
        return [b"".join(patches).decode()] if patches else []
    except UnicodeDecodeError:
        return [None] * len(patches)
