"""Plans for each shape, replays, threads, limits, and inputs that a region must refuse."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto

from ssmrt.runtime import InputError, Session, SsmrtError
from ssmrt.runtime.errors import MemoryLimitError
from tests.runtime.provider.modules.nets import Net, Tensor, assert_same, check, open_module, stock


@pytest.fixture
def stack(tmp_path):
    """Its input is read again by its last step, as in a super-resolution model."""
    net = Net()
    y = x = net.input(2, 3, 6, 5)
    for _ in range(5):
        y = net.Relu(net.conv(y, 8, 3))
    return net.save(tmp_path / "stack.onnx", net.Add(net.conv(y, 3), x))


def images(*shape):
    return {"x0": np.random.default_rng(shape).standard_normal(shape, np.float32)}


def test_each_shape_is_planned_once_and_then_replayed_on_new_inputs(stack, device):
    shapes = [(1, 3, 4, 4), (3, 3, 20, 9), (0, 3, 5, 5)]
    with open_module(stack, device) as session:
        for turn in range(5):
            for shape in shapes:
                feeds = {"x0": images(*shape)["x0"] + turn}
                assert_same(session.run(feeds), stock(stack, feeds))
        compiled = session._backend.compiled
    assert compiled.plans == len(shapes) and compiled.replays >= 4


def test_a_plan_whose_every_step_reads_an_input_is_replayed_at_a_recurring_address(tmp_path):
    net = Net()
    y = x = net.input(2, 8)
    for _ in range(4):
        y = net.Add(net.linear(y, 8), x)
    path = net.save(tmp_path / "g.onnx", y)
    with open_module(path, "ssmrt:mock") as session:
        for _ in range(8):
            feeds = {x: net.normal(2, 8)}
            assert_same(session.run(feeds), stock(path, feeds))
        assert session._backend.compiled.replays == 5


def test_threads_run_at_once_on_their_own_shapes(stack, device):
    feeds = [images(1, 3, 8, 4 + turn % 5) for turn in range(60)]
    expected = [stock(stack, each) for each in feeds[:5]]
    with open_module(stack, device) as session, ThreadPoolExecutor(4) as pool:
        for turn, outputs in enumerate(pool.map(session.run, feeds)):
            assert_same(outputs, expected[turn % 5])


def test_releasing_memory_drops_the_plans(stack, device):
    feeds = images(1, 3, 4, 4)
    with open_module(stack, device) as session:
        session.run(feeds)
        session.release_memory()
        assert_same(session.run(feeds), stock(stack, feeds))
        assert session._backend.compiled.plans == 2


@pytest.mark.slow
def test_the_plans_that_are_kept_take_bounded_memory(tmp_path):
    net = Net()
    x = net.input(4)
    steps = net.Range(
        0, net.Mul(net.Size(x), 1 << 19), 1
    )  # a known value of 4 MiB for each element
    y = net.ReduceMax(net.Gather(net.Tile(x, [1 << 19]), net.Mod(steps, 3)), keepdims=0)
    with open_module(net.save(tmp_path / "g.onnx", y), "ssmrt:host") as session:
        for size in (5, 6, 7, 5):
            assert session.run({"x0": np.arange(size, dtype=np.float32)})[y] == 2
        assert session._backend.compiled.plans == 4


def test_the_arena_counts_against_max_run_bytes(stack):
    with Session(stack, "cpu", max_run_bytes=10**6) as session:
        with pytest.raises(MemoryLimitError, match="1000000 bytes"):
            session.run(images(1, 3, 200, 200))
        session.run(images(1, 3, 20, 20))


@pytest.mark.parametrize("index", [10, -11, 2**40])
def test_an_index_out_of_range_is_an_error_and_the_next_run_works(index, device, tmp_path):
    net = Net()
    y = net.linear(net.Gather(net.normal(10, 8), net.input(values=[[1, -10, 9]])), 4)
    path = net.save(tmp_path / "g.onnx", y)
    with open_module(path, device) as session:
        for _ in range(3):
            with pytest.raises(InputError, match="out of range"):
                session.run({"x0": [[1, index, 2]]})
            assert_same(session.run(net.feeds), stock(path, net.feeds))


WRONG_SIZES = {
    "channels": ((1, 4, 6, 5), "has 4 channels"),
    "no_pixels": ((1, 3, 0, 5), "the padded input has 2"),
}


@pytest.mark.parametrize("case", WRONG_SIZES)
def test_sizes_that_do_not_fit_are_the_callers_error(case, stack, device):
    shape, message = WRONG_SIZES[case]
    with open_module(stack, device) as session, pytest.raises(InputError, match=message):
        session.run(images(*shape))


HUGE = {
    "expand": lambda n, x, size: n.Neg(n.Expand(x, n.Concat(size, size, [1], axis=0))),
    "tile": lambda n, x, size: n.Tile(x, n.Mul(size, size)),
    "range": lambda n, x, size: n.Range(0, n.Squeeze(n.Mul(size, size)), 1),
    "pad": lambda n, x, size: n.Pad(x, n.Concat(n.Mul(size, size), size, axis=0)),
    "negative": lambda n, x, size: n.ConstantOfShape(n.Neg(size)),
    "division": lambda n, x, size: n.Div(size, n.Sub(size, size)),
}


@pytest.mark.parametrize("scale", [2**21, 2**29 + 1])
@pytest.mark.parametrize("case", HUGE)
def test_impossible_sizes_are_an_error(case, scale, device, tmp_path):
    net = Net()
    x = net.input(4)
    path = net.save(tmp_path / "g.onnx", HUGE[case](net, x, net.Mul(net.Shape(x), [scale])))
    with open_module(path, device) as session, pytest.raises(SsmrtError):
        session.run(net.feeds)


def test_a_guards_message_reaches_the_caller(device, tmp_path):
    net = Net()
    x = net.input(4)
    is_even = net.Equal(net.Mod(net.Shape(x), [2]), [0])
    zero = net.Reshape([0], net.Where(is_even, [1], [2]))
    net.nodes[-1].name = "The model needs an even length"
    path = net.save(tmp_path / "g.onnx", net.Relu(net.Reshape(x, net.Add(net.Shape(x), zero))))
    with open_module(path, device) as session:
        assert_same(session.run(net.feeds), stock(path, net.feeds))
        with pytest.raises(InputError, match=r"^the model needs an even length$"):
            session.run({"x0": np.zeros(3, np.float32)})


def test_a_convolution_of_nothing_but_padding_gives_its_bias(device, tmp_path):
    net = Net()
    check(net, [net.conv(net.input(2, 8, 0), 4, 3, pads=[2, 2])], tmp_path / "g.onnx", device)


def test_nearest_sampling_takes_a_position_that_rounding_moved_for_a_half(device, tmp_path):
    net = Net()
    x = net.input(1, 1, 1, 7)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    y = net.Resize(x, "", "", [1, 1, 1, 4], **modes)
    expected = [net.feeds[x][..., [0, 2, 4, 5]]]
    check(net, [y], tmp_path / "g.onnx", device, reference=lambda *_: expected)


def test_a_tile_may_need_more_axes_than_the_kernels_have(device, tmp_path):
    net = Net()
    check(net, [net.Tile(net.input(2, 2, 2, 3, 3), [2] * 5)], tmp_path / "g.onnx", device, 0)


@pytest.mark.parametrize(("channels", "pools"), [(1, 0), (16, 2)])
def test_a_large_maximum_is_taken_one_axis_at_a_time(channels, pools, device, tmp_path):
    net = Net()
    window = {"kernel_shape": [5, 7], "pads": [2, 3, 1, 0], "strides": [2, 1]}
    y = net.MaxPool(net.input(2, channels, 12, 11), **window)
    (region,) = check(net, [y], tmp_path / "g.onnx", device, 0).regions
    assert region.steps.get("Pool", 0) == pools


def test_a_slope_that_is_not_finite_leaves_positive_inputs_alone(device, tmp_path):
    net = Net()
    x, slope = np.float32([[2], [-2], [np.inf]]).repeat(3, 1), np.float32([np.inf, np.nan, 0.5])
    outputs = [net.PRelu(net.input(values=x), s) for s in (slope, net.input(values=slope))]
    check(net, outputs, tmp_path / "g.onnx", device)


def test_outputs_may_be_constants_inputs_sizes_and_doubles(device, tmp_path):
    net = Net()
    x = net.input(2, 3)
    wide = net.Sqrt(net.Cast(net.Shape(x), to=TensorProto.DOUBLE))
    large = net.Add(net.input(values=[2**62 + 1]), [2**53 + 1])
    outputs = [net.Identity(x), net.Neg(net.normal(2)), net.Shape(x), wide, large]
    assert not check(net, outputs, tmp_path / "g.onnx", device, 0).left


def test_a_plan_for_packed_tokens_follows_the_mask(device, tmp_path):
    net = Net()
    x, mask = net.input(2, 4, 16), net.input(values=np.ones((2, 4), np.int64))
    rows = net.Squeeze(net.NonZero(net.Reshape(mask, [-1])), [0])
    ends = net.CumSum(net.ReduceSum(mask, [1], keepdims=0), 0)
    offsets = net.Cast(net.Pad(ends, [1, 0]), to=TensorProto.INT32)
    q = net.Gather(net.Reshape(net.linear(x, 16), [-1, 2, 8]), rows)
    (y,) = net.ours("Attention", [Tensor("", (8, 2, 8), np.float32)], q, q, q, "", "", offsets)
    path = net.save(tmp_path / "g.onnx", net.linear(net.linear(y, 8), 8))
    with open_module(path, device) as session, Session(path, "cpu:nodes") as nodes:
        for lengths in [(4, 2), (2, 4), (0, 0)] * 3:
            feeds = net.feeds | {mask: np.less(range(4), np.c_[list(lengths)]).astype(np.int64)}
            assert_same(session.run(feeds), nodes.run(feeds).values())
        compiled = session._backend.compiled
    assert not compiled.left and compiled.plans == 3
