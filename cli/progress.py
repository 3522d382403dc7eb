"""The progress bar of the commands that take long."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields a function of the stage at hand and the share done. Shows only on a terminal."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    console = Console(stderr=True)
    # An estimate of the time left would jump about, as the stages differ in speed.
    columns = ("{task.description:20}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)

        def advance(stage: str, done: float) -> None:
            bar.update(task, description=stage, completed=max(done, bar.tasks[0].completed))

        yield advance
