"""The failures that end a run of the bot with one line and exit status 2."""

from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

_T = TypeVar("_T")


class BotError(Exception):
    """A failure whose message is shown to the user as it is."""


class Refused(BotError):
    """GitHub answered with a 4xx status. Asking again would not help."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @property
    def lacks_access(self) -> bool:
        """Whether the token may not do this, which GitHub answers with 404 as well as 403."""
        return self.status in (403, 404)


class OutcomeUnknown(BotError):
    """The request failed in a way that does not tell whether GitHub carried it out."""


def parse_json(content: bytes, shape: type[_T], complaint: str, *, strict: bool = False) -> _T:
    """Read JSON as `shape`, or raise `complaint` with the first problem and none of the values."""
    try:
        return TypeAdapter(shape).validate_json(content, strict=strict)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        detail = f"{field}: {problem['msg']}" if field else problem["msg"]
        raise BotError(f"{complaint} ({detail})") from None
