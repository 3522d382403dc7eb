"""The error that export raises."""

from ssmrt.runtime.errors import SsmrtError


class ExportError(SsmrtError):
    """A model could not be exported. The message is one line: the cause, then the fix."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote."""
    line = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    line = line.strip().rstrip(".")
    return line if len(line) <= 300 else line[:300] + "..."
