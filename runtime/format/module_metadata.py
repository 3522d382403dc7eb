"""What export worked out about a module's graph, stored in the file's ONNX metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import pydantic

from ssmrt.runtime.errors import ModelError, printable
from ssmrt.runtime.format.conditions import BINARY, UNARY, Condition, Expression, Operation, Size
from ssmrt.runtime.types.tensors import TensorSpec

VERSION = 1
_KEY = "ssmrt.module"


@dataclass(frozen=True, kw_only=True)
class ModuleMetadata:
    """The defaults are those of a file about which nothing is known."""

    version: int = VERSION
    conditions: tuple[Condition, ...] = ()
    independent_rows: bool = False
    """Whether row i of every output depends only on row i of the inputs, along their first axes.
    Only then may the requests of different clients share a run."""
    latency: int | None = None
    """For a stream: the most steps of input that must follow a step before its outputs come."""
    output_axes: dict[str, int | None] = field(default_factory=dict)
    """For a stream: each output's axis of time, or None if it describes the stream so far."""


_ADAPTER = pydantic.TypeAdapter(ModuleMetadata)


def write_module_metadata(metadata: ModuleMetadata) -> dict[str, str]:
    """The entry to add to an exported module's `metadata_props`."""
    return {_KEY: json.dumps(asdict(metadata), allow_nan=False)}


def read_module_metadata(
    entries: Mapping[str, str], inputs: Sequence[TensorSpec]
) -> ModuleMetadata:
    """Checks the entry against the graph's `inputs`."""
    try:
        metadata = _ADAPTER.validate_json(entries.get(_KEY, "{}"))
    except pydantic.ValidationError as error:
        fault = printable(error.errors()[0]["msg"])
        raise ModelError(f"the model's metadata is damaged ({fault}); export it again") from None
    if metadata.version > VERSION:
        raise ModelError(
            f"the model's module metadata has version {metadata.version} and this ssmrt reads up "
            f"to {VERSION}; upgrade ssmrt or export the model again"
        )
    ranks = {spec.name: len(spec.shape or ()) for spec in inputs}
    for condition in metadata.conditions:
        if not _is_well_formed(condition.test, ranks):
            raise ModelError(
                f"the model's condition {printable(condition.text)} does not fit its inputs; "
                "export it again"
            )
    return metadata


def _is_well_formed(expression: Expression, ranks: Mapping[str, int]) -> bool:
    if isinstance(expression, Size):
        return 0 <= expression.axis < ranks.get(expression.input, 0)
    if isinstance(expression, Operation):
        known = {1: UNARY, 2: BINARY}.get(len(expression.operands), {})
        return expression.operator in known and all(
            _is_well_formed(operand, ranks) for operand in expression.operands
        )
    return True
