"""A command's options from the environment and from a TOML file.

The command line comes first, then the environment, then the file.
"""

import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

_PREFIX = "SSMRT_"


def _take_defaults(context: typer.Context, file: Path | None) -> Path | None:
    """Runs before the other options are parsed, and gives them their defaults."""
    parameters = {p.name: p for p in context.command.params if p.name and p.name != "config"}
    in_file = {} if file is None else _read(file, parameters)
    context.default_map = {}
    for name, parameter in parameters.items():
        variable = _PREFIX + name.upper()
        takes_list = parameter.multiple or parameter.nargs != 1
        if text := os.environ.get(variable):
            origin, values = variable, _split(text, name) if takes_list else [text]
        elif name in in_file:
            origin, values = f"{name} in {file}", in_file[name]
        else:
            continue
        if not takes_list and len(values) != 1:
            raise typer.BadParameter(f"{origin} takes one value, not a list")
        context.default_map[name] = values if takes_list else values[0]
        context.meta[f"origin of {name}"] = origin
    return file


def name_the_origin(error: typer.BadParameter) -> None:
    """Makes the error name the variable or the file, if the bad value came from one."""
    if error.ctx is not None and error.param is not None and (name := error.param.name):
        source = error.ctx.get_parameter_source(name)
        if source is not None and source.name == "DEFAULT_MAP":
            error.param_hint = error.ctx.meta[f"origin of {name}"]


def _split(text: str, name: str) -> list[str]:
    """A key may hold a comma, so keys go on lines of their own."""
    lines = (text if name == "api_key" else text.replace(",", "\n")).splitlines()
    return [line.strip() for line in lines if line.strip()] or [text]


def _read(file: Path, names: Collection[str]) -> dict[str, list[str]]:
    """Each setting as the words that the command line would have."""
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise typer.BadParameter(f"{file} is not TOML in UTF-8 ({error})") from None
    settings: dict[str, list[str]] = {}
    for key, value in table.items():
        name, values = key.replace("-", "_"), value if isinstance(value, list) else [value]
        if name not in names:
            close = "".join(f" (try {n})" for n in difflib.get_close_matches(name, names, 1))
            raise typer.BadParameter(f"{file} sets {key!r}, which is no option{close}")
        if name in settings:
            raise typer.BadParameter(f"{file} sets {name} twice")
        if not all(isinstance(each, str | int | float) for each in values):
            raise typer.BadParameter(f"{key} in {file} must be text, a number or a list of those")
        settings[name] = list(map(str, values))
    return settings


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar=f"{_PREFIX}CONFIG",
        callback=_take_defaults,
        is_eager=True,
        help="A TOML file of these options, such as max-queue = 64. Each is also read from the "
        "environment, as in SSMRT_MAX_QUEUE.",
    ),
]
