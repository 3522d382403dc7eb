"""The CUDA attention kernels against PyTorch's, and paged decoding against memory bandwidth."""

import math
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu_calls import Checked, widened
from benchmarks.gpu_timing import randn, run_benchmarks
from ssmrt import custom_ops

BF16, PAGE = torch.bfloat16, 64
NAMES = {BF16: "bf16", torch.float32: "fp32"}
FUSED = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
EFFICIENT = {"memory-efficient": SDPBackend.EFFICIENT_ATTENTION}


def torch_attention(backend, q, k, v, causal):
    def run():
        with sdpa_kernel(backend):
            heads_first = (u.transpose(1, 2) for u in (q, k, v))
            return F.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    return run


def attention(card):
    for dtype, batch, heads, length, size, causal in [
        (BF16, 4, 32, 4096, 128, True),
        (BF16, 8, 12, 1024, 64, True),
        (BF16, 64, 12, 197, 64, False),
        (BF16, 2, 8, 4096, 256, True),
        (BF16, 1, 8, 2048, 256, True),
        (torch.float32, 8, 12, 1024, 64, True),
    ]:
        q, k, v = randn(3, batch, length, heads, size, dtype=dtype)
        reference = partial(custom_ops.attention.reference, causal=causal)
        sequences = zip(*(u.double().split(1) for u in (q, k, v)), strict=True)
        expected = torch.cat([reference(*sequence) for sequence in sequences])
        kernel = Checked(custom_ops.attention, expected, q=q, k=k, v=v, causal=causal)
        peers = {
            name: partial(torch_attention, backend, q, k, v, causal)
            for name, backend in (FUSED if dtype == BF16 else EFFICIENT).items()
        }
        title = f"{'Causal' if causal else 'Full'} attention, {NAMES[dtype]}"
        flops = (2 if causal else 4) * batch * heads * length**2 * size
        card.report(f"{title}, {batch} x {heads} x {length} x {size}", kernel, peers, flops=flops)


def paged(spans, heads=32, kv_heads=8, size=128, dtype=BF16):
    """`spans` has each sequence's (past, new) tokens. Its pages are scattered over the pools."""
    counts = [math.ceil((past + new) / PAGE) for past, new in spans]
    pages = torch.randperm(sum(counts)).int().split(counts)
    tokens = sum(new for _, new in spans)
    arguments = {
        "q": randn(tokens, heads, size, dtype=dtype),
        "k": randn(tokens, kv_heads, size, dtype=dtype),
        "v": randn(tokens, kv_heads, size, dtype=dtype),
        "key_pool": randn(sum(counts), kv_heads, PAGE, size, dtype=dtype),
        "value_pool": randn(sum(counts), kv_heads, PAGE, size, dtype=dtype),
        "offsets": torch.tensor([0, *accumulate(new for _, new in spans)]).int(),
        "past_lengths": torch.tensor([past for past, _ in spans]).int(),
        "block_table": torch.nn.utils.rnn.pad_sequence(pages, batch_first=True),
        "frequencies": 10000 ** -(torch.arange(size // 2, device="cuda") / (size // 2)),
    }
    expected = custom_ops.cached_attention.reference(**widened(arguments))[0]
    return Checked(custom_ops.cached_attention, expected, **arguments)


def paged_decoding(card):
    for dtype, batch, length, heads, kv_heads, size in [
        (BF16, 32, 4096, 32, 8, 128),
        (BF16, 32, 4096, 32, 8, 64),
        (BF16, 32, 4096, 20, 1, 128),
        (BF16, 1, 32768, 32, 8, 128),
        (torch.float32, 32, 4096, 32, 8, 64),
    ]:
        kernel = paged([(length - 1, 1)] * batch, heads, kv_heads, size, dtype)
        shape = f"{batch} x {length}, {heads}/{kv_heads} heads of {size}"
        card.report(f"Paged decoding, {NAMES[dtype]}, {shape}", kernel)


def paged_mix(card):
    prompt, steps = [(0, 2048)], [(1023, 1)] * 63
    apart = card.report("Paged, a prompt of 2048", paged(prompt), flops=64 * 2048**2 * 128)
    apart += card.report("Paged, 63 steps at 1024", paged(steps))
    together = card.report("Paged, both", paged(steps[:30] + prompt + steps[30:]))
    print(f"Together they take {together / apart:.2f}x their time apart")


if __name__ == "__main__":
    run_benchmarks(__doc__, [attention, paged_decoding, paged_mix])
