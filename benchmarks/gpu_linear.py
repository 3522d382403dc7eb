"""The CUDA experts and quantised linear layers against their floors, and cuBLAS in bf16."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.gpu_calls import Uncached, copies, widened
from benchmarks.gpu_timing import randn, run_benchmarks
from ssmrt import custom_ops
from ssmrt.custom_ops.core.quant_layout import pack, unpack

BF16 = torch.bfloat16


def tiles(outputs, inputs, bits):
    limit = 2 ** (bits - 1)
    integers = torch.randint(-limit, limit, (-(-outputs // 32) * 32, inputs), device="cuda")
    return pack(integers, randn(len(integers), inputs // 32) / (limit * inputs**0.5), bits)


def cublas(x, matrix):
    matrices = copies(matrix)
    return lambda: F.linear(x, next(matrices))


def quantized(card):
    op = custom_ops.quantized_linear
    for bits, tokens, inputs, features in [
        (4, 1, 2560, 10576),
        (4, 1, 5120, 2560),
        (4, 1, 2560, 50288),
        (8, 1, 2560, 10576),
        (4, 8, 2560, 10576),
        (4, 64, 2560, 10576),
        (4, 2048, 2560, 10576),
    ]:
        x, weight = randn(tokens, inputs, dtype=BF16), tiles(features, inputs, bits)
        expected = op.reference(x.double(), weight, features=features)
        kernel = Uncached(op, expected, ["weight"], x=x, weight=weight, features=features)
        peers = {"cuBLAS": partial(cublas, x, unpack(weight)[:features].to(BF16))}
        title = f"int{bits}, {tokens} x {inputs} x {features}"
        card.report(title, kernel, peers, flops=2 * tokens * inputs * features)


class Experts(Uncached):
    @property
    def nbytes(self):
        """Only the chosen experts are read."""
        given = self.arguments
        chosen = given["router_logits"].topk(given["top_k"]).indices.unique().numel()
        unread = len(given["w_in"]) - chosen
        return super().nbytes - unread * (given["w_in"][0].nbytes + given["w_out"][0].nbytes)


def experts(card):
    """The layer of granite-4.0-h-tiny."""
    width, hidden, count, top_k = 1536, 512, 64, 6
    shapes = {"w_in": (2 * hidden, width), "w_out": (width, hidden)}
    plain = {n: randn(count, *s, dtype=BF16) / s[1] ** 0.5 for n, s in shapes.items()}
    int4 = {n: tiles(count * s[0], s[1], 4).unflatten(0, (count, -1)) for n, s in shapes.items()}
    for name, op, weights in [
        ("bf16", custom_ops.moe, plain),
        ("int4", custom_ops.quantized_moe, int4),
    ]:
        for tokens in (1, 8, 64, 4096):
            arguments = weights | {
                "x": randn(tokens, width, dtype=BF16),
                "router_logits": randn(tokens, count),
                "top_k": top_k,
                "normalize": True,
            }
            kernel = Experts(op, op.reference(**widened(arguments)), weights, **arguments)
            flops = 6 * tokens * top_k * width * hidden
            card.report(f"Experts, {name}, {tokens} tokens", kernel, flops=flops)


if __name__ == "__main__":
    run_benchmarks(__doc__, [quantized, experts])
