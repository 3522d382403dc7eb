import numpy as np

from ssmrt.export.passes.constant_folding import fold_constants
from tests.export.passes.graphs import parse, random


def test_the_widest_mamba_decay_is_folded_and_a_projection_is_not_copied():
    model = parse(
        """g(float[1] x) => (float[8192,16] a, float[1024,1024] b) {
            decay = Exp(A_log)
            negated = Neg(projection)
            a = Mul(x, decay)
            b = Mul(x, negated)
        }""",
        A_log=random(8192, 16),
        projection=np.ones((1024, 1024), np.float32),
    )
    fold_constants(model)
    assert sorted(node.op_type for node in model.graph) == ["Mul", "Mul", "Neg"]
