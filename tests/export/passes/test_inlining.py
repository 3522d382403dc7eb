from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.passes.inlining import inline_bodies
from tests.export.passes.graphs import SCAN, SCAN_TYPES, SCAN_WEIGHTS, parse, rewritten


def test_nothing_of_our_domain_is_left():
    model = parse(
        f"""g(float[s0,s1,4] x, float[s0,s1,4] dt, float[s0,s1,1,3] B)
        => ({SCAN_TYPES}, float[s0,s1,4] back) {{
            {SCAN.format(1)}
            back, _ = ai.ssmrt.SelectiveScan<reverse=1>(x, dt, A, B, B)
        }}""",
        **SCAN_WEIGHTS,
    )
    rewritten(model, attach_bodies, inline_bodies)
    assert {node.domain for node in model.graph.all_nodes()} == set(model.opset_imports) == {""}
    assert not model.functions
