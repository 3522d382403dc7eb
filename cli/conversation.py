"""The loop of `ssmrt chat`: at a terminal, or with a message on each line of a pipe."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import typer

from ssmrt.cli.replies import print_text
from ssmrt.runtime import Chat, Chunk, Generator, Reply, Sampling, SsmrtError
from ssmrt.runtime.types.results import join_chunks

_HELP = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."


def converse(generator: Generator, sampling: Sampling, system: str | None) -> None:
    is_interactive = sys.stdin.isatty()
    opening: list[dict[str, object]] = []
    if system is not None:
        opening.append({"role": "system", "content": system})
    history = opening
    for line in _typed_lines() if is_interactive else _piped_lines():
        if line.strip() in ("/exit", "/quit", "/bye"):
            return
        if line.strip() == "/clear":
            history = opening
        elif line.strip() == "/help":
            typer.echo(_HELP, err=True)
        elif line.strip():
            asked: list[dict[str, object]] = [*history, {"role": "user", "content": line}]
            try:
                reply = _reply(generator, Chat(asked), sampling, may_stop=is_interactive)
                history = [*asked, reply.message]
            except SsmrtError as error:
                if not is_interactive:
                    raise
                typer.echo(f"error: {error}. That message was left out of the chat.", err=True)


def _reply(generator: Generator, chat: Chat, sampling: Sampling, *, may_stop: bool) -> Reply:
    """Prints the reply as it comes. One that the user stops is kept as far as it got."""
    chunks, is_reasoning = [Chunk()], False
    with (
        generator.submit(chat, sampling) as request,
        contextlib.suppress(KeyboardInterrupt) if may_stop else contextlib.nullcontext(),
    ):
        for chunk in request:
            chunks.append(chunk)
            if is_reasoning := is_reasoning or bool(chunk.reasoning):
                print_text(chunk.reasoning + "\n\n" * bool(chunk.content), is_reasoning=True)
                is_reasoning = not chunk.content
            print_text(chunk.content)
    print_text("\n\n" if may_stop else "\n")
    if chunks[-1].finish_reason == "length":
        typer.echo("note: the reply reached --max-tokens or the end of the context", err=True)
    return join_chunks(chunks)


def _typed_lines() -> Iterator[str]:
    if sys.platform != "win32":  # whose console edits lines by itself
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
