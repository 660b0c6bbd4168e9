"""The event that started the workflow."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dpfix.bot.errors import BotError, first_problem
from dpfix.bot.pull import Repository, Tip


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
    pull_request: PullRequestEvent | None = None
    workflow_run: WorkflowRunEvent | None = None


def read_event(path: Path) -> Event:
    try:
        return TypeAdapter(Event).validate_json(path.read_bytes())
    except OSError as error:
        raise BotError(f"cannot read the event {path}: {error.strerror}") from None
    except ValidationError as error:
        raise BotError(f"{path} is not a GitHub event ({first_problem(error)})") from None
