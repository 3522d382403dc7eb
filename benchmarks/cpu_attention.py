"""The CPU kernels of attention and experts, against torch and stock onnxruntime."""

import torch
import torch.nn.functional as F

from benchmarks.cpu_timing import Node, ours, require_close, run_benchmarks
from ssmrt import custom_ops


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def grouped_query_attention(q, k, v, keys, values):
    """`keys` and `values` are the cache, (1, kv_heads, context, head_dim), new tokens included."""
    context, batch = keys.shape[2], q.shape[0]
    lengths = [indices(*[context - 1] * batch), torch.tensor(context, dtype=torch.int32)]
    return Node(
        "GroupQueryAttention",
        [q.flatten(2), k.flatten(2), v.flatten(2), keys, values, *lengths],
        [torch.empty_like(q).flatten(2), keys, values],
        domain="com.microsoft",
        num_heads=q.shape[2],
        kv_num_heads=k.shape[2],
    )


def compare_attention(machine, batch, length, heads, head_dim, causal):
    q, k, v = (torch.randn(batch, length, heads, head_dim) for _ in range(3))
    node = ours(custom_ops.attention, q=q, k=k, v=v, causal=causal)
    by_head = [u.transpose(1, 2).contiguous() for u in (q, k, v)]
    flat = [u.flatten(2) for u in (q, k, v)]
    peers = {
        "torch": lambda: F.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2),
        "MultiHeadAttention": Node(
            "MultiHeadAttention",
            flat,
            [torch.empty_like(flat[0])],
            domain="com.microsoft",
            num_heads=heads,
            unidirectional=causal,
        ),
    }
    if causal:
        caches = [u.clone() for u in by_head[1:]]
        peers["GroupQueryAttention"] = grouped_query_attention(q, k, v, *caches)
    for peer in peers.values():
        require_close(peer().reshape(q.shape), node())
    machine.report(
        f"Attention {(batch, heads, length, head_dim)}{' causal' * causal}",
        node,
        peers,
        flops=(2 if causal else 4) * length * q.numel(),
        nbytes=16 * q.numel(),
    )


def causal(machine):
    for length, heads, head_dim in ((1024, 12, 64), (1024, 8, 128), (128, 12, 64)):
        compare_attention(machine, 1, length, heads, head_dim, True)


def bidirectional(machine):
    """ViT-B, Swin's windows, a long sequence and a short one."""
    for shape in ((1, 197, 12, 64), (64, 49, 3, 32), (1, 1024, 12, 64), (1, 16, 4, 32)):
        compare_attention(machine, *shape, False)


def decoding(machine):
    """One new token, at the shapes of SmolLM2-135M and Jamba-3B."""
    context, page = 2048, 64
    for heads, kv_heads, head_dim in ((9, 3, 64), (20, 1, 128)):
        q, k, v = (torch.randn(1, count, head_dim) for count in (heads, kv_heads, kv_heads))
        caches = [torch.randn(1, kv_heads, context, head_dim) for _ in range(2)]
        pools = [u[0].unflatten(1, (-1, page)).transpose(0, 1).contiguous() for u in caches]
        node = ours(
            custom_ops.cached_attention,
            q=q,
            k=k,
            v=v,
            key_pool=pools[0],
            value_pool=pools[1],
            offsets=indices(0, 1),
            past_lengths=indices(context - 1),
            block_table=indices(*range(context // page))[None],
        )
        peer = grouped_query_attention(q[None], k[None], v[None], *caches)
        require_close(peer().view_as(q), node())
        machine.report(
            f"CachedAttention {heads}/{kv_heads} x {head_dim}, context {context}",
            node,
            {"GroupQueryAttention": peer},
            flops=4 * context * q.numel(),
            nbytes=8 * caches[0].numel(),
        )


def experts(machine):
    """A layer of granite-4.0-h-tiny. The peer is the reference: one torch product an expert."""
    count, top_k, width, hidden = 64, 6, 1536, 512
    w_in, w_out = torch.rand(count, 2 * hidden, width), torch.rand(count, width, hidden)
    for tokens in (512, 1):
        given = {
            "x": torch.randn(tokens, width) / width**0.5,
            "router_logits": torch.randn(tokens, count),
            "w_in": w_in,
            "w_out": w_out,
            "top_k": top_k,
        }
        machine.report(
            f"MoE {tokens}",
            ours(custom_ops.moe, **given),
            {"torch": lambda given=given: custom_ops.moe.reference(**given)},
            flops=6 * tokens * top_k * width * hidden,
            nbytes=12 * min(count, tokens * top_k) * width * hidden,
        )


if __name__ == "__main__":
    run_benchmarks(__doc__, [causal, bidirectional, decoding, experts])
