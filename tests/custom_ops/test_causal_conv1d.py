import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.custom_ops.backends import check, on_every_backend
from tests.custom_ops.batches import (
    CHUNK_EDGES,
    batches,
    cases,
    dense,
    packed,
    sizes,
    some_examples,
    subsets,
)
from tests.custom_ops.calls import assert_close
from tests.custom_ops.problems import causal_conv1d


@on_every_backend
@cases(
    odd_sizes=lambda: causal_conv1d(dense(2, 37), 21, 3),
    ones=lambda: causal_conv1d(dense(1, 1), 1, 1),
    width_1=lambda: causal_conv1d(packed(3, 0, 5), 16, 1),
    width_2=lambda: causal_conv1d(packed(3, 1, 70), 64, 2),
    bare=lambda: causal_conv1d(dense(2, 65, "none"), 32, without=("bias", "activation")),
    shorter_than_the_state=lambda: causal_conv1d(packed(1, 2, 3, 4, 0, 2), 48),
    chunk_edges=lambda: causal_conv1d(packed(*CHUNK_EDGES), 40),
    mamba2_130m=lambda: causal_conv1d(dense(1, 130), 1792),
    mamba2_130m_decode=lambda: causal_conv1d(packed(1, 1, 1), 1792),
    width_31=lambda: causal_conv1d(packed(100, 7, 1, 30, 31), 72, 31),
    width_200=lambda: causal_conv1d(packed(150, 260), 5, 200),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    call = causal_conv1d(
        draw(batches),
        channels=draw(sizes(16, 64, 256, most=150)),
        width=draw(sizes(4, most=9)),
        without=draw(subsets("bias", "activation")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


def test_the_reference_is_a_conv1d_over_the_state_and_the_input():
    call = causal_conv1d(dense(2, 9), 5, 4)
    x, weight, bias, state = (u.double() for u in call.inputs.values())
    y = F.silu(F.conv1d(torch.cat([state, x], 1).mT, weight[:, None], bias, groups=5)).mT
    assert_close(call.expected["y"], y, 1e-12)
    assert torch.equal(call.expected["state"], x[:, -3:])
