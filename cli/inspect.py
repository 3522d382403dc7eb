"""`ssmrt inspect`."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ssmrt.cli.options import AsJson, Device, Model, Threads
from ssmrt.cli.tables import print_table

if TYPE_CHECKING:
    from ssmrt.runtime import StateSpec, TensorSpec
    from ssmrt.runtime.format.metadata import LanguageMetadata
    from ssmrt.runtime.format.module_metadata import ModuleMetadata
    from ssmrt.runtime.format.task import Task
    from ssmrt.runtime.native.handles import Compiled, CompiledModule
    from ssmrt.runtime.native.kernel_log import Candidate, Choice
    from ssmrt.runtime.ort.loaded_model import LoadedModel


def command(
    model: Model,
    device: Device = "auto",
    threads: Threads = None,
    batch: Annotated[int, typer.Option(min=1, help="Show the kernels for this batch size.")] = 1,
    length: Annotated[
        int, typer.Option(min=1, help="And for a prompt, or other free axes, of this size.")
    ] = 256,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Or for the inputs in this .npz.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's inputs, states and ops, and which kernel or provider runs each, and why."""
    from ssmrt.runtime import InputError, ModelError, Session
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.format.model_file import read_model_file
    from ssmrt.runtime.ort.feeds import find_states
    from ssmrt.runtime.ort.loaded_model import LoadedModel
    from ssmrt.runtime.ort.provider import GraphNotTakenError
    from ssmrt.runtime.tools.inspection import OpPlacement, place_ops

    facts: dict[str, object] = {"model": model}
    ops: list[OpPlacement] = []
    choices: Sequence[Choice] = ()
    compiled: Compiled | CompiledModule | None = None
    if is_url(model):
        with Session(model, device, threads) as session:
            inputs, outputs, facts["device"] = session.inputs, session.outputs, session.device
    else:
        file = read_model_file(model)
        inputs, outputs = file.inputs, file.outputs
        facts |= {"bytes": file.size, "nodes": sum(file.ops.values())}
        facts |= _language_facts(file.language) if file.language else _module_facts(file.module)
        facts |= _task_facts(file.task) if file.task else {}
        try:
            loaded = LoadedModel(file, device, threads, record_placement=True)
        except (ModelError, GraphNotTakenError) as error:  # still worth a look where it cannot run
            if isinstance(error, ModelError) and not (file.has_bf16 and device == "auto"):
                raise
            facts |= {"device": None, "device_reason": str(error)}
            ops = [OpPlacement(".".join(filter(None, k)), n, "-", "") for k, n in file.ops.items()]
        else:
            facts |= {"device": loaded.device, "device_reason": loaded.placement.reason}
            ops = place_ops(loaded)
            try:
                choices = _choices(loaded, batch, length, source)
            except InputError as error:
                if source is not None:
                    raise
                facts["kernels_not_shown"] = f"give --length or --input, since {error}"
            compiled = loaded.compiled  # a module has steps once it has run
    states = find_states(inputs, outputs)

    if as_json:
        facts |= {"inputs": _records(inputs), "outputs": _records(outputs)}
        facts |= {"states": _records(states), "ops": [dataclasses.asdict(op) for op in ops]}
        facts |= {"compiled": dataclasses.asdict(compiled)} if compiled else {}
        typer.echo(json.dumps(facts | {"kernels": [dataclasses.asdict(c) for c in choices]}))
        return
    carried = {name for state in states for name in (state.past, state.present)}
    print_table("", [(key.replace("_", " "), _readable(value)) for key, value in facts.items()])
    print_table("inputs", [(spec.name, str(spec)) for spec in inputs if spec.name not in carried])
    print_table("outputs", [(spec.name, str(spec)) for spec in outputs if spec.name not in carried])
    print_table("states (past.* in, present.* out; for each slot or page)", _state_rows(states))
    print_table("ops", [(op.op, str(op.count), op.runs_on, op.reason) for op in ops])
    if compiled:
        print_table("compiled", _compiled_rows(compiled))
    for choice in choices:
        rows = [(each.name, _verdict(each, choice)) for each in choice.candidates]
        print_table(f"{choice.op} {choice.bucket}", rows)


def _choices(loaded: "LoadedModel", batch: int, length: int, source: Path | None) -> list["Choice"]:
    from ssmrt.runtime.session import session_over
    from ssmrt.runtime.tools import tuning
    from ssmrt.runtime.tools.array_files import read_arrays, select_inputs
    from ssmrt.runtime.tools.bench import example_inputs

    if not loaded.runs_our_kernels:
        return []
    if source is not None:
        return tuning.run_choices(loaded, select_inputs(session_over(loaded), read_arrays(source)))
    if loaded.layout is not None:
        return tuning.step_choices(loaded, batch, length)
    return tuning.run_choices(loaded, example_inputs(session_over(loaded), batch, length))


def _compiled_rows(compiled: "Compiled | CompiledModule") -> list[tuple[str, str]]:
    from ssmrt.runtime.native.handles import CompiledModule

    rows = [("weights copied", f"{compiled.packed_bytes:,} bytes")]
    if isinstance(compiled, CompiledModule):
        rows.append(("nodes left", _readable(len(compiled.left))))
        for number, region in enumerate(compiled.regions, 1):
            rows.append((f"region {number}", f"{region.nodes:,} nodes"))
            rows.append(("  steps", _readable(region.steps or None)))
            rows.append(("  fusions", _readable(region.fusions or None)))
        return rows
    for tokens, program in (("many", compiled.many_tokens), ("few", compiled.few_tokens)):
        rows.append((f"steps for {tokens} tokens", _readable(program.steps)))
        rows.append((f"fusions for {tokens} tokens", _readable(program.fusions or None)))
    return rows


def _verdict(candidate: "Candidate", choice: "Choice") -> str:
    if candidate.declined:
        return f"declined: {candidate.declined}"
    if candidate.wrong:
        return "dropped: it failed, or differed from the general kernel"
    time = (
        "not timed" if candidate.nanoseconds is None else f"{candidate.nanoseconds / 1e3:,.1f} us"
    )
    if candidate.name != choice.kernel:
        return time
    return f"{time}, chosen by {'tuning' if choice.tuned else 'the heuristic'}"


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
        "generation_rules": tuple(name for name, rule in vars(language.rules).items() if rule),
        "notes": language.notes,
    }


def _module_facts(module: "ModuleMetadata") -> dict[str, object]:
    return {
        "conditions": tuple(map(str, module.conditions)),
        "independent_rows": module.independent_rows,
    }


def _task_facts(task: "Task") -> dict[str, object]:
    settings = (f"{name} {value}" for name, value in vars(task.input).items() if value)
    return {
        "task": task.kind,
        "preprocessing": tuple(settings),
        "tokenizer": task.tokenizer is not None,
        "labels": len(task.labels),
        "batching": task.batching,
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
