"""Move between `CausalConv1d` and the `DepthwiseConv` that computes the same thing.

Only the general op can change its layout or run backwards, so the layout passes see that one.
The causal op has the faster kernel and carries state, so the file gets it wherever it fits.
"""

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    OUR,
    Attribute,
    constant,
    insert,
    nodes_of,
    readers,
    replace,
    shape_of,
    source,
)


def generalise_causal_convs(model: ir.Model) -> None:
    for node in nodes_of(model, OUR + "CausalConv1d"):
        weight, (y, state) = constant(node.inputs[1]), node.outputs
        if weight is None or any(node.inputs[3:]) or readers(state) != []:
            continue
        activation = node.attributes.get_string("activation", "none")
        attributes: dict[str, Attribute] = {
            "pads": [weight.shape[1] - 1, 0],
            "channels_last": 1,
            "activation": activation,
        }
        general = insert(node, OUR + "DepthwiseConv", node.inputs, attributes, shape=shape_of(y))
        replace(y, general)


def specialise_causal_convs(model: ir.Model) -> None:
    for node in nodes_of(model, OUR + "DepthwiseConv"):
        weight, y, attributes = constant(node.inputs[1]), node.outputs[0], node.attributes
        activation = attributes.get_string("activation", "none")
        if weight is None or weight.ndim != 2 or activation not in ("none", "silu"):
            continue
        channels, width = weight.shape
        steps = [*attributes.get_ints("strides", ()), *attributes.get_ints("dilations", ())]
        is_plain = attributes.get_int("channels_last", 0) and all(step == 1 for step in steps)
        is_causal = width > 1 and list(attributes.get_ints("pads", ())) == [width - 1, 0]
        if is_plain and is_causal and shape_of(source(node))[-1] == channels:
            causal = insert(
                node,
                OUR + "CausalConv1d",
                node.inputs,
                {"activation": activation},
                shape=shape_of(y),
            )
            producer = causal.producer()
            assert producer is not None
            producer.resize_outputs(2)
            state = producer.outputs[1]
            state.dtype = ir.DataType.FLOAT
            state.shape = ir.Shape([shape_of(y)[0], width - 1, channels])
            replace(y, causal)
