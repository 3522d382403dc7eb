"""The error that a bad checkpoint raises."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read. The message is one line, with the cause and the fix."""
