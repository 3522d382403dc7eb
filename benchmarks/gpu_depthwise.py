"""The CUDA depthwise convolution against PyTorch's (cuDNN's, autotuned) in both layouts."""

import itertools
import statistics
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu_calls import Checked, widened
from benchmarks.gpu_timing import randn, run_benchmarks
from ssmrt.custom_ops import depthwise_conv

# channels, side, taps, stride
SHAPES = [
    (144, 56, 3, 1),
    (96, 112, 3, 2),
    (672, 14, 5, 1),
    (96, 56, 7, 1),
    (384, 14, 7, 1),
    (128, 56, 31, 1),
    (3, 224, 31, 1),
]
# The depthwise layers of two encoders on 224 x 224 images, and how often each occurs.
ENCODERS = {
    "MobileNetV3-Large": {
        (16, 112, 3, 1): 1,
        (64, 112, 3, 2): 1,
        (72, 56, 3, 1): 1,
        (72, 56, 5, 2): 1,
        (120, 28, 5, 1): 2,
        (240, 28, 3, 2): 1,
        (200, 14, 3, 1): 1,
        (184, 14, 3, 1): 2,
        (480, 14, 3, 1): 1,
        (672, 14, 3, 1): 1,
        (672, 14, 5, 2): 1,
        (960, 7, 5, 1): 2,
    },
    "ConvNeXt-T": {(96, 56, 7, 1): 3, (192, 28, 7, 1): 3, (384, 14, 7, 1): 9, (768, 7, 7, 1): 3},
}
LAYOUTS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}


def problem(batch, channels, side, taps, stride, channels_last):
    """Our call, and a function that gives torch's in a layout. Neither adds a bias."""
    x = randn(batch, channels, side, side, dtype=torch.float16)
    weight = randn(channels, 1, taps, taps, dtype=torch.float16) / taps
    arguments = {
        "x": x.movedim(1, -1).contiguous() if channels_last else x,
        "weight": weight[:, 0].float(),
        "strides": (stride, stride),
        "pads": (taps // 2,) * 4,
        "channels_last": channels_last,
    }

    def peer(layout):
        operands = [u.contiguous(memory_format=layout) for u in (x, weight)]
        run = partial(F.conv2d, *operands, stride=stride, padding=taps // 2, groups=channels)
        return (lambda: run().movedim(1, -1)) if channels_last else run

    expected = depthwise_conv.reference(**widened(arguments))
    return Checked(depthwise_conv, expected, **arguments), peer


def compare(card, batch, shapes, channels_last, layouts):
    torch.backends.cudnn.benchmark = True
    ratios = []
    for channels, side, taps, stride in shapes:
        kernel, peer = problem(batch, channels, side, taps, stride, channels_last)
        peers = {f"cuDNN {name}": partial(peer, LAYOUTS[name]) for name in layouts}
        title = f"{batch} x {channels} x {side} x {side}, {taps} taps, stride {stride}"
        card.report(f"Depthwise, {'NHWC' if channels_last else 'NCHW'}, {title}", kernel, peers)
        if card.with_peers:
            ratios.append(card.results[-1].gain)
    if ratios:
        print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def channels_last(card):
    compare(card, 64, SHAPES, True, LAYOUTS)


def channels_first(card):
    compare(card, 64, SHAPES, False, ["NCHW"])


def one_image(card):
    compare(card, 1, SHAPES[:5], True, ["NHWC"])
    compare(card, 1, SHAPES[:5], False, ["NCHW"])


def layer_times(batch, shape, channels_last):
    """Each candidate's time, and under "untuned" that of the heuristic's choice."""
    kernel, _ = problem(batch, *shape, channels_last)
    times = {name: kernel.seconds_of(name) for name in kernel.candidates}
    return times | {"untuned": times[kernel.name]}


def tuning(_):
    """What choosing for each shape gains over the best kernel that takes every layer."""
    for (name, layers), batch, layout in itertools.product(ENCODERS.items(), (1, 64), LAYOUTS):
        timed = [(layer_times(batch, shape, layout == "NHWC"), n) for shape, n in layers.items()]
        tuned = sum(n * min(times.values()) for times, n in timed)
        everywhere = set.intersection(*(set(times) for times, _ in timed))
        totals = {kernel: sum(n * times[kernel] for times, n in timed) for kernel in everywhere}
        untuned, single = totals.pop("untuned"), min(totals, key=totals.get)
        print(
            f"{name}, batch {batch}, {layout}: per shape {1e6 * tuned:.1f} us; {single} alone "
            f"{1e6 * totals[single]:.1f} ({totals[single] / tuned:.2f}x); untuned "
            f"{1e6 * untuned:.1f} ({untuned / tuned:.2f}x)",
            flush=True,
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, [channels_last, channels_first, one_image, tuning])
