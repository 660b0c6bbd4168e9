"""The failures that end a run of the bot with one line and exit status 2."""

from pydantic import ValidationError


class BotError(Exception):
    """Its message is shown to the user as it is."""


class Refused(BotError):
    """GitHub answered with a 4xx status. Asking again would not help."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @property
    def lacks_access(self) -> bool:
        """GitHub answers 404 as well as 403 to a token that may not do something."""
        return self.status in (403, 404)


class OutcomeUnknown(BotError):
    """The request failed in a way that does not tell whether GitHub carried it out."""


def first_problem(error: ValidationError) -> str:
    """One line about a document of the wrong shape, with none of its values."""
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    return f"{field}: {problem['msg']}" if field else problem["msg"]
