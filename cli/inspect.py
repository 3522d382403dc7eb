"""`ssmrt inspect`."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from ssmrt.cli.options import AsJson, Device, Model

if TYPE_CHECKING:
    from ssmrt.runtime import StateSpec, TensorSpec
    from ssmrt.runtime.metadata import LanguageMetadata


def command(model: Model, device: Device = "auto", as_json: AsJson = False) -> None:
    """Show a model's inputs, states and ops, and what runs each op on a device."""
    from ssmrt.runtime import ModelError, Session
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.feeds import find_states
    from ssmrt.runtime.inspection import OpPlacement, place_ops
    from ssmrt.runtime.model_file import read_model_file

    facts: dict[str, object] = {"model": model}
    ops: list[OpPlacement] = []
    if is_url(model):
        with Session(model, device) as session:
            inputs, outputs, facts["device"] = session.inputs, session.outputs, session.device
    else:
        file = read_model_file(model)
        inputs, outputs = file.inputs, file.outputs
        facts |= {"bytes": file.size, "nodes": sum(file.ops.values())}
        facts |= _language_facts(file.language) if file.language else {}
        try:
            chosen, ops = place_ops(file, device)
            facts |= {"device": chosen.name, "device_reason": chosen.reason}
        except ModelError as error:
            if not (file.has_bf16 and device == "auto"):  # still worth a look where it cannot run
                raise
            facts |= {"device": None, "device_reason": str(error)}
            ops = [OpPlacement(".".join(filter(None, k)), n, "-", "") for k, n in file.ops.items()]
    states = find_states(inputs, outputs)

    if as_json:
        facts |= {"inputs": _records(inputs), "outputs": _records(outputs)}
        facts |= {"states": _records(states), "ops": [dataclasses.asdict(op) for op in ops]}
        typer.echo(json.dumps(facts))
        return
    carried = {name for state in states for name in (state.past, state.present)}
    _table("", [(key.replace("_", " "), _readable(value)) for key, value in facts.items()])
    _table("inputs", [(spec.name, str(spec)) for spec in inputs if spec.name not in carried])
    _table("outputs", [(spec.name, str(spec)) for spec in outputs if spec.name not in carried])
    _table("states (past.* in, present.* out; for each slot or page)", _state_rows(states))
    _table("ops", [(op.op, str(op.count), op.runs_on, op.reason) for op in ops])


def _language_facts(language: "LanguageMetadata") -> dict[str, object]:
    return {
        "family": language.family,
        "dtype": language.dtype,
        "tokens": language.token_count,
        "tokenizer": language.tokenizer,
        "end_tokens": language.end_tokens,
        "chat_template": language.chat_template is not None,
        "context_limit": language.context_limit,
        "sampling_defaults": dataclasses.asdict(language.defaults),
        "notes": language.notes,
    }


def _records(specs: Sequence["TensorSpec | StateSpec"]) -> list[dict[str, object]]:
    return [
        {"name": s.name, "dtype": None if s.dtype is None else s.dtype.name, "shape": s.shape}
        for s in specs
    ]


def _readable(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case None | ():
            return "none"
        case tuple():
            return "; ".join(map(str, value))
        case dict():
            return ", ".join(f"{key} {setting:g}" for key, setting in value.items())
    return str(value)


def _state_rows(states: Sequence["StateSpec"]) -> list[tuple[str, ...]]:
    """One row for each kind of state, with the layers that have it."""
    groups: dict[tuple[str, str], list[StateSpec]] = defaultdict(list)
    for state in states:
        groups[state.name.partition(".")[2], f"{state.dtype.name} {state.shape}"].append(state)
    rows: list[tuple[str, ...]] = []
    for (kind, layout), group in groups.items():
        sizes = [size for size in group[0].shape if isinstance(size, int)]
        total = len(group) * math.prod(sizes) * group[0].dtype.itemsize
        name = f"past.{group[0].name}" if len(group) == 1 else f"past.*.{kind} x {len(group)}"
        rows.append((name, layout, f"{total:,} bytes" if len(sizes) == len(group[0].shape) else ""))
    return rows


def _table(title: str, rows: Sequence[Sequence[str]]) -> None:
    if title and rows:
        typer.echo(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        printable = "".join(c if c.isprintable() else "?" for c in line.rstrip())
        typer.echo(f"  {printable}" if title else printable)
