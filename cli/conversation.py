"""The loop of `ssmrt chat`: at a terminal, or with a message on each line of a pipe."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import typer

from ssmrt.cli.replies import print_text
from ssmrt.runtime import Chat, Generator, Sampling, SsmrtError

_HELP = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."


def converse(generator: Generator, sampling: Sampling, system: str | None) -> None:
    is_interactive = sys.stdin.isatty()
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    for line in _typed_lines() if is_interactive else _piped_lines():
        if line.strip() in ("/exit", "/quit", "/bye"):
            return
        if line.strip() == "/clear":
            history = opening
        elif line.strip() == "/help":
            typer.echo(_HELP, err=True)
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                reply = _reply(generator, Chat(asked), sampling, may_stop=is_interactive)
                history = [*asked, {"role": "assistant", "content": reply}]
            except SsmrtError as error:
                if not is_interactive:
                    raise
                typer.echo(f"error: {error}. That message was left out of the chat.", err=True)


def _reply(generator: Generator, chat: Chat, sampling: Sampling, *, may_stop: bool) -> str:
    """Prints the reply as it comes. One that the user stops is kept as far as it got."""
    parts, ending = [], None
    with (
        generator.submit(chat, sampling) as request,
        contextlib.suppress(KeyboardInterrupt) if may_stop else contextlib.nullcontext(),
    ):
        for chunk in request:
            parts.append(chunk.text)
            print_text(chunk.text)
            ending = chunk.finish_reason
    print_text("\n\n" if may_stop else "\n")
    if ending == "length":
        typer.echo("note: the reply reached --max-tokens or the end of the context", err=True)
    return "".join(parts)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):  # some builds of Python have no line editing
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    signal.signal(signal.SIGINT, signal.default_int_handler)
    typer.echo(_HELP, err=True)
    while True:
        try:
            line = input("> ")
        except KeyboardInterrupt:
            print_text("\n")
            continue
        except EOFError:
            print_text("\n")
            return
        yield line


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")
