"""How our torch ops become bare `ai.ssmrt` nodes.

The exporter would inline a body given here, so bodies are attached after every other pass.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema

from ssmrt.custom_ops import DOMAIN, OPS, VERSION, Op
from ssmrt.export.tracing.corrections import corrections

Translations = dict[Callable[..., Any], Callable[..., Any]]

_ATTRIBUTE_TYPES = {
    "bool": OpSchema.AttrType.INT,
    "int": OpSchema.AttrType.INT,
    "float": OpSchema.AttrType.FLOAT,
    "Optional[float]": OpSchema.AttrType.FLOAT,
    "str": OpSchema.AttrType.STRING,
    "List[int]": OpSchema.AttrType.INTS,
}


def translations() -> Translations:
    """Entries for torch.onnx.export's `custom_translation_table`."""
    return corrections() | {op.torch_op: _translation(op) for op in OPS.values()}


def _translation(op: Op[..., Any]) -> Callable[..., Sequence[ir.Value]]:
    def translate(*values: Any) -> Sequence[ir.Value]:
        arguments = op.named(values)
        attributes = {
            name: int(value) if isinstance(value, bool) else value
            for name in op.attributes
            if (value := arguments[name]) is not None and not (_is_list(value) and not value)
        }
        outputs = _operator(op, _output_count(op, arguments))(
            *(arguments[name] for name in op.inputs), **attributes
        )
        return [outputs] if isinstance(outputs, ir.Value) else list(outputs)

    return translate


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _output_count(op: Op[..., Any], arguments: dict[str, Any]) -> int:
    def placeholder(value: ir.Value) -> torch.Tensor:
        sizes = [size if isinstance(size, int) else 1 << 10 for size in value.shape or ()]
        return torch.empty(sizes, device="meta")

    return len(
        op.outputs(
            **{
                name: placeholder(value) if isinstance(value, ir.Value) else value
                for name, value in arguments.items()
            }
        )
    )


@cache
def _operator(op: Op[..., Any], output_count: int) -> onnxscript.values.Op:
    """A schema for the recorder alone: it is not registered with ONNX."""
    optional = OpSchema.FormalParameterOption.Optional
    kinds = {argument.name: str(argument.type) for argument in op.torch_op._schema.arguments}
    schema = OpSchema(
        op.op_type,
        DOMAIN,
        VERSION,
        inputs=[
            OpSchema.FormalParameter(name, "tensor(float)", param_option=optional)
            for name in op.inputs
        ],
        outputs=[OpSchema.FormalParameter(f"y{i}", "tensor(float)") for i in range(output_count)],
        attributes=[
            OpSchema.Attribute(name, _ATTRIBUTE_TYPES[kinds[name]], required=False)
            for name in op.attributes
        ],
    )
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, VERSION), op.op_type, schema)
