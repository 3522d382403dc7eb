import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from ssmrt.export.passes.widening import widen
from tests.export.passes.graphs import parse, random, run


@pytest.mark.parametrize("narrow", [ml_dtypes.bfloat16, np.float16])
def test_a_16_bit_graph_runs_in_fp32_on_the_same_weights(narrow):
    weight, name = random(4, 3).astype(narrow), np.dtype(narrow).name
    model = parse(
        f"""g({name}[2,4] x) => ({name}[2,3] y) {{
            wide = Cast<to=1>(x)
            back = Cast<to={ir.DataType.from_numpy(weight.dtype).value}>(wide)
            y = MatMul(back, weight)
        }}""",
        weight=weight,
    )
    widen(model)
    np.testing.assert_allclose(run(model)[0], random(2, 4) @ weight.astype(np.float32), rtol=1e-5)
