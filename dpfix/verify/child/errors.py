"""What stops a job before the user's code can be judged."""


class SetupError(Exception):
    """The code cannot be tested here, through no fault of its own."""
