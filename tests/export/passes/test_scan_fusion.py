import numpy as np

from ssmrt.export.passes.scan_fusion import fuse_into_scans
from tests.export.passes.graphs import SCAN, SCAN_TYPES, SCAN_WEIGHTS, parse, random, rewritten


def block(dt, softplus, gate):
    return parse(
        f"""g(float[s0,s1,4] x, float[s0,s1,4] raw, float[s0,s1,1,3] B) => (float[s0,s1,4] out)
        <{SCAN_TYPES}> {{
            {dt}
            {SCAN.format(softplus)}
            {gate}
            s = Sigmoid(z)
            silu = Mul(z, s)
            out = Mul(y, silu)
        }}""",
        bias=random(4),
        twenty=np.float32(20),
        **SCAN_WEIGHTS,
    )


def test_bias_softplus_and_gate_move_into_the_scan():
    dt = "a = Add(raw, bias) big = Greater(a, twenty) p = Softplus(a) dt = Where(big, a, p)"
    model = block(dt, 0, "z = Neg(x)")
    assert rewritten(model, fuse_into_scans) == {"SelectiveScan": 1, "Neg": 1}


def test_a_second_softplus_and_a_gate_made_from_the_output_stay_outside():
    left = rewritten(block("dt = Softplus(raw)", 1, "z = Neg(y)"), fuse_into_scans)
    assert (left["Softplus"], left["Sigmoid"]) == (1, 1)
