"""The portable body of `CausalConv1d`: put each sequence's state before it, and convolve once."""

from ssmrt.custom_ops.onnx.activations import ACTIVATIONS
from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    KEEP,
    Size,
    Tensor,
    arange,
    concat,
    inverse,
    node,
)
from ssmrt.custom_ops.onnx.sequences import Dense, Packed, sequences_of, slots_of


def body(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
    *,
    activation: str,
) -> list[Tensor]:
    kept = weight.size(1) - 1
    sequences = sequences_of(x, offsets)
    pool = slots_of(sequences, slots, past_lengths)
    tails = pool.read(state, kept, weight.size(0))
    if isinstance(sequences, Dense):
        seen = concat([tails, x.to(FLOAT)], axis=1)
        y = _convolve(seen, weight, bias).narrow(1, 0, sequences.length)
        tails = seen.narrow(1, sequences.length, None)
    elif kept == 0:  # onnxruntime 1.24 optimises away the addition of an empty range
        y = _convolve(x.to(FLOAT).unsqueeze(0), weight, bias).squeeze(0).narrow(0, 0, x.measure(0))
    else:
        y, tails = _packed(x.to(FLOAT), weight, bias, tails, sequences, kept)
    return [ACTIVATIONS[activation](y).to(x.dtype), pool.write(state, tails)]


def _packed(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, sequences: Packed, kept: Size
) -> tuple[Tensor, Tensor]:
    shifts = arange(sequences.count) * kept
    old_tails = (sequences.starts + shifts).unsqueeze(1) + arange(kept)
    windows = arange(sequences.tokens) + sequences.owners * kept  # where each token's begins
    rows = concat([node("Flatten", tails, axis=2, rank=2), x])
    seen = rows.take(inverse(concat([old_tails.reshape(-1), windows + kept])))
    y = _convolve(seen.unsqueeze(0), weight, bias).squeeze(0).take(windows)
    return y, seen.take(old_tails + sequences.lengths.unsqueeze(1))


def _convolve(seen: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Every window of (batch, length, channels), and a few more so that there is always one."""
    channels = weight.fixed_size(0)
    # As an image one row high, this gets onnxruntime's depthwise kernel: 4x its 1-D Conv.
    image = seen.pad(1, 0, weight.size(1)).unsqueeze(1).permute(0, 3, 1, 2)
    filters = weight.reshape(KEEP, 1, 1, -1)
    # These are the defaults, which onnxruntime-web's older WebGPU build does not fill in.
    ones, zeros = (1, 1), (0, 0, 0, 0)
    y = node("Conv", image, filters, bias, group=channels, strides=ones, dilations=ones, pads=zeros)
    return y.permute(0, 2, 3, 1).squeeze(1)
