"""The one error that this layer raises."""


class SourceError(Exception):
    """A file cannot be read, parsed or written. The message is one line that names the cause."""
