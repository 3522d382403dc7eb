"""What `generate` and `chat` share: opening a language model, and printing its reply."""

import functools
import sys

import typer

from ssmrt.cli.export_cache import ExportCache
from ssmrt.runtime import Generator, Limits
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
    cache = ExportCache(device, dtype, quantize, say=functools.partial(typer.echo, err=True))
    cache.check(model)
    return Generator(cache.locate(model), device, threads, limits=None if is_url(model) else limits)


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = text.translate(_CONTROLS) if sys.stdout.isatty() else text
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
