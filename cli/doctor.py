"""`ssmrt doctor`."""

import dataclasses
import json

import typer

from ssmrt.cli.options import AsJson
from ssmrt.cli.tables import print_table


def command(as_json: AsJson = False) -> None:
    """Show what this install can do, and how to get what is missing."""
    from ssmrt.runtime.tools.doctor import diagnose

    findings = diagnose()
    if as_json:
        typer.echo(json.dumps({each.subject: dataclasses.asdict(each) for each in findings}))
    else:
        rows: list[tuple[str, ...]] = []
        for each in findings:
            rows.append((each.subject, each.status, each.detail))
            rows += [("", "", f"fix: {each.fix}")] if each.fix else []
        print_table("", rows)
    if any(each.status == "broken" for each in findings):
        raise typer.Exit(1)
