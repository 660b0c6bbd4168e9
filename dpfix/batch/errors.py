"""The one error that a batch raises."""


class BatchError(Exception):
    """Its message is shown to the user as it is."""
