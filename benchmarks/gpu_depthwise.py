"""The CUDA depthwise convolution against PyTorch's (cuDNN's, autotuned) in both layouts."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu_calls import Checked, widened
from benchmarks.gpu_timing import randn, run_benchmarks, seconds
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
        peers = {f"torch {name}": partial(peer, LAYOUTS[name]) for name in layouts}
        title = f"{batch} x {channels} x {side} x {side}, {taps} taps, stride {stride}"
        ours = card.report(f"{'NHWC' if channels_last else 'NCHW'}, {title}", kernel, peers)
        if card.with_peers:
            ratios.append(min(seconds(prepare()) for prepare in peers.values()) / ours)
    if ratios:
        print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def channels_last(card):
    compare(card, 64, SHAPES, True, LAYOUTS)


def channels_first(card):
    compare(card, 64, SHAPES, False, ["NCHW"])


def one_image(card):
    compare(card, 1, SHAPES[:5], True, ["NHWC"])
    compare(card, 1, SHAPES[:5], False, ["NCHW"])


if __name__ == "__main__":
    run_benchmarks(__doc__, [channels_last, channels_first, one_image])
