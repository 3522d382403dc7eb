"""Aligned columns of plain text, never wrapped, so that they can be searched."""

from collections.abc import Sequence

import typer


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Prints nothing for no rows. Cells may come from a file, so control characters are hidden."""
    if title and rows:
        typer.echo(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        printable = "".join(c if c.isprintable() else "?" for c in line.rstrip())
        typer.echo(f"  {printable}" if title else printable)
