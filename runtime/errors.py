"""The errors that a user can cause. Each message is one line that gives the cause and the fix."""


class SsmrtError(Exception):
    """The base of every error that the runtime raises on purpose."""


class InputError(SsmrtError, ValueError):
    """A prompt, tensor, option or saved state that cannot be used as given."""


class MemoryLimitError(InputError):
    """Inputs on which a run needs more memory than `max_run_bytes`."""


class ContextLengthError(InputError):
    """A prompt that is longer than `limit` tokens, the most that the model can be given."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class ModelError(SsmrtError):
    """A model file that is missing, damaged, too new or of the wrong kind."""


class DeviceError(SsmrtError):
    """A device that was asked for and cannot be had."""


class OverloadedError(SsmrtError):
    """The queue is full; the same request may succeed later."""


class InferenceError(SsmrtError):
    """A request that was accepted and then failed, for example on logits that are not finite."""


def printable(text: str, most: int = 200) -> str:
    """Words from a file or a request, cut short and escaped so that a message stays one line."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: most + 1])
    return escaped if len(escaped) <= most else escaped[:most] + "..."
