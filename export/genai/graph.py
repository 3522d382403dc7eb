"""The packed graph, between the two nodes that give it the inputs and outputs of genai.

genai feeds a padded batch, and binds each state as both input and output. It knows a KV cache of
(batch, heads, max_length, head_size), which our attention takes as one page for each sequence. Its
recurrent states are pairs of one shape, which few families have, so one tensor holds all the pools
end to end. csrc/ort/provider_genai.cc runs the two nodes without copying; their bodies define them.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops.onnx.builder.scope import new_scope
from ssmrt.custom_ops.onnx.builder.tensor import Tensor, arange, concat, constant, minimum, node
from ssmrt.export.genai.config import IDS_INPUT, Vocabulary, state_name
from ssmrt.models import StateSpec
from ssmrt.runtime.format.checksums import TENSOR_KEY
from ssmrt.runtime.format.stored_tensors import stored_tensors

_DOMAIN, _VERSION = "ai.ssmrt.genai", 1
_INDEX_INPUTS = ("input_ids", "offsets", "slots", "past_lengths", "logit_rows", "block_table")
_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64

_Shape = Sequence[int | str]


def genai_graph(path: Path, specs: Sequence[StateSpec], vocabulary: Vocabulary) -> ir.Model:
    """From the exported model at `path`, whose side file keeps the weights."""
    model = ir.load(path)
    model.metadata_props.clear()
    for tensor in stored_tensors(path.read_bytes()):  # where the provider can read them
        if tensor.checksum:
            model.metadata_props[f"{TENSOR_KEY}.{tensor.name}"] = tensor.checksum
    graph = model.graph
    packed = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    graph.inputs.clear()
    graph.outputs.clear()

    def states(paged: bool, side: str) -> list[ir.Value]:
        return [packed[f"{side}.{spec.name}"] for spec in specs if spec.paged == paged]

    ids = _value(IDS_INPUT, _INT32, ("batch", "length"))
    mask = _value("attention_mask", _INT32, ("batch", "total_length"))
    graph.inputs.extend([ids, mask])
    graph.outputs.append(logits := _value("logits", _FLOAT, ("batch", 1, vocabulary.width)))
    packed["logits"].name = "packed_logits"
    caches = states(True, "past")
    _expose_kv_cache(graph, caches, states(True, "present"))

    rows = [spec.shape for spec in specs if not spec.paged]
    past_state, present_state = [], []
    if rows:
        shape = ("batch", 1, 1, max(sum(map(math.prod, rows)), 1))
        past_state.append(_value(state_name("past", 0, "recurrent"), _FLOAT, shape))
        present_state.append(_value(state_name("present", 0, "recurrent"), _FLOAT, shape))
        graph.inputs.extend(past_state)
        graph.outputs.extend(present_state)
    lengths = _add_lengths(graph, caches, is_recurrent=bool(rows))

    indices = [packed.get(name) or _value(name, _INT32, ("batch", 1)) for name in _INDEX_INPUTS]
    pack = _function_call(
        model,
        "PackBatch",
        lambda ids, mask, _, *state: _pack(ids, mask, state, rows, vocabulary),
        [ids, mask, lengths, *past_state],
        [*indices, *states(False, "past")],
        version=_VERSION,
        token_count=vocabulary.token_count,
        pool_shapes=[size for row in rows for size in (len(row), *row)],
    )
    unpack = _function_call(
        model,
        "UnpackBatch",
        lambda logits, *pools: _unpack(logits, pools, vocabulary),
        [packed["logits"], *states(False, "present")],
        [logits, *present_state],
        width=vocabulary.width,
        banned_tokens=list(vocabulary.banned),
    )
    graph.insert_before(graph[0], pack)
    graph.append(unpack)
    return model


def _expose_kv_cache(graph: ir.Graph, past: list[ir.Value], present: list[ir.Value]) -> None:
    """The lists hold each layer's keys and then its values."""
    for side, values, ports in (("past", past, graph.inputs), ("present", present, graph.outputs)):
        for index, value in enumerate(values):
            assert value.shape is not None
            value.name = state_name(side, index // 2, ("key", "value")[index % 2])
            value.shape = ir.Shape(["batch", value.shape[1], "max_length", value.shape[3]])
            ports.append(value)


def _add_lengths(graph: ir.Graph, caches: list[ir.Value], *, is_recurrent: bool) -> ir.Value:
    """A state in which the provider counts each sequence's tokens, to notice any that it missed.

    genai rewinds only to 0 or to a snapshot once a model has a recurrent state, so a model with
    attention alone counts in one more layer of the KV cache.
    """

    def carried(layer: int, kind: str, dtype: ir.DataType | None, shape: _Shape) -> ir.Value:
        graph.inputs.append(past := _value(state_name("past", layer, kind), dtype, shape))
        graph.outputs.append(present := _value(state_name("present", layer, kind), dtype, shape))
        graph.append(ir.node("Identity", [past], outputs=[present], name=present.name))
        return past

    if not is_recurrent:
        layer, shape = len(caches) // 2, ("batch", 1, "max_length", 2)
        carried(layer, "value", caches[0].dtype, shape)
        return carried(layer, "key", caches[0].dtype, shape)
    # genai's beam search never reorders recurrent states. It refuses a KV cache of a fixed length.
    for kind in () if caches else ("key", "value"):
        carried(0, kind, _FLOAT, ("batch", 1, 1, 1))
    return carried(0, "conv", _INT32, ("batch", 1, 1))


def _pack(
    ids: Tensor,
    mask: Tensor,
    state: Sequence[Tensor],
    rows: Sequence[tuple[int, ...]],
    vocabulary: Vocabulary,
) -> list[Tensor]:
    batch = ids.measure(0)
    is_token = mask.narrow(1, -ids.measure(1), None)
    lengths = is_token.sum(1)
    ends = lengths.cumsum(0)
    tokens = node("Compress", ids.reshape(-1), is_token.reshape(-1).to(ir.DataType.BOOL))
    slots = arange(batch).to(_INT32)
    outputs = [
        minimum(tokens, vocabulary.token_count - 1).to(_INT64),  # the pad token has no embedding
        ends.pad(0, 1, 0),
        slots,
        mask.sum(1) - lengths,
        ends - 1,
        slots.unsqueeze(1),
    ]
    first = 0
    for row in rows:
        end = first + math.prod(row)
        outputs.append(state[0].reshape(-1)[batch * first : batch * end].reshape(batch, *row))
        first = end
    return outputs


def _unpack(logits: Tensor, pools: Sequence[Tensor], vocabulary: Vocabulary) -> list[Tensor]:
    count, width = vocabulary.token_count, vocabulary.width
    never = [*vocabulary.banned, *range(count, width)]
    bias = node(
        "ScatterElements",
        constant(0).expand(width),
        constant(never, _INT64),
        constant(np.full(len(never), -np.inf)),
    )
    outputs = [(logits[..., :count].pad(1, 0, width - count) + bias).unsqueeze(1)]
    if pools:
        state = concat([pool.reshape(-1) for pool in pools])
        outputs.append(state.reshape(logits.measure(0), 1, 1, -1))
    return outputs


def _function_call(
    model: ir.Model,
    op_type: str,
    body: Callable[..., list[Tensor]],
    inputs: list[ir.Value],
    outputs: list[ir.Value],
    **attributes: int | list[int],
) -> ir.Node:
    """Adds `body` to the model as a function, and returns the node that calls it."""
    parameters = [ir.Value(name=f"input_{index}") for index in range(len(inputs))]
    arguments = [
        Tensor(parameter, value.dtype or _FLOAT, (None,) * len(value.shape or ()))
        for parameter, value in zip(parameters, inputs, strict=True)
    ]
    with new_scope() as scope:
        results = [result.value for result in body(*arguments)]
        graph = scope.graph(parameters, scope.as_outputs(results))
    graph.opset_imports[""] = model.opset_imports[""]
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    function = ir.Function(_DOMAIN, op_type, graph=graph, attributes=declared)
    model.functions[function.identifier()] = function
    model.opset_imports[_DOMAIN] = _VERSION
    given = {name: value for name, value in attributes.items() if value != []}
    return ir.node(op_type, inputs, given, domain=_DOMAIN, outputs=outputs, name=op_type)


def _value(name: str, dtype: ir.DataType | None, shape: _Shape) -> ir.Value:
    return ir.val(name, dtype, ir.Shape(shape))
