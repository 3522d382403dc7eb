"""Which nodes the provider takes, and running beside onnxruntime's own providers."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from ssmrt.runtime import DeviceError, ModelError, Session, library_path
from ssmrt.runtime.native.handles import LeftNode
from tests.runtime.provider.modules.nets import Net, assert_same, check, open_module, stock
from tests.runtime.provider.test_steps import plain_session

NO_SUCH_OP = "the compiler does not have this op"


def around_lrn(net):
    first = net.Relu(net.conv(net.input(2, 3, 6, 5), 8, 3))
    return [net.Add(net.conv(net.LRN(first, size=3), 8), first)]


def test_the_nodes_around_one_that_is_left_form_two_regions(device, tmp_path):
    net = Net()
    compiled = check(net, around_lrn(net), tmp_path / "g.onnx", device)
    assert [region.nodes for region in compiled.regions] == [2, 2]
    assert compiled.left == [LeftNode("LRN", NO_SUCH_OP)]


def test_a_region_without_a_layer_is_left_too(device, tmp_path):
    net = Net()
    y = net.Neg(net.ArgMax(net.linear(net.input(3, 8), 4)))
    compiled = check(net, [y], tmp_path / "g.onnx", device)
    assert len(compiled.regions) == 1
    assert compiled.left[-1] == LeftNode("Neg", "its region would be too small")


def test_so_is_one_with_too_few_nodes(device, tmp_path):
    net = Net()
    y = net.Relu(around_lrn(net)[0])
    compiled = check(net, [y], tmp_path / "g.onnx", device, least_nodes=3)
    assert [region.nodes for region in compiled.regions] == [3]


def test_a_node_that_only_the_cpu_has_runs_there(device, tmp_path):
    net = Net()
    y = net.linear(net.Hardmax(net.linear(net.input(3, 8), 8)), 4)
    assert len(check(net, [y], tmp_path / "g.onnx", device).regions) == 2


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_graph_with_sequences_runs(name, tmp_path):
    net = Net()
    hidden = net.linear(net.input(3, 8), 8)
    net.nodes.append(helper.make_node("SplitToSequence", [hidden], ["rows"]))
    net.nodes.append(helper.make_node("ConcatFromSequence", ["rows"], ["y"], axis=1))
    net.types["y"] = net.types[hidden]
    path = net.save(tmp_path / "g.onnx", "y")
    if name == "cuda" and "CUDAExecutionProvider" not in ort.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    assert_same(Session(path, name).run(net.feeds), stock(path, net.feeds))


def test_threads_share_regions_and_the_nodes_between_them(device, tmp_path):
    net = Net()
    path = net.save(tmp_path / "g.onnx", *around_lrn(net))
    feeds = [{"x0": net.normal(2, 3, 40, 40)} for _ in range(8)]
    expected = [stock(path, each) for each in feeds]
    with open_module(path, device) as session, ThreadPoolExecutor(4) as pool:
        for turn, outputs in enumerate(pool.map(session.run, feeds * 8)):
            assert_same(outputs, expected[turn % 8])


def test_sizes_pass_from_one_region_to_another(device, tmp_path):
    net = Net()
    first = net.conv(net.input(2, 3, 6, 5), 8)
    flat = net.Flatten(net.conv(net.LRN(first, size=3), 8))
    compiled = check(net, [net.Reshape(flat, net.Shape(first))], tmp_path / "g.onnx", device)
    assert len(compiled.regions) == 2


def test_a_branch_reads_what_a_region_computed(device, tmp_path):
    net = Net()
    hidden = net.linear(net.input(3, 8), 8)

    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, [3, 8])
        return helper.make_graph([helper.make_node(op, [hidden], [op])], op, [], [result])

    branches = {"then_branch": branch("Sin"), "else_branch": branch("Cos")}
    net.nodes.append(helper.make_node("If", [net.input(values=False)], ["chosen"], **branches))
    net.types["chosen"] = net.types[hidden]
    y = net.Add(net.MatMul("chosen", net.weight(8, 8)), hidden)
    assert len(check(net, [y], tmp_path / "g.onnx", device).regions) == 2


@pytest.mark.parametrize("condition", [False, True])
def test_each_branch_of_an_if_is_a_region_on_the_outer_graphs_weights(condition, device, tmp_path):
    net = Net()
    x, weight = net.input(2, 3, 6, 5), net.constant(net.weight(8, 3, 1, 1))

    def branch(op):
        y = getattr(net, op)(net.Conv(x, weight))
        result = helper.make_tensor_value_info(y, TensorProto.FLOAT, None)
        return helper.make_graph([net.nodes.pop(0), net.nodes.pop(0)], op, [], [result])

    branches = {"then_branch": branch("Relu"), "else_branch": branch("Sigmoid")}
    net.nodes.append(helper.make_node("If", [net.input(values=condition)], ["y"], **branches))
    net.types["y"] = net.types[x]
    compiled = check(net, ["y"], tmp_path / "g.onnx", device)
    is_new = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 30)
    assert [region.nodes for region in compiled.regions] == [2, 2] * is_new
    assert [node.op for node in compiled.left] == ["If"]


LEFT = {
    "its weights are not constant": lambda n, x: n.Conv(x, n.input(2, 8, 1, 1)),
    "it is not over one axis or two": lambda n, x: n.Conv(
        n.Unsqueeze(x, [2]), n.weight(2, 8, 1, 1, 1)
    ),
    "the kernels do not have its type": lambda n, x: n.Cast(x, to=TensorProto.DOUBLE),
    "its sizes or indices depend on the values of an activation": lambda n, x: n.Reshape(
        x, n.input(values=[-1, 5])
    ),
    "the compiler computes only its first output": lambda n, x: n.MaxPool(
        x, kernel_shape=[2, 2], outputs=2
    )[1],
}


@pytest.mark.parametrize("reason", LEFT)
def test_the_report_says_why_a_node_is_left(reason, device, tmp_path):
    net = Net()
    y = LEFT[reason](net, net.conv(net.input(2, 3, 6, 5), 8))
    assert [node.reason for node in check(net, [y], tmp_path / "g.onnx", device).left] == [reason]


def test_a_graph_that_quantises_its_activations_runs_node_by_node(tmp_path):
    net = Net()
    scale = net.number(0.1)
    y = net.linear(net.DequantizeLinear(net.QuantizeLinear(net.input(3, 8), scale), scale), 4)
    with Session(net.save(tmp_path / "g.onnx", y), "cpu") as session:
        assert session._backend.compiled is None


@pytest.mark.parametrize(("name", "is_compiled"), [("cpu", True), ("cpu:nodes", False)])
def test_the_device_cpu_compiles_a_module(name, is_compiled, tmp_path):
    net = Net()
    path = net.save(tmp_path / "g.onnx", *around_lrn(net))
    with Session(path, name) as session:
        assert_same(session.run(net.feeds), stock(path, net.feeds))
        assert (session._backend.compiled is not None) == is_compiled


def test_a_bf16_node_that_nothing_on_the_cpu_can_run_is_named(tmp_path):
    net = Net(dtype=ml_dtypes.bfloat16)
    path = net.save(tmp_path / "g.onnx", net.ArgMax(net.linear(net.input(3, 8), 4)))
    with pytest.raises(ModelError, match=r"no bf16 arithmetic.*because of the ArgMax node"):
        Session(path, "cpu")


def test_a_file_that_is_not_valid_is_refused_when_it_is_opened(device, tmp_path):
    net = Net()
    y = net.conv(net.input(2, 3, 6, 5), 8)
    net.nodes[-1].input[2] = net.constant(net.normal(7))
    with pytest.raises(DeviceError, match="one bias for each filter"):
        open_module(net.save(tmp_path / "g.onnx", y), device)


@pytest.mark.parametrize(("options", "regions"), [({}, 0), ({"whole": "0"}, 2)])
def test_a_registered_gpu_shares_a_graph_only_if_asked(options, regions, tmp_path):
    net = Net()
    path = net.save(tmp_path / "g.onnx", *around_lrn(net))
    trace = tmp_path / "trace"
    trace.touch()
    session = plain_session(path, "ssmrt:mock", trace=str(trace), **options)
    np.testing.assert_allclose(session.run(None, net.feeds), stock(path, net.feeds), atol=1e-5)
    assert len(trace.read_text().splitlines()) == regions


def test_any_onnxruntime_program_gets_regions(tmp_path):
    net = Net()
    path = net.save(tmp_path / "g.onnx", *around_lrn(net))
    options = ort.SessionOptions()
    options.add_session_config_entry("ssmrt.provider.device", "host")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.register_custom_ops_library(library_path())
    session = ort.InferenceSession(path, options)
    np.testing.assert_allclose(session.run(None, net.feeds), stock(path, net.feeds), atol=1e-5)
    parts = session.get_provider_graph_assignment_info()
    assert sum(part.ep_name == "SsmrtExecutionProvider" for part in parts) == 2
