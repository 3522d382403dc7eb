"""Recipes that each add a few random nodes on a tensor `x`, for random graphs.

One that does not suit its tensor returns None. All keep values of the order of 1.
"""

import math

import numpy as np
from onnx import TensorProto, helper

from tests.runtime.provider.modules.nets import onnx_type

END = np.iinfo(np.int64).max
RECIPES = []


def recipe(weight=1, ranks=range(7), filled=True):
    def add(function):
        def tried(net, x, others):
            if x.rank in ranks and (math.prod(x.shape) or not filled):
                return function(net, x, others)
            return None

        RECIPES.extend([tried] * weight)
        return function

    return add


def pick(net, *choices):
    return choices[net.random.integers(len(choices))]


def between(net, least, most, count=None):
    return net.random.integers(least, most + 1, count).tolist()


def some_axis(net, x):
    return between(net, -x.rank, x.rank - 1)


def partner(net, x, others):
    """An earlier tensor of x's shape, or a new one that broadcasts to it."""
    if (alike := [t for t in others if t.shape == x.shape]) and pick(net, 0, 1, 1):
        return pick(net, *alike)
    shape = [pick(net, 1, size) for size in x.shape][between(net, 0, x.rank) :]
    return pick(net, net.input, net.normal, net.normal)(*shape)


@recipe(4, filled=False)
def activation(net, x, _):
    name = pick(
        net,
        *["Relu", "Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "HardSigmoid", "LeakyRelu"],
        *["Elu", "Selu", "Softplus", "Softsign", "Mish", "Abs", "Neg", "Erf", "Sin", "Cos"],
    )
    return getattr(net, name)(x)


@recipe(2, filled=False)
def spelled_out(net, x, _):
    n = net.number
    return pick(
        net,
        lambda: net.Mul(x, net.Sigmoid(x)),
        lambda: net.Mul(net.Sigmoid(net.Mul(x, n(pick(net, 1.702, 1.5)))), x),
        lambda: net.Mul(net.Mul(x, n(0.5)), net.Add(net.Erf(net.Div(x, n(2**0.5))), n(1))),
        lambda: net.Div(net.Mul(x, net.Clip(net.Add(x, n(3)), n(0), n(6))), n(pick(net, 6, 5))),
        lambda: net.Clip(x, pick(net, n(0), n(-1), ""), pick(net, n(6), n(0.5))),
        lambda: net.Sqrt(net.Add(net.Pow(x, n(2)), n(1))),
        lambda: net.Log(net.Add(net.Exp(net.Tanh(x)), n(1))),
        lambda: net.Reciprocal(net.Add(net.Abs(x), n(1))),
        lambda: net.PRelu(x, net.normal(*x.shape[-1:])),
    )()


@recipe(6, filled=False)
def arithmetic(net, x, others):
    other, name = (
        partner(net, x, others),
        pick(net, "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min"),
    )
    return getattr(net, name)(*pick(net, (x, other), (other, x)))


@recipe(filled=False)
def masking(net, x, others):
    a, b = net.input(*x.shape), net.input(*x.shape[-1:])  # inputs compare alike everywhere
    mask = getattr(net, pick(net, "Less", "Greater", "LessOrEqual", "GreaterOrEqual"))(a, b)
    if pick(net, 0, 1):
        mask = getattr(net, pick(net, "And", "Or", "Xor"))(
            net.Not(mask), net.Less(a, net.number(0))
        )
    if pick(net, 0, 1):
        return net.Mul(x, net.Cast(mask, to=onnx_type(net.dtype)))
    return net.Where(mask, *pick(net, (x, partner(net, x, others)), (net.number(-2), x)))


@recipe(ranks=range(1, 7), filled=False)
def integers(net, x, _):
    dtype = pick(net, np.int32, np.int64)
    a = net.input(values=net.random.integers(-9, 9, x.shape, dtype))
    for _ in range(3):
        number = np.array(pick(net, -3, 2, 5), dtype)
        a = pick(
            net,
            lambda a=a, b=number: getattr(net, pick(net, "Add", "Mul", "Div", "Mod", "Max"))(a, b),
            lambda a=a: net.CumSum(a, some_axis(net, x), reverse=pick(net, 0, 1)),
            lambda a=a: net.Sub(a, net.ReduceSum(a, [some_axis(net, x)])),
            lambda a=a, b=number: net.Cast(net.Less(a, b), to=onnx_type(dtype)),
        )()
    return net.Add(x, net.Sin(net.Cast(a, to=onnx_type(net.dtype))))


@recipe(4, range(2, 7), filled=False)
def transpose(net, x, _):
    return net.Transpose(x, perm=net.random.permutation(x.rank).tolist())


@recipe(4, range(1, 6))
def reshape(net, x, _):
    shape, axis = list(x.shape), between(net, 0, x.rank - 1)
    if pick(net, 0, 1):
        shape[axis : axis + 2] = [-1]
    else:
        factor = pick(net, *(n for n in range(1, 9) if shape[axis] % n == 0))
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    return net.Reshape(x, shape)


@recipe(ranks=range(1, 5), filled=False)
def new_axes(net, x, _):
    axis = between(net, 0, x.rank)
    y = net.Unsqueeze(x, [axis])
    return pick(
        net,
        lambda: net.Squeeze(y, [axis]),
        lambda: net.Expand(y, [2] + [1] * (x.rank - axis)),
        lambda: net.Tile(x, between(net, 1, 2, x.rank)),
        lambda: net.Flatten(x, axis=axis),
    )()


@recipe(3, range(1, 7), filled=False)
def slicing(net, x, _):
    axis = some_axis(net, x)
    size = x.shape[axis]
    if size > 1 and pick(net, 0, 1):
        first = between(net, 1, size - 1)
        return pick(net, *net.Split(x, [first, size - first], axis=axis, outputs=2))
    random = [*between(net, -size - 1, size + 1, 2), pick(net, -2, -1, 1, 3)]
    start, end, step = pick(net, (-1, -END, -1), (1, END, 1), (0, END, 2), (0, -1, 1), random)
    return net.Slice(x, [start], [end], [axis], [step])


@recipe(3, range(1, 7), filled=False)
def concat(net, x, others):
    axis = between(net, 0, x.rank - 1)
    rest = lambda t: (t.rank, t.shape[:axis], t.shape[axis + 1 :])  # noqa: E731
    fitting = [t for t in others if rest(t) == rest(x)]
    return net.Concat(pick(net, *fitting), x, *fitting[-pick(net, 1, 2) :], axis=axis)


@recipe(ranks=range(1, 5))
def pad(net, x, _):
    mode = pick(net, "constant", "constant", "edge", "reflect", "wrap")
    least = -1 if mode == "constant" else 0
    pads = [between(net, least * (size > 2), min(size - 1, 2)) for size in x.shape * 2]
    return net.Pad(x, pads, net.number(pick(net, 0, 1.5)), mode=mode)


@recipe(2, range(1, 5))
def lookup(net, x, _):
    axis = some_axis(net, x)
    indices = net.random.integers(-x.shape[axis], x.shape[axis], pick(net, (), (2,), (5,), (2, 2)))
    rows = net.random.permutation(x.shape[0])[: pick(net, 1, 2), None]
    return pick(
        net,
        lambda: net.Gather(x, indices, axis=axis),
        lambda: net.Gather(x, net.input(values=indices.astype(np.int32)), axis=axis),
        lambda: net.GatherElements(x, net.random.integers(x.shape[axis], size=x.shape), axis=axis),
        lambda: net.GatherND(x, rows),
        lambda: net.ScatterND(x, rows, net.input(len(rows), *x.shape[1:])),
    )()


@recipe(2, range(1, 7))
def reduction(net, x, _):
    name = pick(net, "Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare")
    axes = net.random.permutation(x.rank)[: between(net, 1, 2)].tolist()
    y = getattr(net, f"Reduce{name}")(x, axes, keepdims=pick(net, 0, 1, 1))
    return net.Mul(y, net.number(math.prod(y.shape) / math.prod(x.shape)))


@recipe(ranks=range(2, 7))
def along_an_axis(net, x, _):
    axis = some_axis(net, x)
    return pick(
        net,
        lambda: net.Softmax(x, axis=axis),
        lambda: net.LogSoftmax(x, axis=axis),
        lambda: net.Tanh(net.CumSum(x, axis, exclusive=pick(net, 0, 1), reverse=pick(net, 0, 1))),
        lambda: net.Trilu(x, between(net, -2, 2), upper=pick(net, 0, 1)),
    )()


@recipe(3, range(2, 6))
def norm(net, x, _):
    first, channels = pick(net, -1, -1, -2), x.shape[1]
    affine = net.normal(*x.shape[first:]), net.normal(*x.shape[first:])
    vectors = [net.normal(channels) for _ in range(3)]
    groups = pick(net, *(n for n in range(1, 5) if channels % n == 0))
    choices = [
        lambda: net.LayerNormalization(x, *affine[: pick(net, 1, 2)], axis=first, epsilon=0.1),
        lambda: net.LayerNormalization(x, *affine, axis=first, epsilon=0.1),
        lambda: net.BatchNormalization(x, *vectors, np.abs(vectors[0]) + 1),
        lambda: spelled_out_norm(net, x, some_axis(net, x)),
        lambda: net.InstanceNormalization(x, *vectors[:2], epsilon=0.1),
        lambda: group_norm(net, x, groups),
    ]
    return pick(net, *choices[: 6 if x.rank > 2 else 4])()


def spelled_out_norm(net, x, axis):
    centred = pick(net, lambda: x, lambda: net.Sub(x, net.ReduceMean(x, [axis])))()
    variance = net.ReduceMean(net.Pow(centred, net.number(2)), [axis])
    y = net.Div(centred, net.Sqrt(net.Add(variance, net.number(0.1))))
    shape = [x.shape[axis]] + [1] * (x.rank - 1 - axis % x.rank)
    return net.Add(net.Mul(net.normal(*shape), y), net.normal(*shape))


def group_norm(net, x, groups):
    affine = net.normal(2, groups)
    y = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), *affine, epsilon=0.1)
    return net.Reshape(y, list(x.shape))


@recipe(5, range(1, 6), filled=False)
def linear(net, x, _):
    width, inputs = pick(net, x.shape[-1], 8, 16, 5), x.shape[-1]
    if x.rank == 2 and inputs and width and pick(net, 0, 1):
        c = pick(net, net.normal(width), net.input(x.shape[0], width), "")
        return net.Gemm(x, net.weight(width, inputs), c, transB=1, alpha=0.5, beta=2.0)
    if x.rank > 1 and math.prod(x.shape) and not pick(net, *range(4)):
        return net.MatMul(net.weight(width, x.shape[-2]), x)
    return net.linear(x, width) if inputs else None


@recipe(ranks=range(2, 6))
def product(net, x, _):
    batch = [pick(net, 1, size) for size in x.shape[:-2]][pick(net, 0, 1) :]
    shape = pick(net, (*batch, x.shape[-1], 3), (*batch, x.shape[-1], 8), x.shape[-1:])
    return net.Mul(net.MatMul(x, net.input(*shape)), net.number(x.shape[-1] ** -0.5))


@recipe(ranks=[3])
def einsum(net, x, _):
    terms = pick(net, "abc,dc->adb", "abc,adb->cda", "abc,abc->b", "abc,bd->abcd", "abc,cda->db")
    sizes = dict(zip("abcd", (*x.shape, 3), strict=True))
    other = pick(net, net.input, net.normal)(*map(sizes.get, terms[4 : terms.index("-")]))
    return net.Tanh(net.Mul(net.Einsum(x, other, equation=terms), net.number(0.1)))


@recipe(ranks=[3, 4])
def attention(net, x, _):
    q, k, v = (net.linear(x, 8) for _ in range(3))
    swapped = net.Transpose(k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = net.Div(net.MatMul(q, swapped), net.number(4))
    if pick(net, 0, 1):
        scores = net.Add(scores, net.input(*[pick(net, 1, size) for size in scores.shape]))
    return net.MatMul(net.Softmax(scores, axis=-1), v)


def window(net, x):
    space = x.rank - 2
    taps, dilations = between(net, 1, 3, space), pick(net, [1] * space, between(net, 1, 2, space))
    pads = [between(net, 0, size - 1) for size in taps * 2]
    return taps, {"strides": between(net, 1, 2, space), "dilations": dilations, "pads": pads}


def fits(x, taps, attributes):
    reaches = ((size - 1) * step for size, step in zip(taps, attributes["dilations"], strict=True))
    return all(reach < size for reach, size in zip(reaches, x.shape[2:], strict=True))


@recipe(8, [3, 4])
def convolution(net, x, _):
    channels = x.shape[1]
    group = pick(net, 1, 1, channels, math.gcd(channels, 2))
    outputs = pick(net, channels, 8 * group if group < 3 else 2 * group)
    taps, attributes = window(net, x)
    if pick(net, 0, 1) or not fits(x, taps, attributes):
        return net.conv(x, outputs, pick(net, 1, 1, 3), group)
    if pick(net, 0, 0, 1):
        attributes = {
            "strides": attributes["strides"],
            "auto_pad": "SAME_" + pick(net, "UPPER", "LOWER"),
        }
    if pick(net, 0, 0, 1):
        x = net.Pad(x, [0, 0, *between(net, 0, 2, len(taps)), 0, 0, *between(net, 0, 2, len(taps))])
    return net.Conv(x, net.weight(outputs, channels // group, *taps), group=group, **attributes)


@recipe(ranks=[3, 4])
def transposed_convolution(net, x, _):
    taps, attributes = window(net, x)
    attributes.pop(pick(net, "strides", "dilations", "dilations"))
    if min(x.shape[2:]) < 3:
        attributes.pop("pads")
    extra = [between(net, 0, stride - 1) for stride in attributes.get("strides", [1] * len(taps))]
    group, each = pick(net, 1, x.shape[1]), between(net, 1, 3)
    weight, bias = net.weight(x.shape[1], each, *taps, fan_in=9), net.normal(each * group)
    return net.ConvTranspose(x, weight, bias, group=group, output_padding=extra, **attributes)


@recipe(ranks=[4])
def squeeze_and_excite(net, x, _):
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(x), x.shape[1]))
    return net.conv(net.Mul(x, gate), x.shape[1])


@recipe(2, [3, 4])
def pool(net, x, _):
    taps, attributes = window(net, x)
    if not fits(x, taps, attributes) or max(attributes["dilations"]) > 1:
        return net.GlobalMaxPool(x)
    attributes |= {"kernel_shape": taps, "ceil_mode": pick(net, 0, 1)}
    if pick(net, 0, 1):
        y = net.MaxPool(x, **attributes)
    else:
        y = net.AveragePool(x, count_include_pad=pick(net, 0, 1), **attributes)
    # Shape inference counts a last window that starts in the padding, which is never computed.
    return net.GlobalAveragePool(y) if attributes["ceil_mode"] else y


@recipe(2, [4])
def resize(net, x, _):
    mapping = pick(net, "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    attributes = {
        "mode": pick(net, "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": mapping,
        "nearest_mode": pick(net, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    }
    if pick(net, 0, 1):
        return net.Resize(x, "", "", [*x.shape[:2], *between(net, 1, 9, 2)], **attributes)
    scales = np.array([1, 1, pick(net, 1, 2, 1.5), pick(net, 2, 3, 1.25)], np.float32)
    return net.Resize(x, "", scales, **attributes)


@recipe(ranks=[4])
def shuffle_pixels(net, x, _):
    if x.shape[1] % 4 == 0:
        return net.DepthToSpace(x, blocksize=2, mode=pick(net, "DCR", "CRD"))
    return net.SpaceToDepth(x, blocksize=2) if x.shape[2] % 2 == x.shape[3] % 2 == 0 else None


@recipe(ranks=range(1, 7), filled=False)
def from_sizes(net, x, _):
    size = net.Gather(net.Shape(x), -1)
    halved = net.Floor(net.Mul(net.Cast(size, to=TensorProto.DOUBLE), np.array(0.5)))
    positions = net.Sub(net.Range(0, size, 1), net.Cast(halved, to=TensorProto.INT64))
    ones = net.ConstantOfShape(
        net.Shape(x), value=helper.make_tensor("", TensorProto.INT64, [1], [1])
    )
    waves = net.Cos(net.Cast(net.Add(positions, ones), to=onnx_type(net.dtype)))
    return net.Reshape(net.Add(x, waves), list(x.shape), allowzero=1)


@recipe(ranks=[3, 4])
def block(net, x, others):
    """What the fusion rules look for, with views in between."""

    def moved(y):
        return pick(net, lambda: y, lambda: y, lambda: net.Reshape(net.Flatten(y), list(y.shape)))()

    def last_axis_norm(y):
        return net.LayerNormalization(y, *net.normal(2, y.shape[-1]), epsilon=0.1)

    last = [0, *range(2, x.rank), 1]
    y = pick(
        net, lambda: net.linear(x, x.shape[-1]), lambda: net.conv(x, x.shape[1], 3), lambda: x
    )()
    for _ in range(4):
        y = pick(
            net,
            lambda y: net.Add(*[y, partner(net, y, others)][:: pick(net, 1, -1)]),
            lambda y: net.Mul(y, net.Sigmoid(net.input(*y.shape))),
            lambda y: net.Mul(y, partner(net, y, others)),
            net.Relu,
            last_axis_norm,
            lambda y: net.Transpose(
                last_axis_norm(net.Transpose(y, perm=last)), perm=np.argsort(last).tolist()
            ),
        )(moved(y))
        others.append(y)
    return others.pop()


def random_graph(net, steps, recipes=RECIPES):
    """Its outputs are the tensors that nothing reads, and now and then one that something does."""
    shape = [pick(net, 1, 2), pick(net, 3, 4, 8, 16), pick(net, 4, 6, 7), pick(net, 5, 8)]
    tensors = [net.input(*shape[: pick(net, 3, 4, 4)])]
    while len(tensors) <= steps:
        x = pick(net, tensors[-1], tensors[-1], tensors[-1], pick(net, *tensors))
        if math.prod(x.shape) < 20_000 and (y := pick(net, *recipes)(net, x, tensors)):
            tensors.append(y)
    read = {name for node in net.nodes for name in node.input}
    return [t for t in tensors[1:] if t not in read or not pick(net, *range(12))]
