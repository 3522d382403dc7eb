import random

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from ssmrt.export.passes.einsum_lowering import lower_einsums

SIZES = dict(zip("bkdlce", (2, 3, 17, 19, 20, 1), strict=True))


def lowered(equation):
    """The op types of the lowered graph, once it is seen to agree with numpy. b and l are free."""
    given, result = equation.split("->")

    def value(name, labels):
        shape = [label if label in "bl" else SIZES[label] for label in labels]
        return ir.val(name, ir.DataType.DOUBLE, shape)

    inputs = [value(f"x{i}", labels) for i, labels in enumerate(given.split(","))]
    einsum = ir.node("Einsum", inputs, {"equation": equation}, outputs=[value("y", result)])
    end = ir.node("Identity", einsum.outputs, outputs=[value("z", result)])
    graph = ir.Graph(inputs, end.outputs, nodes=[einsum, end], opset_imports={"": 20}, name="g")
    model = ir.Model(graph, ir_version=10)
    lower_einsums(model)

    draw = np.random.default_rng(0).standard_normal
    arrays = [np.array(draw([SIZES[label] for label in labels])) for labels in given.split(",")]
    session = ort.InferenceSession(
        ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (actual,) = session.run(None, {f"x{i}": array for i, array in enumerate(arrays)})
    expected = np.einsum(equation, *arrays)
    np.testing.assert_allclose(actual, expected, atol=1e-9, strict=True, err_msg=equation)
    return [node.op_type for node in graph][:-1]


@pytest.mark.parametrize("equation", ["bkdl,kcd->bkcl", "bkcl,kdc->bkdl", "bld,dc->blc"])
def test_a_projection_is_one_product_that_copies_nothing(equation):
    assert lowered(equation) == ["MatMul"]


def test_a_diagonal_stays():
    assert lowered("dd,dc->c") == ["Einsum"]


def test_random_equations_agree_with_numpy():
    draw = random.Random(0)
    for _ in range(150):
        terms = [
            "".join(draw.sample("bkdlce", draw.randint(0, 4))) for _ in range(draw.randint(1, 3))
        ]
        labels = sorted(set("".join(terms)))
        result = "".join(draw.sample(labels, draw.randint(0, len(labels))))
        assert "Einsum" not in lowered(f"{','.join(terms)}->{result}")
