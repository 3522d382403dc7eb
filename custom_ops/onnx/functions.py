"""Turns the bodies into function overloads, and points a model's nodes at them.

A function cannot ask which inputs it was given or what their types are, so a body is traced once
for each variant of its node. A body takes the parameters of the op's reference.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ssmrt.custom_ops import DOMAIN, OPS, VERSION
from ssmrt.custom_ops.onnx import quantized_linear, quantized_moe
from ssmrt.custom_ops.onnx.builder.scope import new_scope
from ssmrt.custom_ops.onnx.builder.tensor import Tensor
from ssmrt.custom_ops.onnx.nbits import CONTRIB_DOMAIN

OPSET = 20
"""The version of the standard ops that exported graphs use."""

_OLDEST_OPSET = 18  # reductions take their axes as an input
_IR_WITH_OVERLOADS = 10
# For the ops whose usual body holds an op of onnxruntime's own.
_STANDARD_BODIES: dict[str, Callable[..., list[Tensor]]] = {
    "QuantizedLinear": quantized_linear.standard_body,
    "QuantizedMoE": quantized_moe.standard_body,
}


@dataclass(frozen=True)
class _Input:
    dtype: ir.DataType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class _Variant:
    op_type: str
    inputs: tuple[_Input | None, ...]
    attributes: tuple[Hashable, ...]
    opset: int


def attach_bodies(model: ir.Model, *, standard_only: bool = False) -> None:
    """Give every `ai.ssmrt` node of `model` a function that computes it, in place.

    The nodes' inputs must have a type and a rank. Nodes whose bodies come out the same share one
    function. Call this last: an optimiser would inline the functions and so lose the nodes.

    The functions are made of standard ops, and of onnxruntime's `MatMulNBits` for quantised
    matrices. With `standard_only` they dequantise those instead, which is several times slower.
    """
    for identifier in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[identifier]
    # onnxruntime forgets the overload of a node that is inside another function.
    if any(node.domain == DOMAIN for f in model.functions.values() for node in f.all_nodes()):
        InlinePass()(model)

    overloads: dict[str, dict[str, onnx.FunctionProto]] = defaultdict(dict)
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            variant = _variant(node, model.opset_imports.setdefault("", OPSET))
            function = _trace(variant, standard_only)
            node.overload = function.overload
            overloads[node.op_type][node.overload] = function
    for by_name in overloads.values():
        functions = [ir.serde.deserialize_function(proto) for proto in by_name.values()]
        if len(functions) > 1:
            functions.append(_refusal(max(functions, key=lambda f: len(f.outputs))))
        model.functions.update({function.identifier(): function for function in functions})
        model.opset_imports[DOMAIN] = VERSION
        model.ir_version = max(model.ir_version, _IR_WITH_OVERLOADS)


def _refusal(like: ir.Function) -> ir.Function:
    """An overload that no node calls, and that fails with a message if it is run anyway.

    onnxruntime before 1.27 ignores overloads and gives all nodes of an op the last function of that
    name. With this one last, it stops instead of computing something else.
    """
    parameters = [ir.Value(name=value.name) for value in like.inputs]
    message = "this model needs onnxruntime 1.27 or later, or the ssmrt library"
    with new_scope() as scope:
        (failed,) = scope.add("Concat", parameters[:1], {"axis": 99}, name=message)
        graph = scope.graph(parameters, scope.as_outputs([failed] * len(like.outputs)))
    graph.opset_imports.update(like.opset_imports)
    attributes = like.attributes.values()
    overload = f"{like.name}_unsupported"
    return ir.Function(DOMAIN, like.name, overload, graph=graph, attributes=attributes)


def _variant(node: ir.Node, opset: int) -> _Variant:
    if node.op_type not in OPS:
        raise ValueError(f"{DOMAIN} has no op {node.op_type!r}; it has {', '.join(OPS)}")
    if opset < _OLDEST_OPSET:
        raise ValueError(f"{DOMAIN} ops need opset {_OLDEST_OPSET} or later, not {opset}")
    op = OPS[node.op_type]
    if unknown := sorted(set(node.attributes) - set(op.attributes)):
        raise ValueError(f"{node.op_type} has no attribute {unknown[0]!r}")
    values = [*node.inputs, *[None] * (len(op.inputs) - len(node.inputs))]
    return _Variant(
        node.op_type,
        tuple(_input(node, name, value) for name, value in zip(op.inputs, values, strict=True)),
        tuple(_attribute(node, name) for name in op.attributes),
        opset,
    )


def _input(node: ir.Node, name: str, value: ir.Value | None) -> _Input | None:
    if value is None:
        return None
    stored = value.const_value
    dtype, shape = (value.dtype, value.shape) if stored is None else (stored.dtype, stored.shape)
    if dtype is None or shape is None:
        raise ValueError(
            f"input {name} of {node.op_type} node {node.name!r} has no type or no rank: "
            "run shape inference before attaching the bodies"
        )
    return _Input(dtype, tuple(size if isinstance(size, int) else None for size in shape))


def _attribute(node: ir.Node, name: str) -> Hashable:
    if name not in node.attributes:
        default: Hashable = OPS[node.op_type].__signature__.parameters[name].default
        return default
    attribute = node.attributes[name]
    if attribute.is_ref():
        raise ValueError(f"attribute {name} of {node.op_type} must be a value, not a reference")
    value: Hashable = attribute.value
    return tuple(attribute.as_ints()) if attribute.type == ir.AttributeType.INTS else value


@functools.lru_cache(maxsize=256)
def _trace(variant: _Variant, standard_only: bool) -> onnx.FunctionProto:
    op = OPS[variant.op_type]
    body = _STANDARD_BODIES.get(op.op_type, op.body) if standard_only else op.body
    parameters = [ir.Value(name=name) for name in op.inputs]
    arguments = [
        None if given is None else Tensor(parameter, given.dtype, given.shape)
        for parameter, given in zip(parameters, variant.inputs, strict=True)
    ]
    with new_scope() as scope:
        attributes = dict(zip(op.attributes, variant.attributes, strict=True))
        results = body(*arguments, **attributes)
        graph = scope.graph(parameters, scope.as_outputs([result.value for result in results]))
    graph.opset_imports[""] = variant.opset
    if any(node.domain == CONTRIB_DOMAIN for node in graph.all_nodes()):
        graph.opset_imports[CONTRIB_DOMAIN] = 1
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in op.attributes]
    function = ir.serde.serialize_function(
        ir.Function(DOMAIN, variant.op_type, graph=graph, attributes=declared)
    )
    digest = hashlib.sha256(function.SerializeToString()).hexdigest()
    function.overload = f"{variant.op_type}_{digest[:12]}"
    return function
