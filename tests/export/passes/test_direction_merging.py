"""Scans in several directions, from PyTorch. Export checks each file against its module."""

from collections import Counter

import onnx
import pytest
import torch

from ssmrt.export import export
from ssmrt.export.passes.direction_merging import merge_directions
from ssmrt.runtime import Session
from tests.export.passes.graphs import SCAN_TYPES, SCAN_WEIGHTS, only, parse, random, rewritten
from tests.export.passes.scan_spellings import SPELLINGS
from tests.models.stepping import relative_error

MERGED = {"DirectionalScan": 1}
VIM = {"DirectionalConv1d": 1, "DirectionalScan": 1}
slow = pytest.mark.slow


def exported(name, folder, *, free=True, dtype=torch.float32):
    """The file's nodes. It has been compared with the module on another input."""
    torch.manual_seed(0)
    make, shape = SPELLINGS[name]
    module, path = make().to(dtype).eval(), folder / "module.onnx"
    axes = {axis: f"size{axis}" for axis in range(len(shape) - 1) if free}
    example = torch.randn(shape).to(dtype)
    export(module, (example,), path, input_names=["x"], dynamic_shapes=[axes], verify=False)
    x = torch.randn([size + 2 * (axis in axes) for axis, size in enumerate(shape)]).to(dtype)
    for device in ("cpu", "portable"):
        (y,) = Session(path, device=device).run({"x": x.numpy()}).values()
        assert relative_error(y, module(x).detach()) < (1e-5 if dtype == torch.float32 else 1e-2)
    return onnx.load(path).graph.node


def ours(nodes):
    return Counter(node.op_type for node in nodes if node.domain)


@pytest.mark.parametrize(
    ("name", "free", "expected"),
    [
        ("slice_writes", True, MERGED),
        ("rotations", False, MERGED),
        ("vim_stand_in", True, VIM),
        ("quasiseparable", True, {"SSDScan": 2, "DirectionalConv1d": 2}),
        pytest.param("quasiseparable", False, {"SSDScan": 2, "DirectionalConv1d": 2}, marks=slow),
        pytest.param("slice_writes", False, MERGED, marks=slow),
        pytest.param("rotations", True, MERGED, marks=slow),
        pytest.param("repeats", True, MERGED, marks=slow),
        pytest.param("separate_calls", True, MERGED, marks=slow),
        pytest.param("by_columns", True, VIM, marks=slow),
        pytest.param("vim_first_version", True, MERGED | {"CausalConv1d": 1}, marks=slow),
        pytest.param("stacked_batch", True, dict.fromkeys(VIM, 2), marks=slow),
        pytest.param(
            "flipped_mamba2",
            True,
            {"SSDScan": 2, "RMSNorm": 2, "CausalConv1d": 1, "DirectionalConv1d": 1},
            marks=slow,
        ),
    ],
)
def test_no_activation_is_copied_flipped_or_transposed(name, free, expected, tmp_path):
    nodes = exported(name, tmp_path, free=free)
    assert ours(nodes) == expected
    graph = onnx.load(tmp_path / "module.onnx").graph
    sizes = {
        v.name for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.INT64
    }
    backwards = {
        t.name for t in graph.initializer if onnx.numpy_helper.to_array(t).min() < -(2**62)
    }
    for node in nodes:
        moves = node.op_type in ("Concat", "Expand", "Gather", "Tile", "Transpose")
        assert not moves or node.output[0] in sizes, node
        assert not backwards.intersection(node.input), node


@slow
def test_a_scan_that_is_upcast_and_downcast_runs_on_16_bits(tmp_path):
    nodes = exported("slice_writes", tmp_path, dtype=torch.float16)
    assert ours(nodes) == MERGED
    assert "Cast" not in {node.op_type for node in nodes}


@slow
def test_tokens_that_are_never_put_back_keep_their_grouped_scan(tmp_path):
    assert ours(exported("never_put_back", tmp_path)) == {"SelectiveScan": 1}


def two_scans(second_input, more_outputs=""):
    return parse(
        f"""g(float[s0,s1,4] x, float[s0,s1,4] other, float[s0,s1,2] low, float[s0,s1,1,3] B)
            => (float[s0,s1,4] out{more_outputs})
        <{SCAN_TYPES}, float[s0,s1,4] back, float[s0,4,3] last> {{
            dt = MatMul(low, to_dt)
            y, state = ai.ssmrt.SelectiveScan(x, dt, A, B, B, D)
            back, last = ai.ssmrt.SelectiveScan<reverse=1>({second_input}, dt, A, B, B)
            out = Add(y, back)
        }}""",
        to_dt=random(2, 4),
        **SCAN_WEIGHTS,
    )


def test_scans_of_one_x_merge_whatever_makes_their_other_inputs():
    model = two_scans("x")
    assert "SelectiveScan" not in rewritten(model, merge_directions)
    assert list(only(model, "DirectionalScan").attributes.get_ints("orders")) == [0, 2]


@pytest.mark.parametrize(
    "arguments",
    [("other",), ("x", ", float[s0,4,3] state"), ("x", ", float[s0,s1,4] back")],
    ids=["unrelated inputs", "a state is read", "a term is read"],
)
def test_scans_stay_apart_where_merging_would_copy_or_lose_a_tensor(arguments):
    assert rewritten(two_scans(*arguments), merge_directions)["SelectiveScan"] == 2
