import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.custom_ops.backends import check, on_each_implementation, on_every_backend
from tests.custom_ops.batches import (
    CHUNK_EDGES,
    cases,
    indices,
    lengths,
    sizes,
    some_examples,
)
from tests.custom_ops.calls import TOLERANCES, assert_close
from tests.custom_ops.problems import cached_attention

MIXED = [(70, 1), (0, 130), (64, 0), (63, 2), (0, 1), (100, 40)]


@on_every_backend
@cases(
    odd_sizes=lambda: cached_attention([(5, 9), (0, 3), (11, 1)], 6, 3, 7, 3, 2),
    ones=lambda: cached_attention([(0, 1)], 1, 1, 1, 1),
    no_sequences=lambda: cached_attention([]),
    no_tokens=lambda: cached_attention([(5, 0), (0, 0)]),
    no_rotary=lambda: cached_attention(MIXED, 4, 2, 64, 64, pairs=0, scale=0.05),
    interleaved=lambda: cached_attention(MIXED, 2, 2, 64, 64, pairs=16, interleaved=True),
    partial_scaled=lambda: cached_attention(MIXED, 2, 1, 128, 64, pairs=32, rotary_scale=1.2),
    smollm2=lambda: cached_attention([(0, 257)], 9, 3, 64, 64),
    decode=lambda: cached_attention([(63, 1), (64, 1), (0, 1), (1100, 1)], 8, 2, 64, 64),
    jamba_decode=lambda: cached_attention([(300, 1), (127, 1)], 20, 1, 128, 64, pairs=0),
    head_256=lambda: cached_attention([(65, 35), (200, 1)], 2, 1, 256, 64),
    head_160=lambda: cached_attention([(65, 35), (200, 1)], 2, 2, 160, 16),
    few_new_tokens=lambda: cached_attention([(700, 4), (126, 3)], 4, 1, 128, 64),
    window=lambda: cached_attention([(0, 300), (500, 1), (90, 70)], 2, 1, 64, 64, window=65),
    window_small_pages=lambda: cached_attention(MIXED, window=6),
    chunk_edges=lambda: cached_attention([(n % 5, n) for n in CHUNK_EDGES], 2, 1, 64, 64),
    far_positions=lambda: cached_attention([(20000, 2)], 1, 1, 16, 64),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    kv_heads, head_dim = draw(st.integers(1, 3)), draw(sizes(32, 64, 128, most=256))
    call = cached_attention(
        draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=4)),
        heads=kv_heads * draw(st.integers(1, 4)),
        kv_heads=kv_heads,
        head_dim=head_dim,
        page_size=draw(sizes(64, 16)),
        pairs=draw(st.sampled_from([head_dim // 2, head_dim // 5, 0])),
        window=draw(st.just(0) | st.integers(1, 70)),
        interleaved=draw(st.booleans()),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@on_each_implementation
def test_splitting_a_sequence_changes_nothing(backend):
    whole = cached_attention([(0, 100)], 4, 2, 64, 64)
    pools, outputs = {}, []
    for begin, end in pairwise([0, 7, 8, 63, 64, 65, 100]):
        piece = {name: whole.inputs[name][begin:end] for name in "qkv"}
        piece |= {"offsets": indices(0, end - begin), "past_lengths": indices(begin)}
        pools = backend.run(whole.replace(**piece, **pools), in_place=True)
        outputs.append(pools.pop("y"))
    for name, got in (pools | {"y": torch.cat(outputs)}).items():
        assert_close(got, whole.expected[name], name=name)


@on_each_implementation
def test_sequences_may_share_the_pages_of_a_prefix(backend):
    call = cached_attention([(128, 5), (130, 1)], 4, 2, 64, 64)
    table = call.inputs["block_table"].clone()
    table[1, :2] = table[0, :2]
    check(backend, call.replace(block_table=table))


@on_each_implementation
def test_nan_stays_in_its_sequence(backend):
    clean = cached_attention([(3, 5), (9, 3), (0, 70)], 2, 1, 64, 64)
    spoilt = {
        name: clean.inputs[name].index_fill(0, torch.arange(5, 8), math.nan) for name in "qkv"
    }
    others = [*range(5), *range(8, 78)]
    for dtype in backend.dtypes:
        y = backend.run(clean.replace(**spoilt).to(dtype))["y"]
        assert_close(y[others], clean.to(dtype).expected["y"][others], TOLERANCES[dtype])


@on_each_implementation
def test_rows_that_hold_tokens_are_left_exactly_as_they_were(backend):
    call = cached_attention(MIXED, 2, 2, 64, 64)
    results = backend.run(call, in_place=True)
    for name in ("key_pool", "value_pool"):
        held = ~call.inputs[name].isnan()
        assert torch.equal(results[name][held], call.inputs[name][held])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_is_torchs_attention_on_turned_pairs(interleaved):
    call = cached_attention([(0, 11)], 4, 2, 10, 4, pairs=3, interleaved=interleaved)
    q, k, v = (call.inputs[name].double().transpose(0, 1) for name in "qkv")
    angles = torch.outer(torch.arange(11.0), call.inputs["frequencies"]).double()
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    for u in (q, k):
        turned = torch.complex(u[..., first], u[..., second]) * torch.exp(1j * angles)
        u[..., first], u[..., second] = turned.real, turned.imag
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_close(call.expected["y"], y.transpose(0, 1), 1e-12)
    page = call.inputs["block_table"][0, 1]
    assert_close(call.expected["key_pool"][page], k[:, 4:8], 1e-12)
    assert torch.equal(call.expected["value_pool"][page], v[:, 4:8])
