"""What `generate` and `chat` share: opening a language model, and printing its reply."""

import functools
import sys

import typer

from ssmrt.cli.export_cache import ExportCache
from ssmrt.runtime import Generator, InputError, Limits
from ssmrt.runtime.backends import is_url

# A terminal would obey these, and could be made to hide or rewrite what it shows.
_CONTROLS = {
    code: "\N{REPLACEMENT CHARACTER}"
    for code in (*range(0x20), *range(0x7F, 0xA0))
    if chr(code) not in "\t\n"
} | {ord("\r"): ""}


def open_generator(
    model: str,
    device: str,
    threads: int | None,
    dtype: str | None,
    quantize: str | None,
    limits: Limits,
) -> Generator:
    if is_url(model) and limits.draft_tokens is not None:
        raise InputError("--draft-tokens is for a local model; give it to 'ssmrt serve' instead")
    cache = ExportCache(device, dtype, quantize, say=functools.partial(typer.echo, err=True))
    cache.check(model)
    return Generator(cache.locate(model), device, threads, limits=None if is_url(model) else limits)


def print_text(text: str, *, is_reasoning: bool = False) -> None:
    """Reasoning is dim, and goes to standard error so that a pipe gets the answer alone."""
    stream = sys.stderr if is_reasoning else sys.stdout
    if stream.isatty():
        text = text.translate(_CONTROLS)
        text = typer.style(text, dim=True) if is_reasoning else text
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
