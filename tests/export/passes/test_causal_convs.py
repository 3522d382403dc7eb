import pytest

from ssmrt.export.passes.causal_convs import generalise_causal_convs, specialise_causal_convs
from tests.export.passes.graphs import parse, random, rewritten

CAUSAL = """g(float[s0,s1,4] x) => ({}) <float[s0,s1,4] y, float[s0,2,4] tail> {{
    y, tail = ai.ssmrt.CausalConv1d<activation="silu">(x, weight, bias)
}}"""
WEIGHTS = {"weight": random(4, 3), "bias": random(4)}


def test_there_and_back():
    model = parse(CAUSAL.format("float[s0,s1,4] y"), **WEIGHTS)
    assert rewritten(model, generalise_causal_convs) == {"DepthwiseConv": 1}
    assert rewritten(model, specialise_causal_convs) == {"CausalConv1d": 1}


def test_a_convolution_that_looks_ahead_runs_backwards():
    model = parse(
        """g(float[s0,s1,4] x) => (float[s0,s1,4] y) {
            y = ai.ssmrt.DepthwiseConv<channels_last=1, pads=[0,2]>(x, weight, bias)
        }""",
        **WEIGHTS,
    )
    assert rewritten(model, specialise_causal_convs) == {"DirectionalConv1d": 1}


def test_a_convolution_whose_state_is_read_stays_causal():
    model = parse(CAUSAL.format("float[s0,s1,4] y, float[s0,2,4] tail"), **WEIGHTS)
    assert rewritten(model, generalise_causal_convs) == {"CausalConv1d": 1}


@pytest.mark.parametrize("attributes", ["pads=[1,1]", 'pads=[2,0], activation="relu"'])
def test_other_convolutions_stay_general(attributes):
    model = parse(
        f"""g(float[s0,s1,4] x) => (float[s0,s1,4] y) {{
            y = ai.ssmrt.DepthwiseConv<channels_last=1, {attributes}>(x, weight, bias)
        }}""",
        **WEIGHTS,
    )
    assert rewritten(model, specialise_causal_convs) == {"DepthwiseConv": 1}
