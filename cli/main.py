"""The `ssmrt` command."""

import signal
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from ssmrt.cli import bench, chat, doctor, export, generate, inspect, run, serve, tune
from ssmrt.cli.configuration import name_the_origin
from ssmrt.cli.stdio import write_utf8_on_windows

app = typer.Typer(
    help="Export Mamba, attention and depthwise models to ONNX, run them, and serve them.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("export")(export.command)
app.command("chat")(chat.command)
app.command("generate")(generate.command)
app.command("run")(run.command)
app.command("serve")(serve.command)
app.command("bench")(bench.command)
app.command("inspect")(inspect.command)
app.command("tune")(tune.command)
app.command("doctor")(doctor.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"ssmrt {metadata.version('ssmrt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


class _Interrupted(BaseException):
    """Unwinds past every handler of errors, so that nothing half-written stays behind."""


def _interrupt(number: int, _: object) -> NoReturn:
    raise _Interrupted(number)


def main() -> None:
    write_utf8_on_windows()
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False) or 0)
    except typer.TyperException as error:
        if isinstance(error, typer.BadParameter):
            name_the_origin(error)
        context = getattr(error, "ctx", None)
        hint = f"; see '{context.command_path} --help'" if context else ""
        _fail(f"{error.format_message().rstrip('.?')}{hint}")
    except _Interrupted as interruption:
        _fail("interrupted", 128 + interruption.args[0])
    except MemoryError:
        _fail("out of memory; use a smaller model or input, or a narrower type")
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        from ssmrt.runtime import SsmrtError  # not at the top, so that --help stays quick

        if not isinstance(error, SsmrtError):
            raise
        _fail(str(error))


def _fail(message: str, status: int = 2) -> NoReturn:
    typer.echo(f"error: {' '.join(message.splitlines())}", err=True)
    sys.exit(status)
