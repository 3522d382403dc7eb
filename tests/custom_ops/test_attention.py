import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.custom_ops.backends import check, on_each_implementation, on_every_backend
from tests.custom_ops.batches import (
    CHUNK_EDGES,
    batches,
    cases,
    dense,
    lengths,
    packed,
    sizes,
    some_examples,
)
from tests.custom_ops.calls import TOLERANCES, assert_close
from tests.custom_ops.problems import attention


def left_padded(as_bias):
    """The first queries see no key, and the others none in their first blocks."""
    seen = (torch.arange(200) >= torch.tensor([0, 135])[:, None])[:, None, None]
    hiding = {"bias": torch.where(seen, 0, -math.inf)} if as_bias else {"mask": seen}
    return attention(dense(2, 200), 2, 1, 64, causal=True, **hiding)


def rising_scores():
    """Each key outweighs all before it, far past the range of exp."""
    call = attention(dense(1, 5), 2, 2, 64, keys=200)
    return call.replace(bias=torch.arange(-100.0, 100).view(1, 1, 1, 200))


@on_every_backend
@cases(
    odd_sizes=lambda: attention(dense(2, 37), 6, 3, 5, value_dim=11, keys=21),
    ones=lambda: attention(dense(1, 1), 1, 1, 1),
    no_sequences=lambda: attention(packed(), value_dim=3),
    no_keys=lambda: attention(dense(2, 3), keys=0),
    no_queries=lambda: attention(dense(2, 0), keys=3, causal=True),
    vit=lambda: attention(dense(2, 197), 3, 3, 64),
    swin=lambda: attention(dense(4, 49), 3, 3, 32, bias_shape=(1, 3, 49, 49), scale=0.2),
    causal=lambda: attention(dense(1, 257), 4, 2, 64, causal=True),
    causal_128=lambda: attention(dense(2, 129), 4, 1, 128, causal=True),
    causal_256=lambda: attention(dense(1, 70), 2, 1, 256, causal=True),
    head_80=lambda: attention(dense(1, 131), 2, 2, 80, keys=65),
    head_192_values_128=lambda: attention(dense(1, 70), 2, 2, 192, value_dim=128, causal=True),
    decode=lambda: attention(dense(3, 1), 8, 2, 64, keys=1100, causal=True),
    more_keys=lambda: attention(dense(1, 70), 2, 1, 64, keys=200, causal=True),
    more_keys_from_start=lambda: attention(dense(1, 70), keys=200, causal=True, align_end=False),
    fewer_keys=lambda: attention(dense(1, 300), 2, 1, 64, keys=33, causal=True),
    window=lambda: attention(dense(1, 300), 2, 1, 64, causal=True, window=65),
    window_1=lambda: attention(dense(1, 20), causal=True, window=1),
    window_alone=lambda: attention(dense(1, 300), keys=40, window=17, align_end=False),
    full_mask=lambda: attention(dense(2, 130), 2, 1, 64, keys=67, mask_shape=(2, 2, 130, 67)),
    row_mask=lambda: attention(dense(2, 140), mask_shape=(1, 1, 140, 1), causal=True, window=9),
    mask_and_bias=lambda: attention(
        dense(2, 35), 4, 2, 32, mask_shape=(2, 1, 1, 35), bias_shape=(1, 4, 35, 35), causal=True
    ),
    left_padded_mask=lambda: left_padded(as_bias=False),
    left_padded_bias=lambda: left_padded(as_bias=True),
    rising_scores=rising_scores,
    negative_scale=lambda: attention(dense(1, 70), 2, 2, 64, scale=-0.1, causal=True),
    packed=lambda: attention(packed(5, 0, 140, 1), 4, 2, 32),
    packed_window=lambda: attention(packed(150, 1, 30), causal=True, window=20),
    chunk_edges=lambda: attention(packed(*CHUNK_EDGES), 2, 1, 64, causal=True),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    batch, kv_heads = draw(batches), draw(st.integers(1, 3))
    heads, shapes = kv_heads * draw(st.integers(1, 4)), {}
    if not batch.packed:
        keys = draw(lengths)
        scores = (len(batch.lengths), heads, batch.lengths[0], keys)
        broadcast = st.none() | st.tuples(*(st.sampled_from([size, 1]) for size in scores))
        shapes = {"keys": keys, "mask_shape": draw(broadcast), "bias_shape": draw(broadcast)}
    call = attention(
        batch,
        heads,
        kv_heads,
        head_dim=draw(sizes(32, 64, 128, most=256)),
        value_dim=draw(st.none() | sizes(64, most=256)),
        causal=draw(st.booleans()),
        align_end=draw(st.booleans()),
        window=draw(st.just(0) | st.integers(1, 70)),
        **shapes,
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@on_each_implementation
@pytest.mark.parametrize("as_bias", [False, True])
def test_a_query_that_sees_no_key_gives_exact_zeros(backend, as_bias):
    assert not backend.run(left_padded(as_bias))["y"][1, :135].any()


@on_each_implementation
@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_its_sequence(backend, causal):
    clean = attention(packed(5, 3, 70), 2, 1, 64, causal=causal)
    spoilt = {
        name: clean.inputs[name].index_fill(0, torch.arange(5, 8), math.nan) for name in "qkv"
    }
    others = [*range(5), *range(8, 78)]
    for dtype in backend.dtypes:
        y = backend.run(clean.replace(**spoilt).to(dtype))["y"]
        assert_close(y[others], clean.to(dtype).expected["y"][others], TOLERANCES[dtype])


@pytest.mark.parametrize("align_end", [False, True])
@pytest.mark.parametrize("window", [0, 3])
def test_the_reference_is_torchs_attention(align_end, window):
    shapes = {"keys": 9, "mask_shape": (2, 1, 6, 9), "bias_shape": (1, 4, 6, 9)}
    call = attention(dense(2, 6), causal=True, align_end=align_end, window=window, **shapes)
    q, k, v = (call.inputs[name].double().transpose(1, 2) for name in "qkv")
    shift = 3 if align_end else 0
    seen = call.inputs["mask"].tril(shift).triu(shift + 1 - (window or 99))
    bias = call.inputs["bias"].double().masked_fill(~seen, -math.inf)
    y = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    assert_close(call.expected["y"], y.transpose(1, 2), 1e-12)
