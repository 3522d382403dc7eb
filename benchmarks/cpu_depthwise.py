"""The CPU depthwise convolution in each layout, against torch and stock onnxruntime.

torch has the faster of its two layouts. onnxruntime's Conv has constant weights, and its time
includes the changes to and from its blocked layout.
"""

import functools
from statistics import geometric_mean

import torch
import torch.nn.functional as F

from benchmarks.cpu_timing import Node, best_seconds, ours, require_close, run_benchmarks
from ssmrt import custom_ops


def compare(machine, channels, space, taps, stride=1):
    """Returns our gain over the faster peer with the channels last, and with them first."""
    axes = len(space)
    x, bias = torch.randn(1, channels, *space), torch.randn(channels)
    weight = torch.randn(channels, *[taps] * axes)
    geometry = {"strides": [stride] * axes, "pads": [taps // 2] * 2 * axes}
    given = {"weight": weight, "bias": bias, **geometry}
    last = x.movedim(1, -1).contiguous()
    nodes = {
        "last": ours(custom_ops.depthwise_conv, x=last, channels_last=True, **given),
        "first": ours(custom_ops.depthwise_conv, x=x, **given),
    }
    y = nodes["first"]()

    convolve = functools.partial(
        F.conv2d if axes == 2 else F.conv1d, stride=stride, padding=taps // 2, groups=channels
    )
    filters = weight[:, None]
    layouts = {
        name: functools.partial(convolve, u, filters, bias)
        for name, u in (("first", x), ("last", last.movedim(-1, 1)))
    }
    times = best_seconds(layouts)
    peers = {
        "torch": layouts[min(times, key=times.get)],
        "onnxruntime": Node(
            "Conv", [x, filters, bias], [y.clone()], constant=[1, 2], group=channels, **geometry
        ),
    }
    for peer in peers.values():
        require_close(peer(), y)

    shape = f"{channels} x {'x'.join(map(str, space))}, filter {taps}, stride {stride}"
    cost = {"flops": 2 * y.numel() * taps**axes, "nbytes": 4 * (x.numel() + y.numel())}
    return [
        machine.report(f"{shape}, channels {layout}", node, peers, **cost)
        for layout, node in nodes.items()
    ]


def image_models(machine):
    """Layers of MobileNet, EfficientNet, ConvNeXt and RepLKNet."""
    gains = [
        compare(machine, 144, (56, 56), 3),
        compare(machine, 96, (112, 112), 3, stride=2),
        compare(machine, 672, (14, 14), 5),
        compare(machine, 96, (56, 56), 7),
        compare(machine, 128, (56, 56), 31),
    ]
    last, first = map(geometric_mean, zip(*gains, strict=True))
    print(f"geometric mean: {last:.2f}x with the channels last, {first:.2f}x with them first")


def other_shapes(machine):
    compare(machine, 3, (224, 224), 31)
    compare(machine, 64, (56, 56), 3)
    compare(machine, 960, (7, 7), 5)
    compare(machine, 768, (1024,), 4)
    compare(machine, 768, (1024,), 31)


if __name__ == "__main__":
    run_benchmarks(__doc__, [image_models, other_shapes])
