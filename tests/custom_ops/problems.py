"""Random calls of each op, with values of the size that trained models have.

`without` names optional inputs to leave out. Other keywords replace arguments or set attributes.
"""

import functools
import math

import torch
from torch import randn

from ssmrt import custom_ops as ops
from ssmrt.custom_ops.core.quant_layout import TILE, pack
from tests.custom_ops.batches import indices
from tests.custom_ops.calls import Call


def _seeded(maker):
    @functools.wraps(maker)
    def make(*args, without=(), **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            call = maker(*args, **kwargs)
        return call.replace(**dict.fromkeys(without))

    return make


def _steps(*shape, raw):
    """From about 0.002 to 1, after the bias and the softplus if `raw`."""
    return randn(shape) - 2.5 if raw else (randn(shape) - 3).exp()


def _bias(*shape, raw):
    return randn(shape) * 0.5 if raw else torch.rand(shape) * 0.05


@_seeded
def ssd_scan(batch, heads=4, head_dim=5, d_state=7, groups=2, *, D_per_channel=False, **changes):
    tokens, raw = batch.tokens, changes.get("dt_softplus", True)
    arguments = {
        "x": randn(*tokens, heads, head_dim),
        "dt": _steps(*tokens, heads, raw=raw),
        "A": -(torch.linspace(-4, 2, heads) + torch.rand(heads)).exp(),  # some remember for long
        "B": randn(*tokens, groups, d_state),
        "C": randn(*tokens, groups, d_state),
        "D": randn(heads, head_dim) if D_per_channel else randn(heads),
        "z": randn(*tokens, heads, head_dim),
        "dt_bias": _bias(heads, raw=raw),
    }
    return Call(ops.ssd_scan, arguments | batch.states(state=(heads, head_dim, d_state)) | changes)


@_seeded
def selective_scan(batch, channels=10, d_state=7, groups=2, **changes):
    tokens, raw = batch.tokens, changes.get("dt_softplus", True)
    arguments = {
        "x": randn(*tokens, channels),
        "dt": _steps(*tokens, channels, raw=raw),
        "A": -(torch.rand(channels, d_state) * 7 - 4).exp(),
        "B": randn(*tokens, groups, d_state),
        "C": randn(*tokens, groups, d_state),
        "D": randn(channels),
        "z": randn(*tokens, channels),
        "dt_bias": _bias(channels, raw=raw),
    }
    return Call(ops.selective_scan, arguments | batch.states(state=(channels, d_state)) | changes)


@_seeded
def directional_scan(
    tokens, channels=10, d_state=7, rank=3, orders=(0, 1, 2, 3), *, shared=True, **changes
):
    """`tokens` is (batch, *grid). With a `rank` of 0, dt is not projected."""
    count, raw = len(orders), changes.get("dt_softplus", True)
    weight = torch.rand(count * channels, max(rank, 1))
    arguments = {
        "x": randn(*tokens, channels * (1 if shared else count)),
        "dt": _steps(*tokens, count * (rank or channels), raw=raw),
        "A": -(torch.rand(count * channels, d_state) * 7 - 4).exp(),
        "B": randn(*tokens, count * d_state),
        "C": randn(*tokens, count * d_state),
        "D": randn(count * channels),
        "z": randn(*tokens, channels),
        "dt_bias": _bias(count * channels, raw=raw),
        "dt_weight": weight / weight.sum(1, keepdim=True) if rank else None,
        "orders": orders,
    }
    return Call(ops.directional_scan, arguments | changes)


@_seeded
def directional_conv1d(tokens, channels=11, width=4, orders=(0, 2), **changes):
    arguments = {
        "x": randn(*tokens, channels),
        "weight": randn(len(orders) * channels, width) / math.sqrt(width),
        "bias": randn(len(orders) * channels),
        "orders": orders,
        "activation": "silu",
    }
    return Call(ops.directional_conv1d, arguments | changes)


@_seeded
def mamba3_scan(
    batch, heads=4, head_dim=5, d_state=10, groups=2, rank=1, pairs=2, *, mimo=None,
    angles_per_head=False, **changes,
):  # fmt: skip
    tokens, raw = batch.tokens, changes.get("decay") != "none"
    mimo = rank > 1 if mimo is None else mimo
    rates = randn(*tokens, heads) + torch.linspace(-8, 3, heads)
    arguments = {
        "x": randn(*tokens, heads, head_dim),
        "dt": _steps(*tokens, heads, raw=raw),
        "A": rates if raw else -(rates / 2 - 2).exp(),
        "trap": randn(*tokens, heads) * 2,
        "angles": randn(*tokens, heads if angles_per_head else 1, pairs) + 0.5,
        "B": randn(*tokens, rank, groups, d_state),
        "C": randn(*tokens, rank, groups, d_state),
        "B_bias": randn(heads, rank, d_state),
        "C_bias": randn(heads, rank, d_state),
        "D": randn(heads),
        "z": randn(*tokens, heads, head_dim),
        "dt_bias": _bias(heads, raw=raw),
        "interleaved": not mimo,
    }
    if mimo:
        arguments |= {f"mimo_{part}": randn(heads, rank, head_dim) for part in "xzo"}
    if changes.pop("normed", False):
        arguments["norm_weight"] = randn(heads, head_dim)
    states = batch.states(
        angle_state=(heads, pairs),
        state=(heads, head_dim, d_state),
        k_state=(rank, heads, d_state),
        x_state=(heads, head_dim),
    )
    return Call(ops.mamba3_scan, arguments | states | changes)


@_seeded
def gated_delta_rule(
    batch, heads=4, key_heads=2, key_dim=7, value_dim=5, *, per_channel=False, raw=True, **changes
):
    """With `raw`, the op itself activates g and beta."""
    tokens, gate = batch.tokens, (heads, key_dim) if per_channel else (heads,)
    arguments = {
        "q": randn(*tokens, key_heads, key_dim),
        "k": randn(*tokens, key_heads, key_dim),
        "v": randn(*tokens, heads, value_dim),
        "g": _steps(*tokens, *gate, raw=raw) * (1 if raw else -1),
        "beta": randn(*tokens, heads) * 2 if raw else torch.rand(*tokens, heads),
        "beta_sigmoid": raw,
    }
    if raw:
        arguments |= {"A": -torch.linspace(-4, 2, heads).exp(), "dt_bias": _bias(*gate, raw=raw)}
    if not changes.get("normalize", True):  # with longer keys the recurrence diverges
        arguments["k"] = arguments["k"].tanh() / math.sqrt(key_dim)
    states = batch.states(state=(heads, value_dim, key_dim))
    return Call(ops.gated_delta_rule, arguments | states | changes)


@_seeded
def causal_conv1d(batch, channels=11, width=4, **changes):
    arguments = {
        "x": randn(*batch.tokens, channels),
        "weight": randn(channels, width) / math.sqrt(width),
        "bias": randn(channels),
        "activation": "silu",
    }
    return Call(ops.causal_conv1d, arguments | batch.states(state=(width - 1, channels)) | changes)


@_seeded
def rms_norm(*shape, **changes):
    arguments = {
        "x": randn(shape) * 2 + 0.5,
        "weight": randn(shape[-1]),
        "bias": randn(shape[-1]),
        "residual": randn(shape),
        "gate": randn(shape),
    }
    return Call(ops.rms_norm, arguments | changes)


@_seeded
def attention(
    batch, heads=4, kv_heads=2, head_dim=9, *, value_dim=None, keys=None, mask_shape=None,
    bias_shape=None, **changes,
):  # fmt: skip
    key_tokens = batch.tokens if keys is None else (batch.tokens[0], keys)
    arguments = {
        "q": randn(*batch.tokens, heads, head_dim) * 1.5,
        "k": randn(*key_tokens, kv_heads, head_dim),
        "v": randn(*key_tokens, kv_heads, value_dim or head_dim),
        "mask": None if mask_shape is None else torch.rand(mask_shape) < 0.7,
        "bias": None if bias_shape is None else randn(bias_shape),
        "offsets": batch.offsets,
    }
    return Call(ops.attention, arguments | changes)


@_seeded
def cached_attention(spans, heads=4, kv_heads=2, head_dim=10, page_size=4, pairs=None, **changes):
    """`spans` has each sequence's (past, new) tokens. The pools are NaN where no token is."""
    pairs = head_dim // 2 if pairs is None else pairs
    tokens = sum(new for _, new in spans)
    counts = [math.ceil((past + new) / page_size) for past, new in spans]
    pages = torch.randperm(sum(counts) + 2).int().split([*counts, 2])
    table = torch.full((len(spans), max(counts, default=0) + 1), -1, dtype=torch.int32)
    pools = torch.full((2, sum(counts) + 2, page_size, kv_heads, head_dim), math.nan)
    for b, (past, _) in enumerate(spans):
        table[b, : counts[b]] = pages[b]
        held = torch.arange(past)
        pools[:, pages[b][held // page_size], held % page_size] = randn(2, past, kv_heads, head_dim)
    arguments = {
        "q": randn(tokens, heads, head_dim) * 1.5,
        "k": randn(tokens, kv_heads, head_dim),
        "v": randn(tokens, kv_heads, head_dim),
        "key_pool": pools[0].transpose(1, 2).contiguous(),
        "value_pool": pools[1].transpose(1, 2).contiguous(),
        "offsets": indices(0, *(new for _, new in spans)).cumsum(0).int(),
        "past_lengths": indices(*(past for past, _ in spans)),
        "block_table": table,
        "frequencies": 10000 ** -(torch.arange(pairs) / pairs) if pairs else None,
    }
    return Call(ops.cached_attention, arguments | changes)


@_seeded
def moe(tokens, width=10, hidden=7, experts=6, *, gated=True, biased=False, **changes):
    arguments = {
        "x": randn(*tokens, width),
        "router_logits": randn(*tokens, experts),
        "w_in": randn(experts, hidden * (2 if gated else 1), width) / math.sqrt(width),
        "w_out": randn(experts, width, hidden) / math.sqrt(hidden),
        "score_bias": randn(experts) * 0.2 if biased else None,
        "top_k": 2,
    }
    return Call(ops.moe, arguments | changes)


@_seeded
def depthwise_conv(channels, space, taps, *, batch=2, multiplier=1, **changes):
    shape = (*space, channels) if changes.get("channels_last") else (channels, *space)
    arguments = {
        "x": randn(batch, *shape) * 2,
        "weight": randn(channels * multiplier, *taps) / math.sqrt(math.prod(taps)),
        "bias": randn(channels * multiplier),
        "pads": (*(n // 2 for n in taps), *((n - 1) // 2 for n in taps)),
    }
    return Call(ops.depthwise_conv, arguments | changes)


def tiles(outputs, inputs, bits):
    """A matrix with every integer, and scales of both signs from fp16's subnormals upwards."""
    padded = [math.ceil(size / TILE) * TILE for size in (outputs, inputs)]
    integers = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), padded)
    integers[outputs:], integers[:, inputs:] = 0, 0
    scales = randn(padded[0], padded[1] // TILE) * 2.0 ** (2 - bits) / math.sqrt(inputs)
    scales[1::5] *= 2**-8
    return pack(integers, scales, bits)


def whole_numbers(*shape):
    """Inputs that lose nothing when each run of 32 is rounded to 8 bits with its own scale."""
    x = torch.randint(-127, 128, shape).float()
    x[..., ::TILE] = 127
    return x * 2.0 ** -(5 + torch.arange(shape[-1]) // TILE % 3)


@_seeded
def quantized_linear(tokens, inputs=70, features=45, bits=8, *, exact=True, **changes):
    arguments = {
        "x": (whole_numbers if exact else randn)(*tokens, inputs),
        "weight": tiles(features, inputs, bits),
        "bias": randn(features),
        "features": features,
    }
    return Call(ops.quantized_linear, arguments | changes)


@_seeded
def quantized_embedding(tokens, rows=45, width=70, bits=8, **changes):
    arguments = {"weight": tiles(rows, width, bits), "ids": torch.randint(rows, tokens).int()}
    return Call(ops.quantized_embedding, arguments | {"rows": rows, "width": width} | changes)


@_seeded
def quantized_moe(tokens, width=64, hidden=32, experts=6, bits=8, *, gated=True, **changes):
    arguments = moe(tokens, width, hidden, experts, **changes).arguments
    shapes = {"w_in": (hidden * (2 if gated else 1), width), "w_out": (width, hidden)}
    for name, shape in shapes.items():
        arguments[name] = torch.stack([tiles(*shape, bits) for _ in range(experts)])
    return Call(ops.quantized_moe, arguments)
