"""The CUDA causal convolution and norms against memory bandwidth."""

import torch

from benchmarks.gpu_timing import Kernel, randn, run_benchmarks
from ssmrt import custom_ops

TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def causal_conv1d(card):
    shapes = [("bf16", 8, 4096, 5376), ("bf16", 8, 4096, 1792), ("fp32", 8, 4096, 1792)]
    for name, batch, length, channels in [*shapes, ("bf16", 1, 1, 5376), ("bf16", 64, 1, 5376)]:
        kernel = Kernel(
            custom_ops.causal_conv1d,
            x=randn(batch, length, channels, dtype=TYPES[name]),
            weight=randn(channels, 4),
            bias=randn(channels),
            state=randn(batch, 3, channels),
            activation="silu",
        )
        card.report(f"Conv, {name}, batch {batch}, {length} tokens, {channels} channels", kernel)


def rms_norm(card):
    for name, tokens, width, kind in [
        ("bf16", 32768, 2560, "plain"),
        ("bf16", 32768, 2560, "residual"),
        ("bf16", 32768, 768, "residual"),
        ("bf16", 32768, 5120, "gated"),
        ("bf16", 32768, 5120, "gated in 8 groups"),
        ("fp32", 32768, 1536, "gated"),
        ("bf16", 1, 2560, "residual"),
    ]:
        x = randn(tokens, width, dtype=TYPES[name])
        kernel = Kernel(
            custom_ops.rms_norm,
            x=x,
            weight=randn(width),
            residual=randn(tokens, width) if kind == "residual" else None,
            gate=torch.randn_like(x) if "gated" in kind else None,
            group_size=width // 8 if "groups" in kind else 0,
        )
        card.report(f"Norm, {kind}, {name}, {tokens} tokens of {width}", kernel)


if __name__ == "__main__":
    run_benchmarks(__doc__, [causal_conv1d, rms_norm])
