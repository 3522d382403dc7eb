import numpy as np
from onnx_ir.passes.common import NameFixPass

from ssmrt.export.passes.state_exposure import expose_padding
from tests.export.passes.graphs import parse, random, session


def test_a_dilated_causal_convolution_carries_its_last_inputs():
    text = "g(float[s0,4,s1] x) => (float[s0,3,s1] y) { y = Conv<pads=[4,0], dilations=[2]>(x, w) }"
    model, x = parse(text, w=random(3, 4, 3)), random(2, 4, 7)
    (whole,) = session(model).run(None, {"x": x})
    ((past, present),) = expose_padding(model, time={"s1"})
    past.name, present.name = "past.0.conv", "present.0.conv"
    model.graph.inputs.append(past)
    model.graph.outputs.append(present)
    NameFixPass()(model)
    streaming, past, pieces = session(model), np.zeros((2, 4, 4), np.float32), []
    for piece in np.split(x, [1, 3], axis=2):
        y, past = streaming.run(["y", "present.0.conv"], {"x": piece, "past.0.conv": past})
        pieces.append(y)
    np.testing.assert_allclose(np.concatenate(pieces, 2), whole, atol=1e-5)
